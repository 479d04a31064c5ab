"""Compiled with no graph break, the op and its gradients equal the eager ones."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._compare.closeness import Difference
from ..._compare.named import Outputs, Run
from .._errors import first_line, lacks_rule, raised, succeeds
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._sound import sound_impls, unsound
from ._support import grad_path, gradient_of
from .determinism import can_compare, determinism
from .fake import fake
from .mutation import mutation


def obstacle(trial: Trial) -> Skipped | None:
    """Why a traced run would only repeat what another check has found."""
    if trial.impls[0] not in sound_impls(trial):
        return unsound(trial)
    if trial.definition.options.inline and trial.reference not in sound_impls(trial):
        return unsound(trial, trial.reference.name)
    for finding in trial.findings(fake):
        if isinstance(finding, Failed):
            return Skipped("it fails the check fake")
        if isinstance(finding, Skipped) and not finding.part:
            return finding
    return None


def from_eager(trial: Trial, eager: Run, actual: Outputs, slack: float = 1) -> Difference | None:
    expected = trial.against("the eager call", trial.on_copies(eager), slack=slack)
    if trial.definition.is_random or not can_compare(trial, trial.impls[0]):
        found = expected.difference(actual, values=False)
        return None if found is None or "has the shape" in found.text else found
    return expected.difference(actual)


def _compiled(trial: Trial, op: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    # Dynamo caches by code object. With a new one, nothing of the caller's is evicted and no limit is reached.
    copied = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(copied, backend=trial.settings.backend, fullgraph=True, dynamic=False)


def clones(*tensors: Tensor) -> list[Tensor]:
    """Traced in place of the op, this shows whether the tracer takes such tensors at all."""
    return [tensor.clone() for tensor in tensors]


@check(rank=90)
def compile(trial: Trial) -> Iterator[Finding]:
    if skipped := obstacle(trial):
        yield skipped
        return
    impl = trial.impls[0]
    try:
        actual = trial.on_copies(trial.caller(impl, op=_compiled(trial, trial.op)))(trial.inputs)
    except Exception as error:
        if not succeeds(lambda: _compiled(trial, clones)(*trial.copied(trial.inputs).values())):
            yield Skipped(f"torch.compile fails on any function of such tensors: {first_line(error)}")
        else:
            yield Failed("", raised(error), "an argument, a field or a result is of a type that Dynamo cannot trace")
        return
    if difference := from_eager(trial, trial.caller(impl), actual):
        cause = "the result depends on something that the compiler does not see, or on whether it is being compiled"
        yield Failed(impl.name, difference.text, cause)
        return
    yield Passed()
    if trial.differentiable and (finding := _gradients(trial)):
        yield finding


def _gradients(trial: Trial) -> Finding | None:
    path = grad_path(trial, trial.impls[0])
    try:
        gradient = gradient_of(trial, path)
    except Exception as error:
        return Skipped(f"it has none in eager mode: {first_line(error)}", "gradients")
    if not gradient.incoming(trial.inputs):
        return None
    if blamed := trial.blamed(mutation, determinism).get(path.name):
        return Skipped(f"{path.name} fails the check {blamed}", "gradients")
    cause = f"{path.name} does something else on the fake tensors that a compiler traces it with. Opaque code belongs "
    cause += "in backward_cpu or backward_cuda"
    try:
        compiled = gradient._replace(call=trial.caller(path.impl, op=_compiled(trial, trial.op)))
        actual = trial.on_copies(compiled.run)(trial.inputs)
    except Exception as error:
        reason = None if path.rule else lacks_rule(error)
        problem = f"With gradients, it {raised(error)}"
        return Skipped(reason, "gradients") if reason else Failed(path.name, problem, cause)
    difference = from_eager(trial, gradient.run, actual, slack=2)
    return Passed("gradients") if difference is None else Failed(path.name, difference.text, cause)
