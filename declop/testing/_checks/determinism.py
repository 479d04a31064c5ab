"""The same call gives the same result, unless the class declares otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from ..._compare.named import Outputs, Point
from ..._compare.snapshots import Snapshot
from ..._compare.tensors import same_values
from ..._dispatch import escape_detection
from .._guard import Guard
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial, Way
from .._variants import floating, shrunk
from . import check
from ._support import Gradient, Route, runnable, written_gradients

_UNINITIALISED = "it reads memory from torch.empty that it has not written, or leaves part of a result unwritten"
_STATE = "it keeps state between calls, or draws from Python's or NumPy's generator"


@check(rank=80)
def determinism(trial: Trial) -> Iterator[Finding]:
    clean = []
    for way in runnable(trial):
        if trial.definition.options.effects and not is_repeatable(trial, way):
            yield Skipped("effects=True allows its results to change from call to call", way.name)
            continue
        failure = _draws(trial, way) or _varies(trial, way) or _reads_empty(trial, way)
        failure = failure or _reuses_memory(trial, way) or _goes_stale(trial, way)
        yield failure or Passed(way.name)
        clean += [] if failure else [way]
    for route, gradient in written_gradients(trial, clean):
        yield _in_backward(trial, route, gradient) or Passed(route.name)
    if trial.unguarded:
        yield Skipped(f"it does not run under a dispatch mode: {trial.unguarded}", "uninitialised memory")


def is_repeatable(trial: Trial, way: Way) -> bool:
    return _varies(trial, way) is None


def _draws(trial: Trial, way: Way) -> Failed | None:
    if trial.definition.options.random:
        return None
    trial.seed()
    tensors = list(trial.point.values())
    before = escape_detection.random_state(tensors)
    trial.runner(way)(trial.point)
    # An op that takes a generator, and is given none, draws from torch's.
    if escape_detection.random_state(tensors) == before or (trial.definition.is_random and not trial.generators):
        return None
    if trial.generators:
        return Failed(way.name, "it draws from torch's generator", "it does not pass on the generator that it is given")
    cause = "the class lacks random=True, so a compiler may merge two calls, and a derived backward would draw anew"
    return Failed(way.name, "it draws from torch's generator", cause)


def _varies(trial: Trial, way: Way) -> Failed | None:
    first = trial.against("the first run", trial.runner(way))
    kept = {name: value.clone() if isinstance(value, Tensor) else value for name, value in first.outputs.items()}
    first.outputs = kept
    for _ in range(3):
        again = trial.runner(way)(trial.point)
        # Further runs would vary too, and so pass for sensitivity to rounding.
        if difference := first.difference(again, closely=True):
            remedy = "Draw from torch's generator" if trial.definition.is_random else "Remove that, or declare it"
            return Failed(way.name, f"in a later run from the same seed, {difference.text}", f"{_STATE}. {remedy}")
    return None


def _reads_empty(trial: Trial, way: Way) -> Failed | None:
    for needs in trial.needs_patterns:
        with contextlib.suppress(Exception):  # the check `kernels` tells why it raises
            zeroed = trial.against("a run with zeros in new memory", trial.runner(way, needs))
            poisoned = trial.runner(way, needs, poison=True)(trial.point)
            # Residuals may have room that backward never reads. If it does, its own run shows that.
            for name in [name for name in poisoned if name.startswith("residuals")]:
                poisoned[name] = zeroed.outputs[name]
            if difference := zeroed.difference(poisoned):
                return Failed(
                    way.name, f"{trial.under(needs)}with NaN in new memory, {difference.text}", _UNINITIALISED
                )
    return None


def _reuses_memory(trial: Trial, way: Way) -> Failed | None:
    first = trial.runner(way)(trial.point)
    snapshots = [Snapshot(name, value) for name, value in first.items() if isinstance(value, Tensor)]
    with contextlib.suppress(Exception):
        trial.runner(way)(shrunk(trial.point, 0))
    for snapshot in snapshots:
        if not same_values(snapshot.tensor, snapshot.values):
            cause = "it returns a buffer that it keeps and uses again. Allocate each result anew"
            return Failed(way.name, f"a later call overwrites the {snapshot.name} of an earlier one", cause)
    return None


def _goes_stale(trial: Trial, way: Way) -> Failed | None:
    """Whether a kernel that is right once repeats that result when the values of an argument change."""
    if way == trial.reference or trial.definition.is_random:
        return None
    first, run = trial.runner(way)(trial.point), trial.runner(trial.reference)
    for name in floating(trial.point)[:6]:
        other = shrunk(trial.point, 0, only=name)
        with contextlib.suppress(Exception):
            if not _identical(first, trial.runner(way)(other)):
                continue
            before, after = (trial.against(trial.reference.name, run, point) for point in (trial.point, other))
            if before.difference(first) is None and (difference := after.difference(first)):
                problem = f"given other values of {name} it repeats its earlier result, so that {difference.text}"
                return Failed(
                    way.name, problem, f"it caches something under a key that leaves out the values of {name}"
                )
    return None


def _identical(first: Outputs, second: Outputs) -> bool:
    pairs = [(value, second.get(name)) for name, value in first.items()]
    return all(same_values(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b for a, b in pairs)


def _in_backward(trial: Trial, route: Route, gradient: Gradient) -> Failed | None:
    def run(point: Point, poison: bool = False) -> Outputs:
        return trial.guarded(gradient.run, point, Guard(poison), together=False)

    first = trial.against("the first run", run)
    if difference := first.difference(run(trial.point), closely=True):
        return Failed(route.name, f"in a later run from the same seed, {difference.text}", _STATE)
    if difference := first.difference(run(trial.point, poison=True)):
        return Failed(route.name, f"with NaN in new memory, {difference.text}", _UNINITIALISED)
    return None
