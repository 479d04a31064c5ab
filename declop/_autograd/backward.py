"""The backward pass of one call: which method gives the gradients, and where their own derivatives come from.

A written rule always gives the values. Under `create_graph=True`, or inside another transform, those values must be
differentiable in turn:

- A rule in plain torch code that takes only tracked values is simply run under autograd.
- A backward kernel is opaque, and a rule that takes untracked values (residuals, say) would give a wrong second
  derivative. Their values get the derivative of the written `backward`, or else the second derivative of
  `forward`, if its first one agrees with the rule.
- The gradient of a `linear=` argument gets its derivatives from the op and the rule themselves: see `linear.py`.
- Where neither can serve, the values are returned all the same, and differentiating them raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._dtensor import sharding
from .._errors import ContractError, MissingRuleError
from .._read.definition import Rule, Source
from .._torch import autograd, guards, keys, tracing, transforms
from .._types import handles
from . import (
    agreement,
    deferred,
    derived,
    opaque_backward,
    overwritten_arguments,
    reverse_from_jvp,
    rule_numbers,
    written_backward,
)
from .attach_derivative import attach_derivative, raise_on_derivative, refusing
from .call_record import CallRecord
from .function import Gradients, TensorFunction, may_differentiate
from .lost_history import BackwardMode
from .plan import is_opaque_rule, why_not_rerun


class WatchedRuns:
    """What the written `backward` of one op did when it last ran under autograd."""

    def __init__(self, operator: Operator) -> None:
        self.last_stayed_in_torch = False


def residuals_overwritten(operator: Operator, rule: Rule) -> ContractError:
    return ContractError(
        f"{operator.title}.{rule.name} has overwritten its residuals, so it cannot run a second time."
        "\nRun the forward pass again, or drop Mut from `residuals`."
    )


class Backward:
    """Called with the saved tensors and the gradients of the outputs, it gives a gradient for each input."""

    def __init__(self, record: CallRecord, is_transformed: bool) -> None:
        self.record, self.rule, self.operator = record, record.plan.rule, record.operator
        self.wanted = record.wanted()
        self.is_transformed = is_transformed
        """A transform or a graph owns the saved tensors, so a rule may overwrite only copies."""
        self.has_overwritten_residuals = False
        self.watched: overwritten_arguments.Watched = ()
        self.tokens = handles.keep_alive(record.values)

    @staticmethod
    def replay(record: CallRecord, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        return Backward(record, is_transformed=True)(saved, grads)

    def __call__(self, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        if self.is_transformed:  # the transform may be over by now, as for the function that `vjp` returns
            saved = [transforms.unwrap_if_dead(tensor) for tensor in saved]
        present, found = [grad for grad in grads if grad is not None], list[Tensor | None]()
        try:
            with keys.without_autocast():
                if present and type(present[0]) is not Tensor and sharding.concerns(present):
                    found += sharding.gradients(self._wanted_grads, saved, grads)
                elif present:
                    found += self._wanted_grads(saved, grads)
        except MissingRuleError as error:
            if not deferred.can_wait(present):
                raise
            found += self._plus([None] * len(self.wanted), deferred.zero_or_raise(present, error))
        by_input = dict(zip(self.wanted, found))
        return [by_input.get(meta) for meta in self.record.metas(self.record.plan.inputs)]

    def unpack(self, ctx: Any) -> Sequence[Tensor]:
        """`ctx.saved_tensors`, with better errors than torch's."""
        if self.rule is None:
            return overwritten_arguments.unpack(self.operator, ctx, self.watched)
        try:
            saved: Sequence[Tensor] = ctx.saved_tensors
        except RuntimeError:
            self._check_residuals_intact()
            raise
        return saved

    def _check_residuals_intact(self) -> None:
        if self.has_overwritten_residuals:
            assert self.rule is not None
            raise residuals_overwritten(self.operator, self.rule)

    def _plus(self, found: Gradients, zero: Tensor) -> list[Tensor]:
        return [deferred.plus(grad, zero) for grad in self._filled(found)]

    def _filled(self, found: Gradients) -> list[Tensor]:
        return [meta.zeros() if grad is None else grad for meta, grad in zip(self.wanted, found)]

    def _wanted_grads(self, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        count = len(self.record.outputs())
        if any(grad is not None for grad in grads[count:]):  # a double backward has reached an extra output
            raise self._no_higher_derivative()
        grads = grads[:count]
        present = [grad for grad in grads if grad is not None]
        if self.rule is None and self.operator.definition.jvp and self._forward_can_stand_in():
            return reverse_from_jvp.gradients(self.record, saved, grads, lambda: self._derived(saved, grads, present))
        if self.rule is None:
            return self._derived(saved, grads, present)
        zero = self._check_ignored(self.rule, grads) if self.record.plan.grads_ignored else None
        if self.rule.derived_slots and self._forward_can_stand_in():
            agreement.check_closed_over(
                self.record, saved, derived.saved_arguments(self.record, saved, derived.REVERSE)
            )
        found = self._written(self.rule, saved, grads, present)
        return found if zero is None else self._plus(found, zero)

    def _derived(self, saved: Sequence[Tensor], grads: Gradients, present: Sequence[Tensor]) -> Gradients:
        if not (saved and deferred.can_wait(present)):
            return derived.gradients(self.record, saved, grads)
        # A second trace of forward would make up other data-dependent sizes than those that the first one did.
        if all(tracing.hint(size) is not None for grad in present if not grad.is_nested for size in grad.shape):
            # The engine runs the `backward` of any autograd Function in forward, after forward has returned.
            forward, tensors = self.operator.definition.forward.function, [*saved, *present]
            try:
                with opaque_backward.trial_trace(self.record, forward, tensors), escape_detection.StaticShapeMode():
                    return derived.gradients(self.record, saved, grads)
            except Exception as error:
                if not opaque_backward.may_avoid(error):
                    raise
        return deferred.in_graph("derived_backward", self.record, saved, grads)

    def _written(self, rule: Rule, saved: Sequence[Tensor], grads: Gradients, present: Sequence[Tensor]) -> Gradients:
        is_known_opaque, tensors = is_opaque_rule(self.operator, rule), [*saved, *present]
        is_traced = type(present[0]) is not Tensor and deferred.can_wait(present)
        if is_traced and not (is_known_opaque or autograd.in_dual_level() or sharding.concerns(tensors)):
            return self._traced(rule, saved, grads)
        if not may_differentiate(tensors):
            is_plain = is_known_opaque or type(present[0]) is Tensor
            return self._run(rule, saved, grads) if is_plain else self._run_watched(rule, saved, grads)[0]
        if self.operator.definition.options.linear is not None:
            from . import linear

            if linear.can_attach(self.record):
                return self._with_linear_derivative(rule, saved, grads, is_known_opaque)
        if is_known_opaque or (self.record.takes_untracked and self._forward_can_stand_in()):
            return self._with_other_derivative(rule, saved, grads, tensors)
        try:
            found, is_opaque = self._run_watched(rule, saved, grads)
        except MissingRuleError as error:
            if not isinstance(error.__cause__, RuntimeError) or transforms.active() or tracing.has_no_data(tensors):
                raise
            is_opaque = True  # NumPy takes no tensor that autograd follows
            self.operator.kept(WatchedRuns).last_stayed_in_torch = False
        if is_opaque:
            return self._with_other_derivative(rule, saved, grads, tensors, is_opaque=True)
        return self._with_anchors(found, saved) if self.record.takes_untracked else found

    def _traced(self, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        tensors = [*saved, *(grad for grad in grads if grad is not None)]
        try:
            if obstacle := opaque_backward.why_untraceable(self.record, rule):
                raise obstacle
            with opaque_backward.trial_trace(self.record, rule.function, tensors):
                return self._run_watched(rule, saved, grads)[0]
        except escape_detection.LeftTorch as error:
            if not deferred.fits_in_graph(self.record):
                reason, remedy = (
                    f"backward cannot be traced ({error})",
                    "Name the values that it needs in place of `saved`",
                )
                raise self.operator.missing("cannot be differentiated here", reason, remedy) from error
        except Exception as error:
            if not (opaque_backward.may_avoid(error) and deferred.fits_in_graph(self.record)):
                raise
        return deferred.in_graph("opaque_backward", self.record, saved, grads)

    def _run(self, rule: Rule, saved: Sequence[Tensor], grads: Gradients, is_last: bool = True) -> Gradients:
        """`is_last` is false where a higher derivative may come back to the saved tensors."""
        if rule.consumes:
            self._check_residuals_intact()
            present = [grad for grad in grads if grad is not None]
            may_come_back = not is_last or self.is_transformed or transforms.active() or torch.is_grad_enabled()
            self.has_overwritten_residuals = not may_come_back and guards.are_plain([*saved, *present])
            if not self.has_overwritten_residuals:
                saved = written_backward.with_copied_residuals(self.record, saved, present)
        if self.operator.definition.options.gufunc is not None and rule is not self.operator.definition.backward:
            from .._gufunc import backward

            return backward.run(self.record, rule, saved, grads)
        return written_backward.run(self.record, rule, saved, grads)

    def _run_watched(self, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> tuple[Gradients, bool]:
        """Run `backward` on tensors that only torch code can use. Also tells whether it turned out to be other code."""
        with tracing.function_modes_enabled(), (mode := BackwardMode()):
            found = self._run(rule, saved, grads, is_last=False)
        is_opaque = mode.is_opaque(found)
        self.operator.kept(WatchedRuns).last_stayed_in_torch = not (is_opaque or mode.value_escape)
        if mode.value_escape and not is_opaque:
            return found, rule_numbers.loses_derivative(self.record, rule, saved, grads)
        return found, is_opaque

    def _check_ignored(self, rule: Rule, grads: Gradients) -> Tensor | None:
        """A gradient for a written argument that the rule does not take would be dropped, so it must be zero."""
        zero = None
        for name, positions in self.record.plan.grads_ignored.items():
            indices = [meta.output_index for meta in self.record.metas(positions) if meta.output_index is not None]
            came = [grad for index in indices if (grad := grads[index]) is not None]
            if came:
                error = self.operator.missing(
                    derived.REVERSE.what,
                    f"the new value of {name} has a gradient, which {rule.name} does not take",
                    f"Add the parameter grad_{name} to {rule.name}, or mark {name} Mut[NoGrad[...]]",
                )
                if not (deferred.can_wait(came) or (guards.are_plain(came) and not torch.is_grad_enabled())):
                    raise error
                zero = deferred.zero_or_raise(came, error) + (0 if zero is None else zero)
        return zero

    # Higher derivatives

    def _forward_can_stand_in(self) -> bool:
        return self.record.plan.can_rerun and self.record.saves_all_arguments()

    def _with_anchors(self, found: Gradients, saved: Sequence[Tensor]) -> list[Tensor]:
        """What differentiable torch code gave, such that a derivative through its untracked values raises."""
        anchors = [saved[index] for index in self.record.anchors]
        return raise_on_derivative(self._filled(found), self._no_higher_derivative, anchors)

    def _with_other_derivative(
        self, rule: Rule, saved: Sequence[Tensor], grads: Gradients, tensors: Sequence[Tensor], is_opaque: bool = False
    ) -> Gradients:
        with autograd.modes(False, False):
            values = self._as_values(self._run(rule, saved, grads, is_last=False))
        return attach_derivative(values, self._differentiable(len(saved), grads, is_opaque), tensors)

    def _with_linear_derivative(
        self, rule: Rule, saved: Sequence[Tensor], grads: Gradients, is_known_opaque: bool
    ) -> Gradients:
        from . import linear

        with autograd.modes(False, False):
            if is_known_opaque:
                found, is_opaque = self._run(rule, saved, grads, is_last=False), False
            else:
                found, is_opaque = self._run_watched(rule, saved, grads)
            values = self._as_values(found)
        otherwise = self._differentiable(len(saved), grads, is_opaque)
        return linear.attach(self.record, saved, grads, values, otherwise, Backward.replay)

    def _as_values(self, found: Gradients) -> list[Tensor]:
        """An inference tensor could not be given a history."""
        filled = zip(self.wanted, self._filled(found))
        return [grad.to(meta.dtype, copy=grad.is_inference()) for meta, grad in filled]

    def _differentiable(self, count: int, grads: Gradients, is_opaque: bool) -> TensorFunction:
        """The gradients as a function that can be differentiated, of the saved tensors and the gradients that came."""
        came, written = [grad is not None for grad in grads], self.operator.definition.backward

        def split(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Gradients]:
            remaining = iter(tensors[count:])
            return tensors[:count], [next(remaining) if present else None for present in came]

        def from_forward(*tensors: Tensor) -> list[Tensor]:
            with keys.without_autocast():
                found = self._filled(derived.gradients(self.record, *split(tensors), derived.HIGHER))
            arguments = derived.saved_arguments(self.record, tensors[:count], derived.HIGHER)
            zero = agreement.check_forward(self.record, tensors[:count], arguments, derived.HIGHER)
            return deferred.times_one_plus(found, zero)

        def from_written(*tensors: Tensor) -> list[Tensor]:
            assert written is not None
            with keys.without_autocast():
                found, escaped = self._run_watched(written, *split(tensors))
            if escaped:
                raise self._no_higher_derivative()
            return self._with_anchors(found, tensors[:count])

        is_opaque = is_opaque or (written is not None and is_opaque_rule(self.operator, written))
        is_usable = written is not None and not is_opaque and self._has_values_for(written)
        if self._forward_can_stand_in() and not (is_usable and not self.record.takes_untracked):
            return from_forward
        return from_written if is_usable else refusing(self._no_higher_derivative)

    def _has_values_for(self, other: Rule) -> bool:
        assert self.rule is not None
        return all(
            self.rule.takes(want.source)
            if want.source in (Source.SAVED, Source.RESIDUALS, Source.RESULT)
            else want.source is Source.GRAD or all(m.saved_index is not None for m in self.record.metas_for(want))
            for want in other.parameters
        )

    def _no_higher_derivative(self) -> MissingRuleError:
        operator, rule = self.operator, self.rule
        assert rule is not None
        is_torch_code = self.record.takes_untracked and not is_opaque_rule(operator, rule)
        reason = rule.name + (" uses values whose own derivatives are unknown" if is_torch_code else " is opaque")
        if operator.definition.options.linear is not None:
            from . import linear

            if error := linear.unsaved_error(self.record, rule):
                return error
            reason = f"{linear.limit(operator)}; {reason}"
        if blocked := why_not_rerun(operator):
            return derived.HIGHER.error(operator, f"{reason}, and {blocked}")
        unsaved = set(self.record.plan.tensor_arguments) - set(self.record.plan.tensors_named_by(rule))
        names = [each.parameter.name for each in operator.signature.arguments if not unsaved.isdisjoint(each.slots)]
        return operator.missing(
            derived.HIGHER.what,
            f"{reason}, and forward cannot stand in, since {rule.name} does not name {' or '.join(names)}",
            f"Add {', '.join(names)} to the parameters of {rule.name}",
        )
