"""A backward kernel under `vmap`, as for per-sample gradients and Jacobians, in one run.

The kernel is given the backward pass of a call that had the batch as a leading dimension all along. In that call, an
argument that needs a gradient has the batch even if the samples share it, or else its gradients would be summed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import serialized_backward, written_backward
from .._autograd.call_record import CallRecord
from .._autograd.function import Gradients
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, map_distinct, map_slots, tensors_in
from .._read.definition import Rule
from .._torch import autograd, transforms
from .._transforms import batch_dims
from . import shapes, signature
from .shapes import CallShapes
from .vmap import expanded, with_leading


def why_loops(operator: Operator) -> str | None:
    """Why a backward kernel cannot take a batch at once, although the op has a signature."""
    if operator.signature.handles:
        return "its Opaque residual was made for a call without the batch"
    return None if operator.definition.saved is None else "gufunc= does not describe what `save` returns"


def call(backward_op: Operator, flat: Flat, batched: Sequence[bool], size: int) -> Flat | None:
    """The returns of a batch of calls of the op `<name>_backward`. None if that takes a loop."""
    assert backward_op.forward_op is not None
    came, saved, sizes, text = flat
    record, grads = serialized_backward.deserialize(backward_op.forward_op, None, came, sizes, text)

    def run(*batch: Any) -> Gradients:
        return list(backward_op.call(serialized_backward.serialize(*batch))[0])

    found = _at_once(run, record, saved, grads, {id(t) for t, flag in zip(tensors_in(flat), batched) if flag}, size)
    return None if found is None else [found]


def run(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """`written_backward.run` for a backward kernel, with a shortcut through the levels of `grad` and `vmap`.

    The op `<name>_backward` gives the same, but each level would pass through the dispatcher, and each `vmap` would
    read and write the record as text.
    """
    level = transforms.TransformLevel() if transforms.active() and not rule.consumes else None
    if level is None or level.kind not in ("Grad", "Vmap"):
        return written_backward.run(record, rule, saved, grads)
    if level.kind == "Grad":  # A kernel has no derivative, so this level has nothing to record.
        inner_saved, inner_grads = map_distinct(lambda t: level.unwrap(transforms.unwrap_if_dead(t)), [saved, grads])
        with level.lowered(), autograd.modes(False, False):
            below = run(record, rule, inner_saved, inner_grads)
        return map_slots(level.wrap, below)
    with level.lowered():
        inner, flags = batch_dims.in_front([saved, grads], level.unbatch)
        batched = {id(tensor) for tensor, flag in zip(tensors_in(inner), flags) if flag}
        if not batched:
            return run(record, rule, *inner)
        found = _at_once(
            lambda own, *rest: run(own, rule, *rest), record, inner[0], inner[1], batched, level.batch_size
        )
    return written_backward.run(record, rule, saved, grads) if found is None else map_slots(level.batch, found)


def _at_once(
    run: Callable[[CallRecord, Sequence[Tensor], Gradients], Gradients],
    record: CallRecord,
    saved: Sequence[Tensor],
    grads: Gradients,
    batched: Collection[int],
    size: int,
) -> Gradients | None:
    """The gradients of all samples. The record is that of one, and `batched` has the ids of the batched tensors."""
    if why_loops(record.operator):
        return None
    core, plan, sample = signature.of(record.operator), record.plan, shapes.check(record.operator, record.values)
    whole = CallShapes((size, *sample.leading), sample.sizes)
    values, tensors = list(record.values), list[Tensor]()

    def replace(position: int, shape: Sequence[Any]) -> None:
        meta = values[position] = values[position].with_shape(torch.Size(shape))
        if meta.saved_index is not None:
            tensor, meta.saved_index = saved[meta.saved_index], len(tensors)
            tensors.append(expanded(tensor, id(tensor) in batched, shape))

    for operand in core.arguments:
        if (meta := values[operand.position]) is not None:
            ones = [1 for _ in range(len(sample.leading) + len(operand.dims or ()) - len(meta.shape))]
            is_shared = meta.saved_index is not None and id(saved[meta.saved_index]) not in batched
            stays = is_shared and not meta.requires_grad and operand not in core.written
            replace(operand.position, meta.shape if stays else (size, *ones, *meta.shape))
            if operand in core.written:
                replace(plan.new[operand.position], (size, *meta.shape))
    shapes.check_results(core, sample, core.results, record.returns)
    for operand in core.results + core.residuals:
        if (meta := values[plan.returns[operand.position]]) is not None:
            if operand.dims is None and not sample.fits_result(operand, meta.shape):
                return None
            replace(plan.returns[operand.position], with_leading(whole, operand, meta.shape))

    batch = CallRecord(plan, values, record.needs, is_first_call=record.is_first_call)
    outputs = {meta.output_index: meta.shape for meta in batch.outputs()}
    grads = [None if grad is None else expanded(grad, id(grad) in batched, outputs[i]) for i, grad in enumerate(grads)]
    try:
        found = run(batch, tensors, grads)
    except ContractError as error:
        note = f"Under vmap the batch of {size} is a leading dimension, which gufunc= promises that it broadcasts."
        raise ContractError(f"{error}\n{note}") from None
    return [None if grad is None else grad.reshape(size, *meta.shape) for grad, meta in zip(found, record.wanted())]
