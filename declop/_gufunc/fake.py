"""The fake that a signature gives.

It is contiguous and has the promoted dtype, unless `forward` can be traced and shows another layout or dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, map_distinct, pick
from .._torch import tracing
from .._types import kept_objects
from .._types.kind import Arity
from . import shapes, signature


def derived(operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat]) -> Flat:
    """`from_forward` is the fake that the op would have without a signature."""
    core, call = signature.of(operator), shapes.check(operator, flat)
    sizes = []
    for operand in core.results + core.residuals:
        shape = call.of_result(operand)
        if shape is None:
            return _unless_missing(operator, flat, from_forward, f"leaves out {operand.name}", "Give it an entry")
        if any(size is None for size in shape):
            gap = f"gives {operand.name} a dimension that no argument has"
            return _unless_missing(operator, flat, from_forward, gap, "Write a `fake` method")
        if operator.signature.returns[operand.position].arity is Arity.MAYBE:
            gap = f"does not say when {operand.name} is None"
            return _unless_missing(operator, flat, from_forward, gap, "Write a `fake` method")
        sizes.append(shape)

    tensors = pick(flat, operator.signature.with_values)
    is_static = all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
    example = None if operator.definition.options.effects else _example(operator, flat, from_forward, is_static)
    if example is not None and is_static:
        return example
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    returns = [kept_objects.handle_for(None) if column.is_handle else None for column in operator.signature.returns]
    for operand, shape in zip(core.results + core.residuals, sizes):
        if example:
            returns[operand.position] = _like_example(example[operand.position], shape, like)
        else:
            returns[operand.position] = like.new_empty(shape, dtype=shapes.promoted(tensors))
    return returns


def _like_example(example: Tensor, shape: list[Any], like: Tensor) -> Tensor:
    """Its dimensions lie in memory in the example's order, so symbolic sizes give the strides that plain ones do."""
    if example.dim() != len(shape) or example.layout is not torch.strided or example.is_contiguous():
        return like.new_empty(shape, dtype=example.dtype)
    order = sorted(range(len(shape)), key=example.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=example.dtype, device=like.device)


def _with_plain_sizes(tensor: Tensor) -> Tensor:
    sizes: list[Any] = [tracing.hint(size) for size in tensor.shape]
    strides: list[Any] = [tracing.hint(step) for step in tensor.stride()] if tensor.layout is torch.strided else [None]
    if not all(sizes) or None in strides:
        return tensor.new_empty([size or 1 for size in sizes])
    return tensor.new_empty_strided(sizes, strides)


def _example(
    operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat], is_static: bool
) -> Flat | None:
    """On plain sizes, since a `forward` that loops over a dimension would fix the size of that."""
    if not is_static:
        flat = map_distinct(_with_plain_sizes, flat)
    try:
        return from_forward(operator, flat)
    except Exception:  # It is opaque. If it is wrong instead, the real call will say so.
        return None


def _unless_missing(
    operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat], gap: str, remedy: str
) -> Flat:
    try:
        return from_forward(operator, flat)
    except MissingRuleError as error:
        reason = f"it has no fake, forward cannot stand in for one, and gufunc= {gap}"
        raise operator.missing("cannot be traced", reason, remedy) from error
