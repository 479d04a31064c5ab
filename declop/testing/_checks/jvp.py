"""Forward-mode derivatives are those of what the op computes."""

from __future__ import annotations

from collections.abc import Iterator

from .._calculus import ForwardCheck, Problem
from .._errors import lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._sound import sound_impls, unsound
from ._support import grad_path
from .backward import HIDDEN, backward, has_reference
from .determinism import can_compare, determinism


@check(rank=50)
def jvp(trial: Trial) -> Iterator[Finding]:
    impls, definition = sound_impls(trial), trial.definition
    if not trial.differentiable:
        yield Skipped("no argument is a differentiable dense tensor")
    elif not impls:
        yield unsound(trial)
    elif not can_compare(trial, impls[0]):
        yield Skipped("its effects change its results from call to call")
    else:
        # With no written rule, a random op runs forward itself.
        runs_forward = definition.is_random and not (definition.jvp or definition.backward)
        impl = trial.reference if runs_forward and trial.reference in impls else impls[0]
        call, has_forward = trial.caller(impl), has_reference(trial, grad_path(trial, impl))
        values = trial.caller(trial.reference) if has_forward else call
        reference = trial.plain_forward if has_forward else None
        chosen = trial.with_gradients.__contains__
        yield _judge(trial, Problem(trial, call, reference, values, trial.inputs, trial.differentiable, chosen))


def _judge(trial: Trial, problem: Problem) -> Finding:
    definition, checker = trial.definition, ForwardCheck(problem)
    method = "jvp" if definition.jvp else "backward" if definition.backward else "forward"
    for name, failed in trial.blamed(determinism, backward).items():
        is_relied_on = name.startswith("backward") or definition.options.linear is not None
        if method != "jvp" and is_relied_on:
            return Skipped(f"it depends on {name}, which fails the check {failed}")
    try:
        if not checker.own(trial.inputs):
            return Skipped("no result is a differentiable dense tensor")
    except Exception as error:
        reason = lacks_rule(error)
        if reason or (method != "jvp" and "forward" in trial.blamed(backward)):
            return Skipped(reason or "it is derived from forward, which fails the check backward")
        return Failed(method, raised(error), "jvp must return the tangent of each result, in that result's shape")
    if trial.definition.options.surrogate:
        return Skipped("surrogate=True: it runs, but is not held to forward's derivative")
    if fault := checker.run():
        if method == "forward" or fault.in_forward:
            return Failed("forward", fault.text, fault.hint or HIDDEN)
        cause = fault.hint or f"{method} is not the derivative of forward: a term is wrong or missing"
        return Failed(method, fault.text, cause)
    if checker.unclear:
        return Skipped(f"finite differences are too rough to judge {', '.join(checker.unclear)}")
    return Passed()
