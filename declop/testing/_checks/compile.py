"""Compiled with no graph break, the op and its gradients equal the eager ones."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._support import grad_path, gradient_of
from ._tracing import from_eager, obstacle
from .determinism import determinism
from .mutation import mutation


def _compiled(trial: Trial, op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    # Dynamo caches by code object. With a new one, nothing of the caller's is evicted and no limit is reached.
    copied = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(copied, backend=trial.settings.backend, fullgraph=True, dynamic=False)


def _takes_arguments(trial: Trial) -> bool:
    """Whether the compiler takes such tensors at all."""
    try:
        _compiled(trial, lambda *tensors: [tensor.clone() for tensor in tensors])(*trial.copied(trial.inputs).values())
    except Exception:
        return False
    return True


@check(rank=90)
def compile(trial: Trial) -> Iterator[Finding]:
    if skipped := obstacle(trial):
        yield skipped
        return
    impl = trial.impls[0]
    try:
        actual = trial.on_copies(trial.caller(impl, op=_compiled(trial, trial.op)))(trial.inputs)
    except Exception as error:
        if not _takes_arguments(trial):
            yield Skipped(f"torch.compile fails on any function of such tensors: {first_line(error)}")
        else:
            yield Failed("", raised(error), "an argument, a field or a result is of a type that Dynamo cannot trace")
        return
    if difference := from_eager(trial, trial.caller(impl), actual):
        cause = "the result depends on something that the compiler does not see, or on whether it is being compiled"
        yield Failed(impl.name, difference.text, cause)
        return
    yield Passed()
    if trial.differentiable:
        yield from _gradients(trial)


def _gradients(trial: Trial) -> Iterator[Finding]:
    path = grad_path(trial, trial.impls[0])
    try:
        gradient = gradient_of(trial, path)
    except Exception as error:
        yield Skipped(f"it has none in eager mode: {first_line(error)}", "gradients")
        return
    if not gradient.incoming(trial.inputs):
        return
    if blamed := trial.blamed(mutation, determinism).get(path.name):
        yield Skipped(f"{path.name} fails the check {blamed}", "gradients")
        return
    cause = (
        f"the compiler traces {path.name} on fake tensors, so it cannot read data, branch on it or leave torch. "
        "Opaque code belongs in backward_cpu or backward_cuda"
    )
    try:
        compiled = gradient._replace(call=trial.caller(path.impl, op=_compiled(trial, trial.op)))
        actual = trial.on_copies(compiled.run)(trial.inputs)
    except Exception as error:
        reason = None if path.rule else lacks_rule(error)
        problem = f"With gradients, it {raised(error)}"
        yield Skipped(reason, "gradients") if reason else Failed(path.name, problem, cause)
        return
    difference = from_eager(trial, gradient.run, actual, slack=2)
    yield Passed("gradients") if difference is None else Failed(path.name, difference.text, cause)
