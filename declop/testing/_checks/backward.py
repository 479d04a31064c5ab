"""Gradients, of the first and the second order, are those of what the op computes."""

from __future__ import annotations

from collections.abc import Iterator

from ..._compare.named import Inputs, Outputs, Run
from ..._dispatch import escape_detection
from ..._torch import keys
from .._calculus import Fault, Problem, ReverseCheck
from .._derivatives import gradient_name, tracked, vjp_of
from .._errors import first_line, lacks_rule, raised
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Trial
from . import check
from ._linearity import linearity
from ._sound import sound_impls, unsound
from ._support import Gradient, GradPath, grad_paths, gradient_of, kernels_in
from .determinism import can_compare, determinism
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
    impls, definition = sound_impls(trial), trial.definition
    found = list(grad_paths(trial, impls))
    if not found:
        yield unsound(trial)
    elif definition.options.linear is not None:
        yield from (findings := list(linearity(trial, impls)))
        if any(isinstance(finding, Failed) for finding in findings):
            return
    rules = [(key, rule) for key, joined in definition.backward_kernels.items() for rule in kernels_in(joined)]
    for key, rule in [*rules, (trial.backend, definition.backward)] if found else ():
        if rule is not None and not any(path.rule is rule for path in found):
            if key != trial.backend:
                yield Skipped(f"no sample is on {keys.method_name(key)}", rule.name, unless_covered=True)
            elif trial.impls[0] not in impls:
                yield unsound(trial, part=rule.name)
            else:
                yield Skipped("a backward kernel takes its place here", rule.name, unless_covered=True)
    working: list[tuple[GradPath, Gradient]] = []
    for path in found:
        try:
            gradient = gradient_of(trial, path)
        except Exception as error:
            reason = lacks_rule(error)
            yield Skipped(reason, path.name) if reason else Failed(path.name, raised(error), _why_it_raises(path))
            continue
        yield from (Skipped(reason, part) for part, reason in gradient.left_out.items())
        if not gradient.incoming(trial.inputs):
            yield Skipped("no result is a differentiable dense tensor")
        elif not can_compare(trial, path.impl):
            yield Skipped("its effects change its results from call to call")
        elif definition.options.surrogate:
            working.append((path, gradient))
        else:
            with gradient.choosing():
                findings = list(_orders(trial, path, gradient))
            yield from findings
    yield from _surrogates(trial, working)


def _why_it_raises(path: GradPath) -> str:
    if path.rule is None:
        return "autograd cannot differentiate forward, as when it overwrites a value that it has used"
    return f"{path.name} must return one gradient for each differentiable argument, in that argument's shape"


def has_reference(trial: Trial, path: GradPath) -> bool:
    """Whether `forward`, run from the same seed, computes the same values."""
    draws_differently = trial.definition.is_random and path.impl.name != "forward"
    return trial.reference in sound_impls(trial) and trial.definition.has_body and not draws_differently


def values_of(trial: Trial, path: GradPath, call: Run, names: list[str]) -> Run:
    if not trial.definition.is_random:
        return trial.caller(trial.reference) if has_reference(trial, path) else call
    # A random op may run other code when it is differentiated, and that draws other numbers.
    return lambda inputs: call(tracked(inputs, names))


def _failed(path: GradPath, fault: Fault, prefix: str = "", cause: str = "") -> Failed:
    after = f"After {path.impl.name}, " if path.rule and path.impl.name != "forward" else ""
    if fault.in_forward or path.rule is None:
        return Failed("forward", prefix + fault.text, fault.hint or HIDDEN)
    general = f"{path.name} is not the derivative of forward. If that is meant, pass surrogate=True"
    return Failed(path.name, prefix + after + fault.text, cause or fault.hint or general)


