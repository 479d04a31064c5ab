"""Forward-mode derivatives are those of what the op computes."""

from __future__ import annotations

from collections.abc import Iterator

from .._calculus import Forward, Inquiry, Problem
from .._errors import lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._sound import can_compare, sound_ways, unsound
from ._support import route_of
from .backward import HIDDEN, backward, has_reference


@check(rank=50)
def jvp(trial: Trial) -> Iterator[Finding]:
    ways, definition = sound_ways(trial), trial.definition
    if not trial.differentiable:
        yield Skipped("no argument is a differentiable dense tensor")
    elif not ways:
        yield unsound(trial)
    elif not can_compare(trial, ways[0]):
        yield Skipped("its effects change its results from call to call")
    else:
        # With no written rule, a random op runs forward itself.
        way = trial.reference if definition.is_random and not definition.jvp and trial.reference in ways else ways[0]
        call, has_forward = trial.caller(way), has_reference(trial, route_of(trial, way))
        values = trial.caller(trial.reference) if has_forward else call
        reference = trial.plainly if has_forward else None
        chosen = trial.with_gradients.__contains__
        yield _judge(trial, Problem(trial, call, reference, values, trial.point, trial.differentiable, chosen))


def _judge(trial: Trial, problem: Problem) -> Finding:
    method, inquiry = "jvp" if trial.definition.jvp else "forward", Inquiry(Forward(problem))
    try:
        if not inquiry.own(trial.point):
            return Skipped("no result is a differentiable dense tensor")
    except Exception as error:
        reason = lacks_rule(error)
        if reason or (method == "forward" and "forward" in trial.blamed(backward)):
            return Skipped(reason or "it is derived from forward, which fails the check backward")
        return Failed(method, raised(error), "jvp must return the tangent of each result, in that result's shape")
    if trial.definition.options.surrogate:
        return Skipped("surrogate=True: it runs, but is not held to forward's derivative")
    if fault := inquiry.run():
        if method == "forward" or fault.in_forward:
            return Failed("forward", fault.text, fault.hint or HIDDEN)
        return Failed(
            method, fault.text, fault.hint or "jvp is not the derivative of forward: a term is wrong or missing"
        )
    if inquiry.unclear:
        return Skipped(f"finite differences are too rough to judge {', '.join(inquiry.unclear)}")
    return Passed()
