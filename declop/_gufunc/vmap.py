"""`vmap` as one call, in which the batch is one more leading dimension.

Broadcasting aligns dimensions from the right. So a batched tensor of lower rank gets dimensions of size 1 behind its
batch, and one that is not batched can stay as it is. Nothing is copied.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, tensors_in
from .._torch import autograd
from . import shapes, signature
from .shapes import CallShapes
from .signature import Operand


def padded(tensor: Tensor, rank: int) -> Tensor:
    """A batched tensor, with dimensions of size 1 behind the batch."""
    for _ in range(rank - tensor.dim()):
        tensor = tensor.unsqueeze(1)
    return tensor


def expanded(tensor: Tensor, is_batched: bool, shape: Sequence[Any]) -> Tensor:
    tensor = padded(tensor, len(shape)) if is_batched else tensor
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

    by_identity: dict[int, tuple[Tensor, bool]] = {
        id(tensor): (tensor, flag) for tensor, flag in zip(tensors_in(flat), batched)
    }

    @functools.cache  # so that `x is y` still holds
    def aligned(identity: int, rank: int) -> Tensor:
        tensor, is_batched = by_identity[identity]
        if expands:
            return expanded(tensor, is_batched, (*whole.leading, *tensor.shape[tensor.dim() - rank :]))
        if is_batched:
            return padded(tensor, len(whole.leading) + rank)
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
                returns[operand.position] = expanded(residual, False, with_leading(whole, operand, residual.shape))
    shapes.check_results(core, whole, core.results + core.residuals, returns)
    for position in operator.signature.handles:  # Nothing reads these: a call whose samples need objects is looped.
        returns[position] = returns[position].expand(size, -1)
    return returns


def with_leading(whole: CallShapes, operand: Operand, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape for a batch of a return that has this shape for one sample."""
    if operand.dims is None:
        return whole.leading[0], *shape
    return *whole.leading, *shapes.split(shape, operand)[1]
