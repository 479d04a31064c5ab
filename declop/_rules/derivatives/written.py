"""Calling a written `backward`, or one of its kernels."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._lower.signature import map_slots
from ..._read.definition import Rule, Source
from ..._types.leaves import Nothing
from .. import debug
from .matching import match_gradients, result_shaped
from .nodes import Gradients
from .plan import plan_for
from .record import Record, Ref


@debug.checked_backward
def run_rule(record: Record, rule: Rule, kept: Sequence[Tensor], grads: Gradients, wanted: Sequence[Ref]) -> Gradients:
    """Gives a gradient, or None, for each of `wanted`."""
    signature, plan = record.operator.signature, plan_for(record.operator, rule)

    def gradient(ref: Ref) -> Tensor:
        grad = grads[ref.output] if ref.output >= 0 else None
        return ref.zeros() if grad is None else grad

    def tensor(ref: Ref) -> Tensor | Ref:
        return ref if ref.kept < 0 else kept[ref.kept]

    new = map_slots(gradient, record.new, plan.gradients, Ref) if plan.gradients else record.new
    returns = map_slots(gradient, record.returns, signature.differentiable_returns, Ref)
    if signature.result.is_plain and signature.differentiable_returns:
        first: Sequence[object] = returns[:1]
    else:
        first = (
            () if isinstance(signature.result.kind, Nothing) else [result_shaped(signature, returns, new, rule.width)]
        )
    restored = Record(
        record.operator,
        map_slots(tensor, record.flat, plan.arguments, Ref) if plan.arguments else record.flat,
        map_slots(tensor, record.new, plan.new, Ref) if plan.new else record.new,
        map_slots(tensor, record.returns, plan.returns, Ref) if plan.returns else record.returns,
        record.needs,
        record.map_saved(tensor, Ref) if plan.takes_saved else None,
    )
    value = restored.call(rule, *first, grads=new)
    if plan.is_flat and type(value) is tuple and len(value) == len(wanted) == len(signature.differentiable):
        for ref, grad in zip(wanted, value):
            if not (grad is None or (isinstance(grad, Tensor) and ref.describes(grad))):
                break
        else:
            return value
    return match_gradients(record, rule, value, wanted)


def with_copied_residuals(record: Record, kept: Sequence[Tensor], like: Sequence[Tensor] = ()) -> list[Tensor]:
    """The saved tensors, with residuals that a rule may overwrite. They are batched wherever one of `like` is."""
    copied = list(kept)
    for ref in record.named(Source.RESIDUALS, -1, Ref):
        copy = kept[ref.kept].clone()
        for grad in like:
            copy = copy + grad.new_zeros((), dtype=copy.dtype)
        copied[ref.kept] = copy
    return copied
