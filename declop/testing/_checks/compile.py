"""Compiled with no graph break, the op and its gradients equal the eager ones."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._compare.named import Outputs, Point, Run
from .._derivatives import pullback
from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._support import gradient_of, incoming, route_of
from ._tracing import from_eager, obstacle
from .determinism import determinism
from .mutation import mutation


def _compiled(trial: Trial, op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    # Dynamo caches by code object. With a new one, nothing of the caller's is evicted and no limit is reached.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(fresh, backend=trial.settings.backend, fullgraph=True, dynamic=False)


def _runner(trial: Trial) -> Run:
    compiled = _compiled(trial, trial.op)

    def run(point: Point) -> Outputs:
        trial.seed()
        return trial.call(point, op=compiled)

    return run


def _takes_arguments(trial: Trial) -> bool:
    """Whether the compiler takes such tensors at all."""
    try:
        _compiled(trial, lambda *tensors: [tensor.clone() for tensor in tensors])(*trial.fresh(trial.point).values())
    except Exception:
        return False
    return True


@check(rank=90)
def compile(trial: Trial) -> Iterator[Finding]:
    if skipped := obstacle(trial):
        yield skipped
        return
    way = trial.ways[0]
    try:
        actual = _runner(trial)(trial.fresh(trial.point, together=False))
    except Exception as error:
        if not _takes_arguments(trial):
            yield Skipped(f"torch.compile fails on any function of such tensors: {first_line(error)}")
        else:
            yield Failed("", raised(error), "an argument, a field or a result is of a type that Dynamo cannot trace")
        return
    if difference := from_eager(trial, trial.caller(way), actual):
        cause = "the result depends on something that the compiler does not see, or on whether it is being compiled"
        yield Failed(way.name, difference.text, cause)
        return
    yield Passed()
    if trial.differentiable:
        yield from _gradients(trial)


def _gradients(trial: Trial) -> Iterator[Finding]:
    route = route_of(trial, trial.ways[0])
    try:
        gradient = gradient_of(trial, route)
    except Exception as error:
        yield Skipped(f"it has none in eager mode: {first_line(error)}", "gradients")
        return
    if not incoming(trial, gradient, trial.point):
        return
    if blamed := trial.blamed(mutation, determinism).get(route.name):
        yield Skipped(f"{route.name} fails the check {blamed}", "gradients")
        return
    cause = (
        f"the compiler traces {route.name} on fake tensors, so it cannot read data, branch on it or leave torch. "
        "Opaque code belongs in backward_cpu or backward_cuda"
    )
    try:
        actual = pullback(_runner(trial), gradient.names, gradient.chosen)(trial.fresh(trial.point, together=False))
    except Exception as error:
        reason = None if route.rule else lacks_rule(error)
        yield (
            Skipped(reason, "gradients") if reason else Failed(route.name, f"With gradients, it {raised(error)}", cause)
        )
        return
    difference = from_eager(trial, gradient.run, actual, slack=2)
    yield Passed("gradients") if difference is None else Failed(route.name, difference.text, cause)
