"""Whether code that is about to be timed is right on its sample, for `declop bench` and `declop.tune`.

A kernel is held to the checks that judge single runs of it. Gradients are compared in the first order only, since the
rest of the check `backward` would take too long on calls of a real size.
"""

from __future__ import annotations

import contextlib
import functools

from .._compare.closeness import Reference, floating
from .._compare.named import Inputs, Outputs, Run
from ._checks.backward import backward
from ._checks.determinism import can_compare, determinism
from ._checks.kernels import kernels
from ._checks.mutation import mutation
from ._derivatives import vjp_of
from ._errors import first_line
from ._report import Failed, Skipped
from ._trial import Impl, Trial


class Verifier:
    """Each method gives a line that says what is wrong, or None."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    @functools.cached_property
    def _failures(self) -> dict[str, str]:
        findings = (finding for check in (determinism, mutation, kernels) for finding in self.trial.findings(check))
        return {finding.method: _in_one_line(finding.problem) for finding in findings if isinstance(finding, Failed)}

    @functools.cached_property
    def _repeats(self) -> bool:
        """Whether two right computations give the same values."""
        trial, reference = self.trial, self.trial.reference
        if trial.definition.is_random and (trial.error_from(reference) or trial.kept(Trial.draws, reference)):
            return False
        return can_compare(trial, reference)

    def doubt(self) -> str | None:
        """Why the kernels could not be compared with the reference, if they could not."""
        trial, reference = self.trial, self.trial.reference
        if fault := self.kernel_fault(reference):
            return f"in {reference.name}, {fault}"
        names = {"", *(impl.name for impl in trial.impls)}
        skipped = (each for each in trial.findings(kernels) if isinstance(each, Skipped) and each.part in names)
        return next((each.reason for each in skipped if not each.unless_covered), None)

    def kernel_fault(self, impl: Impl) -> str | None:
        """In its results, its residuals or its writes."""
        return self._failures.get(impl.name) or self._failures.get("") or self._after_refill(impl)

    def _after_refill(self, impl: Impl) -> str | None:
        """A kernel that caches its result by pointer would look the fastest, since timing repeats one call."""
        trial = self.trial
        if impl == trial.reference or not self._repeats:
            return None
        other = trial.inputs | {name: trial.inputs[name] * 0.75 for name in floating(trial.inputs)}
        try:
            expected = trial.against(trial.reference.name, trial.runner(trial.reference), other, lenient=True)
        except Exception:  # Those values are outside the op's domain.
            return None
        buffers = trial.copied(trial.inputs, aliased=False)
        with contextlib.suppress(Exception):  # An expanded tensor cannot be refilled.
            if impl in trial.impls_for(other):
                trial.run_on(impl, buffers)
                for name in {*floating(trial.inputs), *trial.mutable}:
                    buffers[name].copy_(other[name])
                if difference := expected.difference(trial.run_on(impl, buffers)):
                    return f"when the same tensors hold new values, {_in_one_line(difference.text)}"
        return None

    def compiled_fault(self, call: Run, gradients: bool = False) -> str | None:
        """In the results, or else the gradients, of compiled `forward`. It is held to `forward` as plain code."""
        trial = self.trial
        ours, plain = (
            self._gradients(run) if gradients else trial.on_copies(run) for run in (call, trial.plain_forward)
        )
        difference = trial.against("forward", plain, slack=2).difference(ours(trial.inputs), values=self._repeats)
        return _in_one_line(difference.text) if difference else None

    def gradient_fault(self, kernel: str, rule: str, forcing: contextlib.AbstractContextManager[object]) -> str | None:
        """In the gradients of a call that, in the block `forcing`, runs this kernel and then this backward method."""
        trial = self.trial

        def call(inputs: Inputs) -> Outputs:
            trial.seed()
            return trial.call(inputs)

        if fault := self._failures.get(rule) if rule != "forward" else None:
            return fault
        draws_alike = kernel == trial.reference.name and can_compare(trial, trial.reference)
        if not (self._repeats or draws_alike):
            found = (each for each in trial.findings(backward) if isinstance(each, Failed) and each.method == rule)
            return next((_in_one_line(failure.problem) for failure in found), None)
        try:
            with forcing:
                actual = self._gradients(call)(trial.inputs)
        except Exception as error:
            return f"it raises {first_line(error)}"
        difference = self._right_gradients and self._right_gradients.difference(actual)
        return _in_one_line(difference.text) if difference else None

    def _gradients(self, call: Run, strict: bool = False) -> Run:
        def gradients(inputs: Inputs) -> Outputs:
            trial = self.trial
            run = vjp_of(call, trial.differentiable, trial.with_gradients.__contains__, strict=strict)
            return run(trial.copied(inputs, aliased=False))

        return gradients

    @functools.cached_property
    def _right_gradients(self) -> Reference | None:
        """Those of `forward` under autograd; or those of the written rule where that alone is right, as in a solver."""
        trial, plain, written = self.trial, None, None
        with contextlib.suppress(Exception):
            if trial.definition.has_body and not trial.definition.options.surrogate:
                plain = trial.against("forward", self._gradients(trial.plain_forward, strict=True), slack=2)
        with contextlib.suppress(Exception):
            written = trial.against("the op's backward", self._gradients(trial.caller(trial.reference, True)), slack=2)
        if plain is None or written is None:
            return plain or written
        is_disputed = plain.difference(written.outputs) is not None
        return written if is_disputed and not trial.blamed(backward) else plain


def _in_one_line(text: str) -> str:
    return " ".join(text.split())
