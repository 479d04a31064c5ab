"""Forward mode for one call.

A written derivative is the op's derivative in both modes. So the tangents come from the first of these that can serve:

1. the written `jvp`;
2. the op itself, if only its `linear=` argument has a tangent;
3. the written `backward`, transposed. It is linear in its gradient, so its vjp with respect to that is the jvp;
4. the derivative of `forward`; beside an opaque `backward`, only if the two agree.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._errors import ContractError, MissingRuleError
from .._lower.signature import Flat, map_distinct, map_slots, pick, tensors_in
from .._read.definition import Rule
from .._torch import autograd, keys, tracing, transforms
from . import agreement, deferred, derived, rule_numbers, transposition, written_backward, written_jvp
from .attach_derivative import attach_derivative, raise_on_derivative
from .call_record import CallRecord, TensorMeta
from .function import Gradients, vjp
from .lost_history import BackwardMode
from .plan import choose_rule, is_opaque_rule, plan_for
from .saved_tensors import save_call


def jvp(call: CallRecord, outputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    """The outputs' tangents. The record holds tensors, and its arguments are dual."""
    definition = call.operator.definition
    backward = choose_rule(call.operator, keys.backend_of(tensors_in(call.flat)))
    with keys.without_autocast():
        if definition.jvp is not None:
            found = _WrittenDerivative(call, definition.jvp, outputs, tangents).from_jvp()
        elif definition.options.linear is not None and (along := _linear_jvp(call, tangents)) is not None:
            found = along
        elif backward is not None:
            found = _WrittenDerivative(call, definition.backward or backward, outputs, tangents).from_backward()
        else:
            found = _from_forward(call, derived.FORWARD)
    # A rule may reach a dual tensor that is no argument, and a tangent can have no tangent at its own level.
    found = [t if t is None or transforms.is_legacy_batched(t) else autograd.unpack_dual(t)[0] for t in found]
    return [None if tangent is None else _own_tangent(output, tangent) for output, tangent in zip(outputs, found)]


def _own_tangent(output: Tensor, tangent: Tensor) -> Tensor:
    """A later write to a result also writes its tangent, which must therefore be nobody else's."""
    is_dense = output.layout is torch.strided and not output.is_nested
    if not (is_dense and ("Functionalize" in transforms.kinds() or tracing.has_no_data([output]))):
        return tangent.to(output.dtype, copy=True)
    # Autograd would give it the output's strides with a copy, which has no derivative under `functionalize`, and fails
    # for symbolic sizes.
    order = sorted(range(output.dim()), key=lambda dim: -(tracing.hint(output.stride()[dim]) or 0))
    copy = tangent.to(output.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(output.dim())])


class ForwardMode:
    """The `jvp` of one node. Once it has run, `constants` has the ids of the outputs that got no tangent from it."""

    def __init__(self, call: CallRecord, outputs: Sequence[Tensor]) -> None:
        self.call, self.outputs, self.constants = call, outputs, set[int]()

    def __call__(self, tangents: Gradients) -> Gradients:
        with autograd.without_saved_tensor_hooks():  # A checkpoint may recompute after forward mode has ended.
            found = jvp(self.call, self.outputs, tangents)
        self.constants = {id(output) for output, tangent in zip(self.outputs, found) if tangent is None}
        return found

    def without_zero_tangents(self, returns: Flat, positions: Sequence[int]) -> Flat:
        """A node must give each output a tangent. But zeros times an infinite derivative, as of `sqrt`, are NaN."""

        def primal(result: Tensor) -> Tensor:
            return autograd.unpack_dual(result)[0].clone() if id(result) in self.constants else result

        return map_slots(primal, returns, positions)


def _linear_jvp(call: CallRecord, tangents: Gradients) -> Gradients | None:
    from . import linear

    return linear.jvp(call, tangents)


def check_single_run(call: CallRecord, rule: Rule) -> Flat:
    """For an op that must not run twice and has an opaque rule. Its `forward` has run on dual tensors."""
    operator, returns = call.operator, call.returns
    outputs = derived.outputs_of(operator, returns, call.flat)
    tangents = [autograd.unpack_dual(tensor)[1] for tensor in pick(call.values, call.plan.inputs)]
    written = _WrittenDerivative(call, rule, outputs, tangents)
    found = [autograd.unpack_dual(output)[1] for output in outputs]
    zero = agreement.check_tangents(written.record, written.saved, tensors_in(tangents), found) if outputs else None
    checked = dict(zip(map(id, outputs), deferred.times_one_plus(outputs, zero)))
    return map_slots(lambda tensor: checked.get(id(tensor), tensor), returns)


def _or_zeros(tangents: Gradients, primals: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in zip(primals, tangents)]


def _from_forward(call: CallRecord, purpose: derived.Purpose) -> Gradients:
    function = derived.ForwardAsFunction(call.operator, map_slots(TensorMeta.of, call.flat), purpose, call.first_run)
    return function.jvp(pick(call.values, call.plan.tensor_arguments))


