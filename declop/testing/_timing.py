"""How long each kernel takes on one sample."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from .._errors import ArgumentError
from .._functions import use
from .._markers import WithResiduals
from ._checks._support import Route, route_of
from ._derivatives import differentiated, tracked, weights_for
from ._errors import first_line
from ._state import isolated
from ._trial import Trial
from ._variants import with_sizes

Prepare = Callable[[], Callable[[], object]]
"""Does what is not to be timed, and gives what is."""


@attrs.frozen
class Timing:
    """Median seconds of one call. None where it cannot be made, and then `note` says why."""

    name: str
    forward: float | None
    backward: float | None
    note: str


def resized(trial: Trial, sizes: Mapping[int, int]) -> Trial:
    for old in sizes:
        if not any(old in tensor.shape for tensor in trial.point.values()):
            raise ArgumentError(f"No dimension has the size {old} in {trial}.")
    return Trial(trial.operator, trial.op, trial.flat_of(with_sizes(trial.point, sizes)), trial.settings)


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
    base = trial.fresh(trial.point, together=False)

    def forward() -> Callable[[], object]:
        args, kwargs = trial.signature.rebuild(
            trial.flat_of(base | {name: base[name].clone() for name in trial.mutable})
        )
        return functools.partial(function, *args, **kwargs)

    def without_residuals(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        return result.result if isinstance(result, WithResiduals) else result

    def backward() -> Callable[[], object]:
        point = tracked(base, trial.differentiable)
        point |= {name: point[name].clone() for name in trial.mutable if name not in trial.differentiable}
        results = differentiated(trial.call(point, op=without_residuals), trial.with_gradients.__contains__)
        outputs = {name: value for name, value in results.items() if value.requires_grad}
        if not outputs:
            raise LookupError("no result has a gradient")
        for name in outputs.keys() - weights.keys():
            weights[name] = weights_for(name, outputs[name])
        inputs, grads = [point[name] for name in trial.differentiable], [weights[name] for name in outputs]
        return functools.partial(torch.autograd.grad, list(outputs.values()), inputs, grads, allow_unused=True)

    weights: dict[str, torch.Tensor] = {}
    found: list[float | None] = [None, None]
    try:
        found[0] = _median(trial, forward, seconds)
        found[1] = _median(trial, backward, seconds)
    except Exception as error:
        note = first_line(error)
    return Timing(name, found[0], found[1], note)


def _gradients_from(route: Route) -> str:
    return f"gradients from {route.name}" + ", run again" * (route.rule is None)


def timings(trial: Trial, backend: str | None, seconds: float) -> Iterator[Timing]:
    """Kernels are called through the op. `forward` is plain PyTorch code under autograd, as it would be with no op."""
    with isolated(trial.devices, trial.generators):
        for way in trial.ways:
            route = route_of(trial, way)
            if way.name != "forward" or way == trial.ways[0]:
                name = "the op (forward)" if way.name == "forward" else way.name
                with contextlib.nullcontext() if way == trial.ways[0] else use(trial.op, way.name):
                    timing = _time(trial, name, trial.op, _gradients_from(route), seconds)
                yield timing
        if trial.definition.has_body:
            plain = functools.partial(trial.definition.forward.function, trial.op)
            yield _time(trial, "forward", plain, "plain code under autograd", seconds)
            if backend is not None:
                compiled = torch.compile(plain, backend=backend, dynamic=False)
                yield _time(trial, "compiled forward", compiled, backend, seconds)
        for name in dict.fromkeys(kernel.method.name for kernel in trial.operator.kernels):
            if all(way.name != name for way in trial.ways):
                yield Timing(name, None, None, "it does not take this sample")
