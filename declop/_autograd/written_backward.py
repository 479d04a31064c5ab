"""Calling a written `backward`, or one of its kernels, with the values that it names."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._dispatch import fast_path
from .._lower.signature import map_slots
from .._read.definition import Rule, Source
from .._types.leaves import Nothing
from .call_record import CallRecord, TensorMeta
from .check_grads import in_result_structure, match_grads
from .function import Gradients
from .plan import plan_for


def run_rule(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """Gives a gradient, or None, for each input that wants one."""
    signature, plan = record.operator.signature, plan_for(record.operator, rule)

    def grad_of(meta: TensorMeta) -> Tensor:
        grad = None if meta.output_index is None else grads[meta.output_index]
        return meta.zeros() if grad is None else grad

    taken = [position for position in plan.grads_taken if position in plan.outputs]
    with_grads = CallRecord(plan, map_slots(grad_of, record.values, taken, TensorMeta), record.needs)
    if signature.result.is_plain and signature.differentiable_returns:
        first = with_grads.returns[:1]
    else:
        first = [] if isinstance(signature.result.kind, Nothing) else [in_result_structure(with_grads, rule.width)]
    call = record.with_tensors(saved)
    if not fast_path.DEBUG:
        return match_grads(record, rule, call.call(rule, *first, grads=with_grads))
    from .._dispatch import debug_checks

    with debug_checks.around_backward(record.operator, rule, _read_only(record, rule, saved, grads)):
        return match_grads(record, rule, call.call(rule, *first, grads=with_grads))


def _read_only(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> dict[str, Tensor]:
    """The tensors that a rule must not write to, by name."""
    found = {f"its gradient {index}" if len(grads) > 1 else "its gradient": g for index, g in enumerate(grads)}
    for want in rule.parameters:
        if not (want.source is Source.RESIDUALS and rule.consumes):
            tensors = [saved[meta.saved_index] for meta in record.metas_for(want) if meta.saved_index is not None]
            found |= {f"{want.name}[{i}]" if len(tensors) > 1 else want.name: t for i, t in enumerate(tensors)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def with_copied_residuals(record: CallRecord, saved: Sequence[Tensor], like: Sequence[Tensor] = ()) -> list[Tensor]:
    """The saved tensors, with residuals that a rule may overwrite. They are batched wherever one of `like` is."""
    copied = list(saved)
    for meta in record.metas(record.plan.returns[len(record.operator.signature.result.columns) :]):
        if meta.saved_index is not None:
            copy = saved[meta.saved_index].clone()
            for grad in like:
                copy = copy + grad.new_zeros((), dtype=copy.dtype)
            copied[meta.saved_index] = copy
    return copied
