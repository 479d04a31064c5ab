"""Forward mode for one call: the written `jvp`, or else the derivative of `forward`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._errors import DeclopError, MissingRuleError
from .._lower.signature import fill, map_slots, pick, tensors_in
from .._markers import Tangents
from .._read.definition import Rule
from .._torch import autograd, keys, transforms
from .._types.leaves import Nothing
from . import derived
from .attach_derivative import attach_derivative, raise_on_derivative
from .call_record import CallRecord, TensorMeta
from .check_grads import Matcher, in_result_structure
from .function import Gradients
from .plan import plan_for
from .saved_tensors import save_call


def jvp(call: CallRecord, outputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    """The outputs' tangents. The record holds tensors, and its arguments are dual."""
    rule = call.operator.definition.jvp
    found = _from_forward(call, derived.FORWARD) if rule is None else _from_rule(call, rule, outputs, tangents)
    # A later write to a result also writes its tangent, which must therefore be nobody else's.
    return [
        torch.zeros_like(output) if tangent is None else tangent.to(output.dtype, copy=True)
        for output, tangent in zip(outputs, found)
    ]


def _or_zeros(tangents: Gradients, primals: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in zip(primals, tangents)]


def _from_forward(call: CallRecord, purpose: derived.Purpose) -> Gradients:
    function = derived.ForwardAsFunction(call.operator, map_slots(TensorMeta.of, call.flat), purpose)
    return function.jvp(tensors_in(call.flat))


def _from_rule(call: CallRecord, rule: Rule, outputs: Sequence[Tensor], tangents: Gradients) -> Gradients:
    operator = call.operator
    primals = map_slots(lambda tensor: autograd.unpack_dual(tensor)[0], call.values)
    record, saved, _ = save_call(CallRecord(plan_for(operator, rule), primals, call.needs), ())
    inputs = pick(primals, record.plan.inputs)
    given = _or_zeros(tangents, inputs)
    try:
        with keys.without_autocast(), escape_detection.watching() as mode:
            found = _or_zeros(run_jvp(record, rule, saved, given), outputs)
    except Exception as error:
        if isinstance(error, DeclopError) or not escape_detection.leaves_torch(error):
            raise
        reason = f"jvp is not plain torch code ({escape_detection.summary(error)})"
        raise operator.missing(derived.FORWARD.what, reason, "Put the opaque work in an op, and call that") from error
    inputs += tensors_in(tangents)
    has_outer_level = any(kind in ("Grad", "Jvp") for kind in transforms.kinds()[:-1]) or (
        torch.is_grad_enabled() and any(transforms.innermost(tensor).requires_grad for tensor in inputs)
    )
    if not (has_outer_level and (mode.memory_escape or record.takes_untracked)):
        return found
    # A level further out would not see how the tangents depend on the arguments.
    try:
        exact = _from_forward(call, derived.HIGHER)
    except MissingRuleError as error:
        message = str(error).replace("`backward`", "`jvp`")
        return raise_on_derivative(found, lambda: MissingRuleError(message), inputs)
    return attach_derivative(found, lambda *same: same, _or_zeros(exact, found))


def run_jvp(record: CallRecord, rule: Rule, saved: Sequence[Tensor], tangents: Sequence[Tensor]) -> Gradients:
    """Call the rule with a tangent for each input. Gives a tangent for each output."""
    operator, plan, signature = record.operator, record.plan, record.operator.signature
    flat = fill(record.flat, tangents, plan.inputs, TensorMeta)
    named = {argument.parameter.name: argument.rebuild(flat, gradient=True) for argument in signature.arguments}
    value = record.with_tensors(saved).call(rule, Tangents(**named))

    outputs = [meta for meta in record.metas(plan.outputs) if meta.output_index is not None]
    matcher = Matcher(operator.title, rule, "tangent", outputs)
    written = [
        argument
        for argument in signature.arguments
        if matcher.wants(record.metas(plan.grads_ignored.get(argument.parameter.name, ())))
    ]
    if isinstance(signature.result.kind, Nothing):
        expected = tuple(argument.rebuild(record.new, gradient=True) for argument in written)
        matcher.match("the written arguments", expected[0] if len(expected) == 1 else expected, value)
    elif written:
        raise operator.missing(
            derived.FORWARD.what,
            f"jvp gives the result's tangent, but not that of the new {written[0].parameter.name}",
            "Return that argument too, as a Mut[Tensor] in the result",
        )
    else:
        matcher.match("the result", in_result_structure(record, len(value) if type(value) is tuple else None), value)
    return [tangent if tangent is None else tangent.to(meta.dtype) for meta, tangent in matcher.found.items()]
