"""Calling a written `backward`, or one of its kernels."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._dispatch import fast_path
from .._lower.signature import map_slots
from .._read.definition import Rule, Source
from .._types.leaves import Nothing
from .call_record import Record, TensorMeta
from .check_grads import match_gradients, result_shaped
from .function import Gradients
from .plan import plan_for


def run_rule(
    record: Record, rule: Rule, kept: Sequence[Tensor], grads: Gradients, wanted: Sequence[TensorMeta]
) -> Gradients:
    """Gives a gradient, or None, for each of `wanted`."""
    signature, plan = record.operator.signature, plan_for(record.operator, rule)

    def gradient(ref: TensorMeta) -> Tensor:
        grad = grads[ref.output] if ref.output >= 0 else None
        return ref.zeros() if grad is None else grad

    def tensor(ref: TensorMeta) -> Tensor | TensorMeta:
        return ref if ref.kept < 0 else kept[ref.kept]

    new = map_slots(gradient, record.new, plan.gradients, TensorMeta) if plan.gradients else record.new
    returns = map_slots(gradient, record.returns, signature.differentiable_returns, TensorMeta)
    if signature.result.is_plain and signature.differentiable_returns:
        first: Sequence[object] = returns[:1]
    else:
        first = (
            () if isinstance(signature.result.kind, Nothing) else [result_shaped(signature, returns, new, rule.width)]
        )
    restored = Record(
        record.operator,
        map_slots(tensor, record.flat, plan.arguments, TensorMeta) if plan.arguments else record.flat,
        map_slots(tensor, record.new, plan.new, TensorMeta) if plan.new else record.new,
        map_slots(tensor, record.returns, plan.returns, TensorMeta) if plan.returns else record.returns,
        record.needs,
        record.map_saved(tensor, TensorMeta) if plan.takes_saved else None,
    )
    if fast_path.DEBUG:
        from .._dispatch import debug_checks

        with debug_checks.around_backward(record.operator, rule, _read_only(record, rule, kept, grads)):
            value = restored.call(rule, *first, grads=new)
    else:
        value = restored.call(rule, *first, grads=new)
    if plan.is_flat and type(value) is tuple and len(value) == len(wanted) == len(signature.differentiable):
        for ref, grad in zip(wanted, value):
            if not (grad is None or (isinstance(grad, Tensor) and ref.describes(grad))):
                break
        else:
            return value
    return match_gradients(record, rule, value, wanted)


def _read_only(record: Record, rule: Rule, kept: Sequence[Tensor], grads: Gradients) -> dict[str, Tensor]:
    watched = {f"its gradient {index}" if len(grads) > 1 else "its gradient": g for index, g in enumerate(grads)}
    for want in rule.parameters:
        if not (want.source is Source.RESIDUALS and rule.consumes):
            refs = [ref for ref in record.named(want.source, want.argument, TensorMeta) if ref.kept >= 0]
            for index, ref in enumerate(refs):
                watched[f"{want.name}[{index}]" if len(refs) > 1 else want.name] = kept[ref.kept]
    return {name: tensor for name, tensor in watched.items() if tensor is not None}


def with_copied_residuals(record: Record, kept: Sequence[Tensor], like: Sequence[Tensor] = ()) -> list[Tensor]:
    """The saved tensors, with residuals that a rule may overwrite. They are batched wherever one of `like` is."""
    copied = list(kept)
    for ref in record.named(Source.RESIDUALS, -1, TensorMeta):
        copy = kept[ref.kept].clone()
        for grad in like:
            copy = copy + grad.new_zeros((), dtype=copy.dtype)
        copied[ref.kept] = copy
    return copied
