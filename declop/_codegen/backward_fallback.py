"""From a generated node to the general backward pass.

Both follow one plan, so the saved tensors are the same. Only the `CallRecord` is missing: a generated node keeps as
little as it can in `ctx.state`, and the record is made from that when it is needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._autograd import check_grads, compiled_autograd
from .._autograd.backward import Backward
from .._autograd.call_record import CallRecord, TensorMeta
from .._autograd.first_outputs import FirstOutputs
from .._autograd.function import Gradients, without_hooks_or_inference_mode
from .._autograd.saved_tensors import FromSave, make_record
from .._lower.signature import Flat, map_slots
from .._read.definition import Rule
from .._torch import autograd, memory
from .node_variables import NodeVariables
from .variables import Variable


def _entries(values: Flat, positions: Iterable[int]) -> list[Any]:
    """One for each tensor that may be in these slots, as a generated node counts them. It is None if there is none."""
    return [entry for at in positions for entry in (values[at] if type(values[at]) is list else [values[at]])]


def _from_state(node: NodeVariables, ctx: Any) -> CallRecord:
    """A record whose `TensorMeta`s have gaps, and whose `saved` is still a `FromSave`."""
    plan, signature = node.plan, node.operator.signature
    state = dict(zip(node.state, ctx.state if node.state else ()))

    def slot(variable: Variable) -> Any:
        if not variable.column.is_tensor:
            return state[variable.name]
        if not (state or variable.is_list):
            return TensorMeta()
        known = state.get(node.meta(variable), (None,))
        metas = [
            None if each is None else TensorMeta(each) if variable in node.with_shape else TensorMeta(*each)
            for each in (known if variable.is_list else [known])
        ]
        return metas if variable.is_list else metas[0]

    arguments = zip(signature.arguments, node.slots)
    slots = [list(map(slot, own)) or argument.flatten(state[argument.parameter.name]) for argument, own in arguments]
    values = signature.place(state.get("_d_op"), slots)
    values += [None if values[at] is None else slot(node.at[new]) for at, new in plan.new.items()]
    returns = signature.result.returns([None if each.column.mutable else slot(each) for each in node.result])
    if signature.residuals and node.residuals:
        returns += signature.residuals.returns(list(map(slot, node.residuals)))
    values += map_slots(TensorMeta.of, returns) + [None] * (len(signature.returns) - len(returns))

    edges = iter(memory.edge_metadata(ctx))
    for meta, flag in zip(_entries(values, plan.inputs), ctx.needs_input_grad[1 if node.constants else 0 :]):
        if flag:
            meta.requires_grad, (meta.dtype, meta.device) = True, next(edges)
    record = CallRecord(plan, values, [], state.get("_d_from_save", FromSave()))
    if plan.takes_needs or signature.needs is not None:
        record.needs = record.needs_from_metas()
    if signature.needs is not None:
        values[signature.needs] = record.needs
    return record


def _complete(
    record: CallRecord, saved: Sequence[Tensor | None], grads: Gradients
) -> tuple[CallRecord, list[Tensor], Gradients]:
    """Fill the gaps, and leave out the saved tensors and the gradients that are None for want of a tensor."""
    plan, some = record.plan, next(grad for grad in grads if grad is not None)
    absent = set()
    for meta, tensor in zip(_entries(record.values, plan.saved), saved):
        if tensor is None:
            absent.add(meta)
        else:
            meta.shape, meta.dtype, meta.device = tensor.shape, tensor.dtype, tensor.device
    tensors, outputs = [tensor for tensor in saved if tensor is not None], _entries(record.values, plan.outputs)
    if len(outputs) == 1 and outputs[0] is not None and outputs[0].dtype is None:
        outputs[0].shape, outputs[0].dtype, outputs[0].device = some.shape, some.dtype, some.device
    values = record.values
    if absent:
        values = map_slots(lambda meta: None if meta in absent else meta, values, kind=TensorMeta)
    complete = make_record(plan, values, record.needs, record.saved)
    for meta in complete.metas(range(len(values))):
        if meta.dtype is None:  # unless `save` returned it, no rule will see it
            like = some if meta.saved_index is None else tensors[meta.saved_index]
            meta.shape, meta.dtype, meta.device = meta.shape or like.shape[:0], like.dtype, like.device
    own = [grad for meta, grad in zip(outputs, grads) if meta is not None and autograd.is_inexact(meta)]
    return complete, tensors, [*own, *grads[len(outputs) :]]


def _spread(record: CallRecord, metas: Iterable[TensorMeta], found: Gradients) -> Gradients:
    by_input = dict(zip(metas, found))
    return [by_input.get(meta) for meta in _entries(record.values, record.plan.inputs)]


def _run(
    record: CallRecord,
    saved: Sequence[Tensor | None],
    grads: Gradients,
    overwritten: list[bool] | None = None,
    first_outputs: FirstOutputs | None = None,
) -> Gradients:
    if all(grad is None for grad in grads):
        return _spread(record, (), ())
    complete, tensors, grads = _complete(record, saved, grads)
    complete.first_outputs = first_outputs
    backward = Backward(complete, is_transformed=overwritten is None)
    try:
        return _spread(
            record, complete.metas(record.plan.inputs), without_hooks_or_inference_mode(backward, tensors, grads)
        )
    finally:
        if overwritten is not None and backward.has_overwritten_residuals:
            overwritten.append(True)


def run_backward(
    node: NodeVariables,
    ctx: Any,
    saved: Sequence[Tensor | None],
    grads: Gradients,
    overwritten: list[bool] | None = None,
) -> Gradients:
    """The caller passes `saved`, since a checkpoint lets each saved tensor be read only once.

    A rule may overwrite the residuals only if there is a list `overwritten` to note that in.
    """
    found = _run(_from_state(node, ctx), saved, grads, overwritten, ctx.first_outputs if node.compares_runs else None)
    return (None, *found) if node.constants else tuple(found)


def complete_record(
    node: NodeVariables, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients
) -> tuple[CallRecord, list[Tensor], Gradients]:
    return _complete(_from_state(node, ctx), saved, grads)


def match_grads(
    node: NodeVariables, rule: Rule, ctx: Any, saved: Sequence[Tensor | None], grads: Gradients, value: object
) -> Gradients:
    """For what `backward` returned, where the generated code did not accept it as it was."""
    record = _from_state(node, ctx)
    complete = _complete(record, saved, grads)[0]
    found = _spread(record, complete.wanted(), check_grads.match_grads(complete, rule, value))
    return (None, *found) if node.constants else tuple(found)


def prepare_for_compiled_autograd(node: NodeVariables, ctx: Any) -> None:
    compiled_autograd.prepare(ctx, _run, _from_state(node, ctx))
