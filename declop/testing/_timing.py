"""Timing each kernel of an op on one sample, forward and backward, for `declop bench`."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from .._errors import ArgumentError
from .._markers import WithResiduals
from ._checks._support import grad_path
from ._derivatives import differentiated, tracked, weights_for
from ._errors import first_line
from ._state import isolated
from ._trial import Trial
from ._variants import with_sizes

Prepare = Callable[[], Callable[[], object]]
"""Does the setup, which is not timed, and returns the function to time."""


@attrs.frozen
class Timing:
    """Median seconds of one call. None where it cannot be made, and then `note` says why."""

    name: str
    forward: float | None
    backward: float | None
    note: str


def resized(trial: Trial, sizes: Mapping[int, int]) -> Trial:
    for old in sizes:
        if not any(old in tensor.shape for tensor in trial.inputs.values()):
            raise ArgumentError(f"No dimension has the size {old} in {trial}.")
    return Trial(trial.operator, trial.op, trial.flat_of(with_sizes(trial.inputs, sizes)), trial.settings)


def _median(trial: Trial, prepare: Prepare, seconds: float) -> float:
    waits = [torch.get_device_module(device).synchronize for device in {d.type for d in trial.devices} - {"cpu"}]

    def once() -> float:
        work = prepare()
        for wait in waits:
            wait()
        start = time.perf_counter()
        work()
        for wait in waits:
            wait()
        return time.perf_counter() - start

    once(), once()  # these may compile
    end, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 3 or time.perf_counter() < end:
        times.append(once())
    return statistics.median(times)


def _time(trial: Trial, name: str, function: Callable[..., Any], note: str, seconds: float) -> Timing:
    base = trial.copied(trial.inputs, aliased=False)

    def forward() -> Callable[[], object]:
        flat = trial.flat_of(base | {name: base[name].clone() for name in trial.mutable})
        args, kwargs = trial.signature.rebuild(flat)
        return functools.partial(function, *args, **kwargs)

    def without_residuals(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        return result.result if isinstance(result, WithResiduals) else result

    def backward() -> Callable[[], object]:
        inputs = tracked(base, trial.differentiable)
        inputs |= {name: inputs[name].clone() for name in trial.mutable if name not in trial.differentiable}
        results = trial.call(inputs, op=without_residuals)
        outputs = differentiated(results, trial.with_gradients.__contains__, tracked_only=True)
        if not outputs:
            raise LookupError("no result has a gradient")
        for name in outputs.keys() - weights.keys():
            weights[name] = weights_for(name, outputs[name])
        leaves, grads = [inputs[name] for name in trial.differentiable], [weights[name] for name in outputs]
        return functools.partial(torch.autograd.grad, list(outputs.values()), leaves, grads, allow_unused=True)

    weights: dict[str, torch.Tensor] = {}
    found: list[float | None] = [None, None]
    try:
        found[0] = _median(trial, forward, seconds)
        found[1] = _median(trial, backward, seconds)
    except Exception as error:
        note = first_line(error)
    return Timing(name, found[0], found[1], note)


def timings(trial: Trial, backend: str | None, seconds: float) -> Iterator[Timing]:
    """Kernels are called through the op. `forward` is plain PyTorch code under autograd, as it would be with no op."""
    with isolated(trial.devices, trial.generators):
        for impl in trial.impls:
            rule = grad_path(trial, impl).rule
            note = f"gradients from {rule.name}" if rule else "gradients from forward, run again"
            if impl.name != "forward" or impl == trial.impls[0]:
                name = "the op (forward)" if impl.name == "forward" else impl.name
                with trial.reaching(impl):
                    timing = _time(trial, name, trial.op, note, seconds)
                yield timing
        if trial.definition.has_body:
            plain = functools.partial(trial.definition.forward.function, trial.op)
            yield _time(trial, "forward", plain, "plain code under autograd", seconds)
            if backend is not None:
                compiled = torch.compile(plain, backend=backend, dynamic=False)
                yield _time(trial, "compiled forward", compiled, backend, seconds)
        for name in dict.fromkeys(kernel.method.name for kernel in trial.operator.kernels):
            if all(impl.name != name for impl in trial.impls):
                yield Timing(name, None, None, "it does not take this sample")
