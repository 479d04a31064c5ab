"""The gradients of an op that has a written `jvp`, and no `backward`.

A written derivative is the op's derivative in both modes. `jvp` is linear in its tangents, so its vjp with respect to
those gives the gradients. Where it is opaque, the derivative of `forward` stands in if the two agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection, mutation
from .._errors import MissingRuleError
from .._lower.signature import fill, map_slots
from .._read.definition import Source
from . import agreement, deferred, derived, written_jvp
from .call_record import CallRecord, TensorMeta
from .function import Gradients, may_differentiate, vjp
from .plan import plan_for
from .saved_tensors import save_call


def gradients(
    record: CallRecord, saved: Sequence[Tensor], grads: Gradients, from_forward: Callable[[], Gradients]
) -> Gradients:
    operator, rule = record.operator, record.operator.definition.jvp
    assert rule is not None
    arguments, plan = derived.saved_arguments(record, saved, derived.REVERSE), plan_for(operator, rule)
    if operator.python_call or (plan.grads_ignored and operator.signature.result.kind.columns):
        return from_forward()  # jvp says nothing of closed-over tensors, or of a write beside a result
    flat = new = fill(record.flat, arguments, plan.tensor_arguments, TensorMeta)
    returns = map_slots(TensorMeta.zeros, record.returns, operator.signature.differentiable_returns, TensorMeta)
    if any(want.source not in (Source.ARGUMENT, Source.NEEDS, Source.SHAPES) for want in rule.parameters):
        new = map_slots(torch.clone, flat, plan.new)
        returns = operator.call(mutation.with_new_scratch(operator, new))
    own, tensors, _ = save_call(CallRecord.of(plan, flat, new, returns, record.needs), ())
    inputs, wanted = own.metas(plan.inputs), [meta.requires_grad for meta in record.metas(plan.inputs)]
    for meta, want in zip(inputs, wanted):
        meta.requires_grad = want

    def function(*tangents: Tensor) -> list[Tensor]:
        with escape_detection.watching() as mode:
            found = written_jvp.run(own, rule, tensors, tangents)
        if mode.value_escape or not any(tangent is not None and tangent.requires_grad for tangent in found):
            raise derived.REVERSE.error(operator, "jvp cannot be transposed")
        return [meta.zeros() if tangent is None else tangent for meta, tangent in zip(own.outputs(), found)]

    if not (own.takes_untracked and may_differentiate([*arguments, *(grad for grad in grads if grad is not None)])):
        with contextlib.suppress(MissingRuleError), derived.explaining(operator, derived.REVERSE):
            found = vjp(function, [meta.zeros() for meta in inputs], wanted, grads)
            return [grad for grad, want in zip(found, wanted) if want]
    filled = [meta.zeros() if grad is None else grad for meta, grad in zip(record.wanted(), from_forward())]
    return deferred.plus_each(filled, agreement.check_forward(own, tensors, arguments, derived.REVERSE))
