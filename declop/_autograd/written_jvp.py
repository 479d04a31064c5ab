"""Calling a written `jvp` with the values that it names."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._dispatch import escape_detection
from .._errors import DeclopError
from .._lower.signature import fill
from .._markers import Tangents
from .._read.definition import Rule
from .._types.leaves import Nothing
from . import derived
from .call_record import CallRecord, TensorMeta
from .check_grads import Matcher, in_result_structure
from .function import Gradients


def run(record: CallRecord, rule: Rule, saved: Sequence[Tensor], tangents: Sequence[Tensor]) -> Gradients:
    """Call the rule with a tangent for each input. Gives a tangent for each output."""
    operator, plan, signature = record.operator, record.plan, record.operator.signature
    flat = fill(record.flat, tangents, plan.inputs, TensorMeta)
    named = {argument.parameter.name: argument.rebuild(flat, gradient=True) for argument in signature.arguments}
    try:
        value = record.with_tensors(saved).call(rule, Tangents(**named))
    except Exception as error:
        if isinstance(error, DeclopError) or not escape_detection.leaves_torch(error):
            raise
        reason = f"jvp is not plain torch code ({escape_detection.summary(error)})"
        raise operator.missing(derived.FORWARD.what, reason, "Put the opaque work in an op, and call that") from error

    matcher = Matcher(operator.title, rule, "tangent", record.outputs())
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