class _WrittenDerivative:
    def __init__(self, call: CallRecord, rule: Rule, outputs: Sequence[Tensor], tangents: Gradients) -> None:
        self.call, self.rule, self.outputs, self.tangents, self.operator = call, rule, outputs, tangents, call.operator
        primals = map_distinct(lambda tensor: autograd.unpack_dual(tensor)[0], call.values)
        self.record, self.saved, _ = save_call(CallRecord(plan_for(self.operator, rule), primals, call.needs), ())
        self.inputs, self.arguments = (pick(primals, at) for at in (call.plan.inputs, call.plan.tensor_arguments))
        for meta, tangent in zip(self.record.metas(call.plan.inputs), tangents):
            meta.requires_grad = tangent is not None

    def from_jvp(self) -> Gradients:
        with escape_detection.watching() as mode:
            found = written_jvp.run(self.record, self.rule, self.saved, _or_zeros(self.tangents, self.inputs))
        is_opaque = bool(mode.memory_escape)
        if mode.value_escape and not is_opaque:
            is_opaque = self._computes_with_numbers(_or_zeros(self.tangents, self.inputs))
        return self._with_higher_derivatives(_or_zeros(found, self.outputs), is_opaque)

    def from_backward(self) -> Gradients:
        probes = agreement.output_probes(self.record)
        try:
            found = self._transposed(probes)
        except ContractError:
            raise
        except RuntimeError as error:  # The rule is opaque, or torch's double backward of one of its ops is faulty.
            if self.record.plan.can_rerun:
                return self._from_agreeing_forward(derived.FORWARD)
            if not isinstance(error, MissingRuleError):
                raise
            reason = f"{self.rule.name} cannot be transposed"
            if name := self.operator.definition.options.linear:
                reason += f", and linear={name!r} does not help where another argument has a tangent"
            raise derived.FORWARD.error(self.operator, reason) from error
        if any(probe is None for probe in probes):  # backward says nothing of the new value of some argument
            others = _or_zeros(_from_forward(self.call, derived.FORWARD), self.outputs)
            return [other if probe is None else own for probe, own, other in zip(probes, found, others)]
        return found

    def _transposed(self, probes: Gradients) -> list[Tensor]:
        record, rule, definition = self.record, self.rule, self.operator.definition
        grads = [probe for probe in probes if probe is not None]
        if is_opaque_rule(self.operator, rule):
            raise derived.FORWARD.error(self.operator, f"{rule.name} is opaque")
        if not grads:
            return _or_zeros(probes, self.outputs)
        function, is_tracked = written_backward.as_function_of_grads(record, rule, self.saved, probes), list[bool]()
        reads_numbers = False

        def watched(*given: Tensor) -> Sequence[Tensor]:
            nonlocal reads_numbers
            with tracing.function_modes_enabled(), (mode := BackwardMode()):
                found = function(*given)
            if mode.is_opaque(found):
                raise derived.FORWARD.error(self.operator, f"{rule.name} is opaque")
            is_tracked.extend(map(autograd.is_tracked, found))
            reads_numbers |= bool(mode.value_escape)
            return found

        tangents = [tangent for tangent in self.tangents if tangent is not None]
        with derived.explaining(self.operator, derived.FORWARD):
            transposed = iter(vjp(watched, grads, [True] * len(grads), tangents))
        found = _or_zeros([None if probe is None else next(transposed) for probe in probes], self.outputs)

        # A graph would repeat the test on every run, so there it is only for a rule that gives cause for doubt.
        is_trusted = tracing.has_no_data(grads + tangents) and all(is_tracked) and not definition.options.surrogate
        if not (is_trusted or definition.is_random):
            found = deferred.plus_each(found, transposition.check(record, rule, self.saved))
        agreement.check_closed_over(record, self.saved, self.arguments)
        return self._with_higher_derivatives(found, reads_numbers and self._computes_with_numbers(probes))

    def _computes_with_numbers(self, given: Gradients) -> bool:
        """For a rule that has just called `.item()` or the like, on these gradients or tangents."""
        return self._is_followed() and rule_numbers.loses_derivative(self.record, self.rule, self.saved, given)

    def _from_agreeing_forward(self, purpose: derived.Purpose) -> list[Tensor]:
        found = _or_zeros(_from_forward(self.call, purpose), self.outputs)
        found = deferred.plus_each(found, agreement.check_forward(self.record, self.saved, self.arguments, purpose))
        if self.operator.kept(agreement.FiniteDifferenceTest).is_needed and self._is_followed():
            return self._with_derivative_of([tangent.detach() for tangent in found], found)
        return found

    def _is_followed(self) -> bool:
        """Whether a derivative of the tangents may be taken."""
        inputs = self.inputs + tensors_in(self.tangents)
        return any(kind in ("Grad", "Jvp") for kind in transforms.kinds()[:-1]) or (
            torch.is_grad_enabled() and any(layer.requires_grad for t in inputs for layer in transforms.layers(t))
        )

    def _higher_purpose(self) -> derived.Purpose:
        return derived.HIGHER._replace(remedy=derived.HIGHER.remedy.replace("backward", self.rule.name))

    def _with_higher_derivatives(self, found: list[Tensor], is_opaque: bool) -> list[Tensor]:
        """Where the rule is opaque or takes untracked values, autograd cannot differentiate the tangents by itself."""
        if not ((is_opaque or self.record.takes_untracked) and self._is_followed()):
            return found
        try:
            exact = _or_zeros(_from_forward(self.call, self._higher_purpose()), found)
        except MissingRuleError as error:
            message = str(error)
            return raise_on_derivative(
                found, lambda: MissingRuleError(message), self.inputs + tensors_in(self.tangents)
            )
        return self._with_derivative_of(found, exact)

    def _with_derivative_of(self, found: list[Tensor], exact: list[Tensor]) -> list[Tensor]:
        """`exact` has the tangents of `forward`, which is tested once their derivative is taken."""
        purpose, (saved, arguments) = self._higher_purpose(), agreement.without_transforms(self.saved, self.arguments)

        def checked(*same: Tensor) -> list[Tensor]:
            return deferred.times_one_plus(same, agreement.check_forward(self.record, saved, arguments, purpose))

        return list(attach_derivative(found, checked, exact))
