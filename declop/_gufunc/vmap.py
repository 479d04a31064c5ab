"""`vmap` as one call, in which the batch is one more leading dimension: of the op, or of its backward kernel.

Broadcasting aligns dimensions from the right. So a batched tensor of lower rank gets dimensions of size 1 behind its
batch, and one that is not batched can stay as it is. Nothing is copied.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import serialized_backward
from .._autograd.call_record import CallRecord, TensorMeta
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, fill, tensors_in
from .._torch import autograd
from . import shapes, signature
from .shapes import CallShapes
from .signature import Operand


def _padded(tensor: Tensor, rank: int) -> Tensor:
    """A batched tensor, with dimensions of size 1 behind the batch."""
    for _ in range(rank - tensor.dim()):
        tensor = tensor.unsqueeze(1)
    return tensor


def _expanded(tensor: Tensor, is_batched: bool, shape: Sequence[Any]) -> Tensor:
    tensor = _padded(tensor, len(shape)) if is_batched else tensor
    is_whole = tensor.dim() == len(shape) and all(shapes.holds(n == size) for n, size in zip(tensor.shape, shape))
    return tensor if is_whole else tensor.expand(shape)


def changes_dtype(flat: Flat, batched: Sequence[bool]) -> bool:
    """In torch, a float64 scalar times a float32 vector is float32. With a batch dimension, it would be float64."""
    ranks = [(tensor, flag, tensor.dim() - flag) for tensor, flag in zip(tensors_in(flat), batched)]
    others = [tensor for tensor, _, rank in ranks if rank]
    for scalar in (tensor for tensor, flag, rank in ranks if others and flag and not rank):
        is_higher_kind = autograd.is_inexact(scalar) and not any(map(autograd.is_inexact, others))
        if not is_higher_kind and shapes.promoted([scalar, *others]) != shapes.promoted(others):
            return True
    return False


def call(operator: Operator, flat: Flat, batched: Sequence[bool], size: int, needs_residuals: bool) -> Flat:
    """The returns of a batch of calls."""
    core, flags = signature.of(operator), fill(flat, batched)
    samples = [flat[each.position] for each in core.arguments]
    own = [None if t is None else t.shape[flags[each.position] :] for each, t in zip(core.arguments, samples)]
    sample = shapes.fit(core, own)
    whole = CallShapes((size, *sample.leading), sample.sizes)
    # Each sample needs a draw, and residuals, of its own, even if they come from an argument that is not batched.
    has_unlisted = any(operand.dims is None for operand in core.residuals)
    expands = operator.definition.is_random or has_unlisted or (needs_residuals and bool(core.residuals))
    # Among scalars, one that stayed a scalar would no longer count in torch's promotion of dtypes.
    are_scalars = not any(own)

    by_identity = {id(tensor): (tensor, flag) for tensor, flag in zip(tensors_in(flat), batched)}

    @functools.cache  # so that `x is y` still holds
    def aligned(identity: int, rank: int) -> Tensor:
        tensor: Tensor
        tensor, is_batched = by_identity[identity]
        if expands:
            return _expanded(tensor, is_batched, (*whole.leading, *tensor.shape[tensor.dim() - rank :]))
        if is_batched:
            return _padded(tensor, len(whole.leading) + rank)
        return tensor.unsqueeze(0) if are_scalars else tensor

    given = list(flat)
    for operand, tensor in zip(core.arguments, samples):
        if tensor is not None:
            given[operand.position] = aligned(id(tensor), len(operand.dims or ()))
    returns = operator.call(given)
    for operand in () if expands else core.residuals:
        residual = returns[operand.position]
        if residual is not None:
            with contextlib.suppress(RuntimeError):  # the check below explains
                returns[operand.position] = _expanded(residual, False, _with_leading(whole, operand, residual.shape))
    shapes.check_results(core, whole, core.results + core.residuals, returns)
    return returns


def _with_leading(whole: CallShapes, operand: Operand, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape for a batch of a return that has this shape for one sample."""
    if operand.dims is None:
        return whole.leading[0], *shape
    return *whole.leading, *shapes.split(shape, operand)[1]


def why_backward_loops(operator: Operator) -> str | None:
    """Why a backward kernel cannot take a batch at once, although the op has a signature."""
    return None if operator.definition.saved is None else "gufunc= does not describe what `save` returns"


def call_backward(backward_op: Operator, flat: Flat, batched: Sequence[bool], size: int) -> Flat | None:
    """The returns of a batch of calls of the op `<name>_backward`. None if that takes a loop.

    The kernel is given the backward pass of a call that had the batch as a leading dimension all along. In that call,
    an argument that needs a gradient has the batch even if the samples share it, or its gradients would be summed.
    """
    operator = backward_op.forward_op
    assert operator is not None
    if why_backward_loops(operator):
        return None
    core, (came, saved, sizes, text) = signature.of(operator), flat
    record, grads = serialized_backward.deserialize(operator, None, came, sizes, text)
    plan, sample = record.plan, shapes.check(operator, record.values)
    whole = CallShapes((size, *sample.leading), sample.sizes)
    is_batched = {id(tensor): flag for tensor, flag in zip(tensors_in(flat), batched)}
    values, tensors = list(record.values), list[Tensor]()

    def replace(position: int, shape: Sequence[Any]) -> None:
        meta = values[position] = copy.copy(values[position])
        meta.shape = torch.Size(shape)
        if meta.saved_index is not None:
            tensor, meta.saved_index = saved[meta.saved_index], len(tensors)
            tensors.append(_expanded(tensor, is_batched[id(tensor)], shape))

    for operand in core.arguments:
        if (meta := values[operand.position]) is not None:
            ones = [1 for _ in range(len(sample.leading) + len(operand.dims or ()) - len(meta.shape))]
            is_shared = meta.saved_index is not None and not is_batched[id(saved[meta.saved_index])]
            stays = is_shared and not meta.requires_grad and operand not in core.written
            replace(operand.position, meta.shape if stays else (size, *ones, *meta.shape))
            if operand in core.written:
                replace(plan.new[operand.position], (size, *meta.shape))
    shapes.check_results(core, sample, core.results, record.returns)
    for operand in core.results + core.residuals:
        if (meta := values[plan.returns[operand.position]]) is not None:
            if operand.dims is None and not sample.fits_result(operand, meta.shape):
                return None
            replace(plan.returns[operand.position], _with_leading(whole, operand, meta.shape))

    batch = CallRecord(plan, values, record.needs)
    outputs: dict[int | None, TensorMeta] = {meta.output_index: meta for meta in batch.outputs()}
    grads = [None if g is None else _expanded(g, is_batched[id(g)], outputs[i].shape) for i, g in enumerate(grads)]
    try:
        (found,) = backward_op.call(serialized_backward.serialize(batch, tensors, grads))
    except ContractError as error:
        note = f"Under vmap the batch of {size} is a leading dimension, which gufunc= promises that it broadcasts."
        raise ContractError(f"{error}\n{note}") from None
    return [[grad.reshape(size, *meta.shape) for grad, meta in zip(found, record.wanted())]]
