"""Gradients, of the first and the second order, are those of what the op computes."""

from __future__ import annotations

from collections.abc import Iterator

from ..._compare.named import Outputs, Point, Run
from ..._dispatch import escape_detection
from ..._torch import keys
from .._calculus import Fault, Inquiry, Problem, Reverse
from .._derivatives import pullback, tracked
from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._sound import can_compare, sound_ways, unsound
from ._support import Gradient, Route, gradient_of, incoming, with_other_rules
from .determinism import determinism
from .mutation import mutation

HIDDEN = (
    "forward hides part of its work from autograd, with .detach(), .item(), .data, no_grad or NumPy. "
    "If that is meant, write backward and pass surrogate=True"
)


@check(rank=40)
def backward(trial: Trial) -> Iterator[Finding]:
    if not trial.differentiable:
        yield Skipped("no argument is a differentiable dense tensor")
        return
    ways, definition = sound_ways(trial), trial.definition
    found = list(with_other_rules(trial, ways))
    if not found:
        yield unsound(trial)
    for key, rule in [*definition.backward_kernels.items(), (trial.backend, definition.backward)] if found else ():
        if rule is not None and not any(route.rule is rule for route in found):
            if key != trial.backend:
                yield Skipped(f"no sample is on {keys.method_name(key)}", rule.name, unless_covered=True)
            elif trial.ways[0] not in ways:
                yield unsound(trial, part=rule.name)
            else:
                yield Skipped("a backward kernel takes its place here", rule.name, unless_covered=True)
    working: list[tuple[Route, Gradient]] = []
    for route in found:
        try:
            gradient = gradient_of(trial, route)
        except Exception as error:
            reason = lacks_rule(error)
            yield Skipped(reason, route.name) if reason else Failed(route.name, raised(error), _why_it_raises(route))
            continue
        yield from (Skipped(reason, part) for part, reason in gradient.left_out.items())
        if not incoming(trial, gradient, trial.point):
            yield Skipped("no result is a differentiable dense tensor")
        elif not can_compare(trial, route.way):
            yield Skipped("its effects change its results from call to call")
        elif definition.options.surrogate:
            working.append((route, gradient))
        else:
            yield from _orders(trial, route, gradient)
    yield from _surrogates(trial, working)


def _why_it_raises(route: Route) -> str:
    if route.rule is None:
        return "autograd cannot differentiate forward, as when it overwrites a value that it has used"
    return f"{route.name} must return one gradient for each differentiable argument, in that argument's shape"


def has_reference(trial: Trial, route: Route) -> bool:
    """Whether `forward`, run from the same seed, computes the same values."""
    definition = trial.definition
    return (
        trial.reference in sound_ways(trial)
        and definition.has_body
        and not (definition.is_random and route.way.name != "forward")
    )


def values_of(trial: Trial, route: Route, call: Run, names: list[str]) -> Run:
    if not trial.definition.is_random:
        return trial.caller(trial.reference) if has_reference(trial, route) else call
    # A random op may run other code when it is differentiated, and that draws other numbers.
    return lambda point: call(tracked(point, names))


def _failed(route: Route, fault: Fault, prefix: str = "", cause: str = "") -> Failed:
    after = f"After {route.way.name}, " if route.rule and route.way.name != "forward" else ""
    if fault.in_forward or route.rule is None:
        return Failed("forward", prefix + fault.text, fault.hint or HIDDEN)
    general = f"{route.name} is not the derivative of forward. If that is meant, pass surrogate=True"
    return Failed(route.name, prefix + after + fault.text, cause or fault.hint or general)


def _orders(trial: Trial, route: Route, gradient: Gradient) -> Iterator[Finding]:
    call, names, chosen = gradient.call, gradient.names, gradient.chosen
    reference = trial.plainly if has_reference(trial, route) else None
    problem = Problem(trial, call, reference, values_of(trial, route, call, names), trial.point, names, chosen)
    first = Inquiry(Reverse(problem))
    if fault := first.run():
        yield _failed(route, fault)
        return
    if failure := _one_at_a_time(trial, route, gradient):
        yield failure
        return
    if len(first.unclear) < len(names):
        yield Passed(route.name)
    if first.unclear:
        yield Skipped(f"finite differences are too rough to judge {', '.join(first.unclear)}", route.name)
    if route.name in trial.blamed(mutation, determinism):
        yield unsound(trial, route.name, "second order")
    else:
        yield _second_order(trial, route, gradient, first.reference)


def _one_at_a_time(trial: Trial, route: Route, gradient: Gradient) -> Failed | None:
    """Each gradient is the same when no other is needed."""
    if route.rule is None or len(gradient.names) == 1:
        return None
    for name in gradient.names[:8]:
        alone, label = pullback(gradient.call, [name], gradient.chosen), f"When only {name} needs a gradient, "
        cause = "a test of `needs` names the wrong argument, or skips work that this gradient shares"
        try:
            actual = trial.guarded(alone, trial.point, together=False)
        except Exception as error:
            return Failed(route.name, f"{label}it {raised(error)}", cause)

        def together(point: Point, wanted: Outputs = actual) -> Outputs:
            found = trial.guarded(gradient.run, point, together=False)
            return {key: found[key] for key in wanted}

        if difference := trial.against("a call that needs every gradient", together, slack=2).difference(actual):
            return Failed(route.name, label + difference.text, cause)
    return None


def _second_order(trial: Trial, route: Route, gradient: Gradient, reference: Run | None) -> Finding:
    def first_order(run: Run, create_graph: bool = True) -> Run:
        return pullback(run, gradient.names, gradient.chosen, create_graph, strict=run is reference)

    weights = incoming(trial, gradient, trial.point)
    exact = reference and first_order(reference)
    values = first_order(reference or gradient.call, create_graph=False)
    names = [*gradient.names, *weights]
    problem = Problem(
        trial, first_order(gradient.call), exact, values, trial.point | weights, names, lambda _: True, False
    )
    inquiry = Inquiry(Reverse(problem))
    try:
        fault = inquiry.run()
    except Exception as error:
        if reason := lacks_rule(error) or (
            escape_detection.leaves_torch(error) and f"{route.name} leaves torch: {first_line(error)}"
        ):
            return Skipped(reason, "second order")
        return Failed(route.name, f"In the second order, it {raised(error)}", _NOT_DIFFERENTIABLE)
    if fault is not None:
        return _failed(route, fault, "In the second order: ", _NOT_DIFFERENTIABLE)
    if inquiry.unclear:
        return Skipped(f"finite differences are too rough to judge {', '.join(inquiry.unclear)}", "second order")
    return Passed("second order")


_NOT_DIFFERENTIABLE = (
    "backward must be differentiable torch code, with no .detach(), no_grad, NumPy or in-place op on a value that it "
    "has used. Opaque code belongs in backward_cpu or backward_cuda"
)


def _surrogates(trial: Trial, working: list[tuple[Route, Gradient]]) -> Iterator[Finding]:
    """A surrogate gradient promises only that all of its rules agree."""
    if working:
        yield Skipped("surrogate=True: it runs, but is not held to forward's derivative", "values")
    for route, gradient in working[:-1] if not trial.definition.is_random else ():
        last, expected = working[-1]

        def run(point: Point, gradient: Gradient = expected) -> Outputs:
            return trial.guarded(gradient.run, point, together=False)

        if difference := trial.against(last.name, run, slack=2).difference(run(trial.point, gradient)):
            yield Failed(route.name, difference.text, difference.hint or f"{route.name} and {last.name} must agree")
        else:
            yield Passed(route.name)