def _orders(trial: Trial, path: GradPath, gradient: Gradient) -> Iterator[Finding]:
    call, names, chosen = gradient.call, gradient.names, gradient.chosen
    reference = trial.plain_forward if has_reference(trial, path) else None
    problem = Problem(trial, call, reference, values_of(trial, path, call, names), trial.inputs, names, chosen)
    first = ReverseCheck(problem)
    fault = first.run()
    if fault and not fault.in_forward and path.rule is None and trial.definition.jvp:
        yield Skipped("it is derived from jvp, which differs from the derivative of forward", path.name)
        return
    failure = _failed(path, fault) if fault else _one_at_a_time(trial, path, gradient)
    if failure is not None:
        yield failure
        return
    if len(first.unclear) < len(names):
        yield Passed(path.name)
    if first.unclear:
        yield Skipped(f"finite differences are too rough to judge {', '.join(first.unclear)}", path.name)
    if path.name in trial.blamed(mutation, determinism):
        yield unsound(trial, path.name, "second order")
    else:
        yield _second_order(trial, path, gradient, first.reference)


def _one_at_a_time(trial: Trial, path: GradPath, gradient: Gradient) -> Failed | None:
    """Each gradient is the same when no other is needed."""
    if path.rule is None or len(gradient.names) == 1:
        return None
    for name in gradient.names[:8]:
        label = f"When only {name} needs a gradient, "
        cause = "a test of `needs` names the wrong argument, or skips work that this gradient shares"
        try:
            actual = gradient._replace(names=[name]).guarded(trial.inputs)
        except Exception as error:
            return Failed(path.name, f"{label}it {raised(error)}", cause)

        def with_all(inputs: Inputs, key: str = gradient_name(name)) -> Outputs:
            return {key: gradient.guarded(inputs)[key]}

        if difference := trial.against("a call that needs every gradient", with_all, slack=2).difference(actual):
            return Failed(path.name, label + difference.text, cause)
    return None


def _second_order(trial: Trial, path: GradPath, gradient: Gradient, reference: Run | None) -> Finding:
    def first_order(run: Run, create_graph: bool = True) -> Run:
        return vjp_of(run, gradient.names, gradient.chosen, create_graph, strict=run is reference)

    weights = gradient.incoming(trial.inputs)
    exact = reference and first_order(reference)
    values = first_order(reference or gradient.call, create_graph=False)
    names = [*gradient.names, *weights]
    op, inputs = first_order(gradient.call), trial.inputs | weights
    problem = Problem(trial, op, exact, values, inputs, names, lambda _: True, is_continuous=False)
    checker = ReverseCheck(problem)
    try:
        fault = checker.run()
    except Exception as error:
        if reason := lacks_rule(error):
            return Skipped(reason, "second order")
        if escape_detection.leaves_torch(error):
            return Skipped(f"{path.name} leaves torch: {first_line(error)}", "second order")
        return Failed(path.name, f"In the second order, it {raised(error)}", _NOT_DIFFERENTIABLE)
    if fault is not None:
        return _failed(path, fault, "In the second order: ", _NOT_DIFFERENTIABLE)
    if checker.unclear:
        return Skipped(f"finite differences are too rough to judge {', '.join(checker.unclear)}", "second order")
    return Passed("second order")


_NOT_DIFFERENTIABLE = (
    "backward must be differentiable torch code, with no .detach(), no_grad, NumPy or in-place op on a value that it "
    "has used. Opaque code belongs in backward_cpu or backward_cuda"
)


def _surrogates(trial: Trial, working: list[tuple[GradPath, Gradient]]) -> Iterator[Finding]:
    """With surrogate=True, the only thing to check is that the backward rules agree with each other."""
    if working:
        yield Skipped("surrogate=True: it runs, but is not held to forward's derivative", "values")
    for path, gradient in working[:-1] if not trial.definition.is_random else ():
        last, expected = working[-1]
        if difference := trial.against(last.name, expected.guarded, slack=2).difference(gradient.guarded(trial.inputs)):
            yield Failed(path.name, difference.text, difference.hint or f"{path.name} and {last.name} must agree")
        else:
            yield Passed(path.name)
