"""Running the kernels of an op, and its written gradients, on one derived input, and comparing them with the reference.

The author did not choose this input, and it may be ill conditioned. So the tolerance is wider than on a sample, where
small errors are found anyway, and a difference counts only if the reference itself is reliable there.

The tolerance comes to some 5e-5 of a result's size in float32 and a few percent in bfloat16, and more where the inputs
are much larger than the sample's.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Collection, Iterator

import attrs
import torch
from torch import Tensor

from ..._compare.closeness import EPS32, Difference, Reference, Tolerance, difference_in_form, rms, unit
from ..._compare.named import Inputs, Outputs, Run
from ..._compare.tensors import is_inexact, numbers, same_outputs
from .._calculus import Problem, ReverseCheck
from .._checks._support import Gradient, GradPath, grad_path, grad_paths, gradient_for, gradient_of, written_gradients
from .._checks.kernels import compare_with_reference
from .._derivatives import vjp_of
from .._differences import typical
from .._errors import first_line, is_refusal, lacks_rule, raised
from .._guard import MemoryGuard, TooSlow
from .._report import Failed, Finding, Passed, Skipped
from .._trial import Impl, Trial
from .._writes import WriteWatch
from .axes import dimensions_of
from .case import Case
from .contract import Contract, has_finite_values, is_determined, uses_pointers
from .domains import Content, domains_of
from .ties import is_another_answer

_WORK, _ELEMENTS, _SECONDS = 5e7, 2**21, 3.0
"""What one input may cost. Seconds decide only for code that torch does not see, such as a loop in Python."""


def _scale(value: object) -> float:
    """The size of an output's elements, apart from fill values such as -1e9."""
    if not is_inexact(value) or not isinstance(value, Tensor):
        return abs(value) if isinstance(value, float) else 0.0
    values = numbers(value).flatten()
    values = values[:: 1 + len(values) // 4099]
    return min(rms(values), 10 * typical(values))


def _is_quantized(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int8, torch.uint8) and value.numel() > 0


class Comparer:
    """Compares on inputs that are derived from one sample. `excluded` names methods that are known to be wrong."""

    def __init__(self, sample: Trial, excluded: Collection[str]) -> None:
        self.sample, self.contract, self.excluded = sample, sample.kept(Contract), set(excluded)
        domains = sample.kept(domains_of)
        self.moving = [name for name, domain in domains.items() if domain.content is Content.NUMBERS]
        self.scales = {name: _scale(value) for name, value in self.contract.outputs.items()}
        self.gradients: dict[str, Gradient] = {}
        """What each written rule can differentiate."""
        self.has_derivative = False
        """Whether autograd on `forward`, or for a surrogate the rule `backward`, gives the right gradients."""
        self._work, self._largest, self._seconds = 0, 0, 0.0
        self._checks_bounds: dict[str, bool] = {}
        self._prepare_gradients()

    def _prepare_gradients(self) -> None:
        sample = self.sample
        impls = [impl for impl in sample.runnable() if impl.name not in self.excluded]
        for path, gradient in written_gradients(sample, impls):
            if path.name not in self.excluded and path.name not in self.gradients:
                self.gradients[path.name] = gradient
        self._on_sample = set(self.gradients)
        for path in grad_paths(sample, impls[:1]) if sample.differentiable else ():
            usual = grad_path(sample, path.impl)
            if path.rule is not usual.rule and path.name not in {*self.excluded, *self.gradients}:
                with contextlib.suppress(
                    Exception
                ):  # A backward kernel that declines the sample may take other inputs.
                    self.gradients[path.name] = gradient_of(sample, usual)
        for gradient in list(self.gradients.values())[:1] if not sample.draws(sample.reference) else ():
            with contextlib.suppress(Exception):
                actual = gradient.guarded(sample.inputs)
                self.scales |= {name: _scale(value) for name, value in actual.items()}
                whose, run = self._derivative(sample, gradient)
                case = Case("", sample, "")
                self.has_derivative = self._difference(case, whose, run, run(sample.inputs), actual, True) is None

    def is_affordable(self, growth: float) -> bool:
        """Whether the last input can be made so many times larger. A large intermediate grows with the square."""
        is_in_time = self._work * growth <= _WORK and self._seconds * growth <= _SECONDS
        return is_in_time and self._largest * growth**2 <= _ELEMENTS

    def findings(self, case: Case, only: str | None = None) -> Iterator[Finding]:
        """Nothing, if the op is not meant for this input."""
        trial, guards, start = case.trial, [MemoryGuard(max_calls=self.contract.max_calls)], time.process_time()
        expected = self.contract.expected(trial, None if self.sample.unguarded else guards[0], case.is_finite)
        if expected is None:
            return
        working = []
        for impl in trial.impls:
            if impl.name in self.excluded or not self._is_safe(case, impl.name):
                continue
            finding = None
            if impl != trial.reference and only in (None, impl.name):
                guards.append(MemoryGuard(poison=True, max_calls=3 * self.contract.max_calls))
                yield (finding := self._of_kernel(case, impl, expected, guards[-1]))
            if finding is None or isinstance(finding, Passed):
                working.append(impl)
        seen = set(self.excluded)
        if trial.eps > self.sample.eps:  # `backward` is a formula, and nobody has said that it is one for this dtype.
            seen.add("backward")
        for path in grad_paths(trial, working) if self._has_gradients(case) else ():
            if path.rule is not None and path.name not in seen and only in (None, path.name):
                seen.add(path.name)
                yield from self._of_gradient(case, path)
        largest = max(guard.largest for guard in guards)
        self._largest = largest if largest > 4 * trial.elements else 0
        self._work, self._seconds = sum(guard.work for guard in guards), time.process_time() - start

    def _is_safe(self, case: Case, method: str) -> bool:
        if case.needs_bounds_checks and method not in self._checks_bounds:
            sample = self.sample
            runs: dict[str, Run] = {impl.name: functools.partial(sample.run_on, impl) for impl in sample.impls}
            runs |= {rule: gradient.run for rule, gradient in self.gradients.items() if rule in self._on_sample}
            self._checks_bounds[method] = method in runs and not uses_pointers(sample, runs[method])
        return not case.needs_bounds_checks or self._checks_bounds[method]

    def _has_gradients(self, case: Case) -> bool:
        if not (self.gradients and case.has_gradients and case.added_to is None and case.trial.differentiable):
            return False
        # Away from the sample a solver may stop short of the solution, of which its `backward` is the derivative.
        if self.contract.loops and not (case.keeps_range or (case.is_mild and self.has_derivative)):
            return False
        if self.has_derivative:
            return not case.trial.draws(case.trial.reference)
        return case.is_mild and not self.sample.definition.options.surrogate

    def _on_error(self, case: Case, method: str, error: Exception, expected: Reference) -> Finding:
        if isinstance(error, TooSlow):
            return Skipped(f"it takes too many steps with {case.label}", f"{method}, some inputs")
        is_other_dtype = case.trial.eps > self.sample.eps
        if case.may_raise or is_other_dtype or is_refusal(error) or lacks_rule(error) or not expected.is_reliable():
            return Skipped(f"refused, with {case.label}: {first_line(error)}", f"{method}, some inputs")
        remedy = "If it is not meant for such arguments, raise an error of your own, or say so with `when`"
        return Failed(method, f"it {raised(error)}", f"{case.cause}. {remedy}")

    # Results

    def _of_kernel(self, case: Case, impl: Impl, expected: Outputs, guard: MemoryGuard) -> Finding:
        trial, reference = case.trial, case.trial.reference
        draws = trial.draws(reference)
        for index, needs in enumerate(trial.needs_patterns[:2]):

            def run(inputs: Inputs, needs: list[bool] = needs) -> Outputs:
                return trial.run_on(reference, trial.copied(inputs), needs)

            expected = run(trial.inputs) if index else expected
            watch = WriteWatch(trial.copied(trial.inputs), trial.mutable, MemoryGuard(True) if index else guard)
            try:
                with contextlib.nullcontext() if self.sample.unguarded else watch.guard:
                    actual = trial.run_on(impl, watch.inputs, needs)
                if not has_finite_values({n: v for n, v in actual.items() if n.startswith("residuals")}):
                    actual = trial.runner(impl, needs)(trial.inputs)  # Residuals may have room that is left unwritten.
            except Exception as error:
                return self._on_error(case, impl.name, error, Reference("", run, trial.inputs, Tolerance(), expected))
            if stray := watch.stray_write():
                return Failed(impl.name, *stray)
            if case.added_to is not None and not same_outputs(
                actual, case.added_to.runner(impl, needs)(case.added_to.inputs)
            ):
                continue
            if draws:
                difference = _of_draws(actual, expected, reference.name, case.is_finite)
            else:
                difference = self._difference(case, reference.name, run, expected, actual, False)
            if difference is not None:
                return Failed(impl.name, trial.needs_label(needs) + difference.text, case.cause)
        return compare_with_reference(trial, impl) if draws and case.tests_distribution else Passed(impl.name)

    def _tolerance(self, case: Case, expected: Outputs, is_gradient: bool) -> Tolerance:
        trial, settings = case.trial, case.trial.settings
        eps = max(trial.eps, self.sample.eps)
        is_short = eps > 2 * EPS32
        longest = max(dimensions_of(trial).values(), default=1)
        growth = longest / max([1, *dimensions_of(self.sample).values()])
        # A sum that is taken term by term drifts with its length. Short floats are summed in float32.
        slack = (4 if trial.eps > self.sample.eps else 2) if is_short else 2 + math.sqrt(longest) / 16
        # Where terms cancel, as in 1 - tanh(x) ** 2, the error has the size of the terms and not of the result.
        if is_gradient:
            # Both the size of a long sum and its drift grow with the root of its length.
            spread = min(growth**0.5, 8) if is_short else max(min(4 * growth, 256), growth)
            cancelled = unit(eps) * (1 + case.gain * max(1, spread))
        elif case.is_tiny and not self.contract.called.isdisjoint(("log1p", "expm1")):
            cancelled = 0.0  # These are there to be accurate near zero.
        else:
            cancelled = unit(min(eps, EPS32) if growth > 4 else eps) + case.gain * unit(min(eps, EPS32))
        relative, floors = (0.0 if is_short else 16 * unit(eps)) + settings.rtol, {}
        for name, value in expected.items():
            usual, own = self.scales.get(name, 0.0), _scale(value)
            floors[name] = cancelled * usual + (relative + (settings.atol / usual if usual else 0.0)) * own
            if is_short and not case.is_on_grid and "round" in self.contract.called and _is_quantized(value):
                # Near 127 one rounding in bfloat16 is worth a whole step, even where no input can move the result.
                floors[name] += min(1.0, slack * unit(eps) * float(numbers(value).double().abs().max()))
        disturbances = 0 if case.is_on_grid and not is_gradient and is_determined(trial) else 8
        lenient = case.is_finite
        return Tolerance(settings.rtol, settings.atol, eps, slack, lenient, floors, disturbances, self.moving)

    def _difference(
        self, case: Case, whose: str, run: Run, expected: Outputs, actual: Outputs, is_gradient: bool
    ) -> Difference | None:
        if _are_close(actual, expected, case.trial.eps):
            return None
        tolerance, inputs = self._tolerance(case, expected, is_gradient), case.trial.inputs
        reference = Reference(whose, run, inputs, tolerance, expected)
        difference = reference.difference(actual)
        if difference is None or not reference.is_reliable():
            return None
        if tolerance.disturbances:
            if is_another_answer(reference, actual, [n for n in self.moving if n in inputs], together=is_gradient):
                return None
            # Among many elements, a few disturbances miss some that are close to a tie.
            return Reference(whose, run, inputs, attrs.evolve(tolerance, disturbances=32), expected).difference(actual)
        return difference

    # Gradients

    def _derivative(self, trial: Trial, gradient: Gradient, loss_scale: float = 1.0) -> tuple[str, Run]:
        """The gradients to compare with, and their name in a report."""
        if not trial.definition.options.surrogate:
            run = vjp_of(_scaled(trial.plain_forward, loss_scale), gradient.names, gradient.chosen, strict=True)
            return "the derivative of forward", trial.on_copies(run)
        path = list(grad_paths(trial, trial.impls))[-1]
        return path.name, trial.on_copies(gradient_for(trial, path, gradient).run)

    def _of_gradient(self, case: Case, path: GradPath) -> Iterator[Finding]:
        trial = case.trial
        model = self.gradients.get(path.name) or next(iter(self.gradients.values()))
        gradient = gradient_for(trial, path, model)
        if not self._is_safe(case, path.name):
            return
        gradient = gradient._replace(call=_scaled(gradient.call, case.loss_scale))
        whose, run = self._derivative(trial, gradient, case.loss_scale)
        try:
            expected = run(trial.inputs) if self.has_derivative else {}
        except Exception:
            return
        if not has_finite_values(expected):
            return
        try:
            actual = gradient.guarded(trial.inputs, poison=True)
        except Exception as error:
            yield self._on_error(case, path.name, error, Reference(whose, run, trial.inputs, Tolerance(), expected))
            return
        if self.has_derivative:
            difference = self._difference(case, whose, run, expected, actual, True)
            problem = None if difference is None or self._is_excused(case, gradient, actual) else difference.text
        else:
            problem = _against_differences(trial, gradient, None)
        yield Passed(path.name) if problem is None else Failed(path.name, problem, case.cause)

    def _is_excused(self, case: Case, gradient: Gradient, actual: Outputs) -> bool:
        trial = case.trial
        if not has_finite_values(actual):
            # At the edge of a domain the slope may really be infinite, where autograd gives 0 by convention.
            return case.is_on_grid and not any(value.isnan().any() for value in actual.values())
        if trial.definition.options.surrogate or trial.elements > 2**12 or not case.is_mild:
            return False
        # It may be the derivative of forward that is wrong here.
        return _against_differences(trial, gradient, trial.plain_forward) is None


def _scaled(run: Run, factor: float) -> Run:
    def scaled(inputs: Inputs) -> Outputs:
        return {name: v * factor if is_inexact(v) and v.requires_grad else v for name, v in run(inputs).items()}

    return run if factor == 1 else scaled


def _against_differences(trial: Trial, gradient: Gradient, reference: Run | None) -> str | None:
    values = gradient.call if trial.definition.is_random else trial.caller(trial.reference)
    problem = Problem(trial, gradient.call, reference, values, trial.inputs, gradient.names, gradient.chosen)
    with contextlib.suppress(Exception), gradient.choosing():
        if not trial.draws(trial.reference) and (fault := ReverseCheck(problem).run()) and not fault.in_forward:
            return fault.text
    return None


def _are_close(actual: Outputs, expected: Outputs, eps: float) -> bool:
    """A quick test that is stricter than the full one, and that most inputs pass."""
    if difference_in_form(actual, expected, "") is not None:
        return False
    for name, value in actual.items():
        other = expected[name]
        if is_inexact(value) and type(value) is Tensor and value.layout is torch.strided and value.itemsize > 1:
            if value.numel() and not (value - other).abs().max() <= unit(eps) * other.abs().median() < math.inf:
                return False
        elif not same_outputs({name: value}, {name: other}):
            return False
    return True


def _of_draws(actual: Outputs, expected: Outputs, whose: str, is_finite: bool) -> Difference | None:
    """A kernel may draw other numbers than the reference, and a shape may depend on them."""
    difference = difference_in_form(actual, expected, whose)
    if difference is None and is_finite and has_finite_values(expected) and not has_finite_values(actual):
        return Difference("result", f"it gives NaN or infinity, and {whose} does not")
    return None if difference is None or "has the shape" in difference.text else difference
