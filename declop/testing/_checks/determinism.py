"""The same call gives the same result, unless the class declares otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from ..._compare.closeness import floating
from ..._compare.named import Inputs, Outputs
from ..._compare.snapshots import TensorSnapshot
from ..._compare.tensors import same_outputs, same_values
from ..._dispatch import random_state
from .._derivatives import tracked
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Impl, Trial
from .._variants import shrunk
from . import check
from ._support import Gradient, GradPath, written_gradients

_UNINITIALISED = "it reads memory from torch.empty that it has not written, or leaves part of a result unwritten"
_STATE = "it keeps state between calls, or draws from Python's or NumPy's generator"


@check(rank=80)
def determinism(trial: Trial) -> Iterator[Finding]:
    clean = []
    for impl in trial.runnable():
        if not can_compare(trial, impl):
            yield Skipped("effects=True allows its results to change from call to call", impl.name)
            continue
        failure = _draws(trial, impl) or _varies(trial, impl) or _reads_empty(trial, impl)
        failure = failure or _reuses_memory(trial, impl) or _goes_stale(trial, impl)
        yield failure or Passed(impl.name)
        clean += [] if failure else [impl]
    for path, gradient in written_gradients(trial, clean):
        yield _in_backward(trial, path, gradient) or Passed(path.name)
    if trial.unguarded:
        yield Skipped(f"it does not run under a dispatch mode: {trial.unguarded}", "uninitialised memory")


def can_compare(trial: Trial, impl: Impl) -> bool:
    """False for an op with effects that does not give the same result twice, as it is allowed not to."""
    return not trial.definition.options.effects or trial.kept(_varies, impl) is None


def _draws(trial: Trial, impl: Impl) -> Failed | None:
    if trial.definition.options.random:
        return None
    trial.seed()
    tensors = list(trial.inputs.values())
    before = random_state.current(tensors)
    trial.runner(impl)(trial.inputs)
    # An op that takes a generator, and is given none, draws from torch's.
    if random_state.current(tensors) == before or (trial.definition.is_random and not trial.generators):
        return None
    cause = "the class lacks random=True, so a compiler may merge two calls, and a derived backward would draw anew"
    if trial.generators:
        cause = "it does not pass on the generator that it is given"
    return Failed(impl.name, "it draws from torch's generator", cause)


def _varies(trial: Trial, impl: Impl) -> Failed | None:
    first = trial.against("the first run", trial.runner(impl))
    first.outputs = {name: each.clone() if isinstance(each, Tensor) else each for name, each in first.outputs.items()}
    for _ in range(3):
        again = trial.runner(impl)(trial.inputs)
        # Compare closely: more runs of the reference would vary too, and that would be taken for rounding error.
        if difference := first.difference(again, closely=True):
            remedy = "Draw from torch's generator" if trial.definition.is_random else "Remove that, or declare it"
            return Failed(impl.name, f"in a later run from the same seed, {difference.text}", f"{_STATE}. {remedy}")
    return None


def _reads_empty(trial: Trial, impl: Impl) -> Failed | None:
    for needs in trial.needs_patterns:
        with contextlib.suppress(Exception):  # the check `kernels` tells why it raises
            zeroed = trial.against("a run with zeros in new memory", trial.runner(impl, needs))
            poisoned = trial.runner(impl, needs, poison=True)(trial.inputs)
            # Residuals may have room that backward never reads. If it does, its own run shows that.
            for name in [name for name in poisoned if name.startswith("residuals")]:
                poisoned[name] = zeroed.outputs[name]
            if difference := zeroed.difference(poisoned):
                problem = f"{trial.needs_label(needs)}with NaN in new memory, {difference.text}"
                return Failed(impl.name, problem, _UNINITIALISED)
    return None


def _reuses_memory(trial: Trial, impl: Impl) -> Failed | None:
    first = trial.runner(impl)(trial.inputs)
    snapshots = [TensorSnapshot(name, value) for name, value in first.items() if isinstance(value, Tensor)]
    with contextlib.suppress(Exception):
        trial.runner(impl)(shrunk(trial.inputs, 0))
    for snapshot in snapshots:
        if not same_values(snapshot.tensor, snapshot.values):
            cause = "it returns a buffer that it keeps and uses again. Allocate each result anew"
            return Failed(impl.name, f"a later call overwrites the {snapshot.name} of an earlier one", cause)
    return None


def _goes_stale(trial: Trial, impl: Impl) -> Failed | None:
    """Whether a kernel that is right once repeats that result when the values of an argument change."""
    if impl == trial.reference or trial.definition.is_random:
        return None
    first, run = trial.runner(impl)(trial.inputs), trial.runner(trial.reference)
    for name in floating(trial.inputs)[:6]:
        other = shrunk(trial.inputs, 0, only=name)
        with contextlib.suppress(Exception):
            if not same_outputs(first, trial.runner(impl)(other)):
                continue
            before, after = (trial.against(trial.reference.name, run, inputs) for inputs in (trial.inputs, other))
            if before.difference(first) is None and (difference := after.difference(first)):
                problem = f"given other values of {name} it repeats its earlier result, so that {difference.text}"
                cause = f"it caches something under a key that leaves out the values of {name}"
                return Failed(impl.name, problem, cause)
    return None


def _in_backward(trial: Trial, path: GradPath, gradient: Gradient) -> Failed | None:
    first = trial.against("the first run", gradient.guarded)
    if difference := first.difference(gradient.guarded(trial.inputs), closely=True):
        return Failed(path.name, f"in a later run from the same seed, {difference.text}", _STATE)
    if difference := first.difference(gradient.guarded(trial.inputs, poison=True)):
        return Failed(path.name, f"with NaN in new memory, {difference.text}", _UNINITIALISED)

    def then_another(inputs: Inputs) -> Outputs:
        outputs = gradient.call(inputs)
        with contextlib.suppress(Exception):
            gradient.call(tracked(trial.copied(shrunk(trial.inputs, 0), aliased=False), gradient.names))
        return outputs

    if difference := first.difference(gradient._replace(call=then_another).guarded(trial.inputs)):
        cause = "it reads something that the latest call left behind. Return that with WithResiduals"
        return Failed(path.name, f"if the op is called again before the backward pass, {difference.text}", cause)
    return None
