"""Compiled code relies on the fake's strides. Where the fake is derived, the kernel's results are made to fit."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._lower.signature import Flat, fill, map_slots, tensors_in
from ..._torch import tracing
from ..operator import Operator
from . import fake

_REMEMBERED = 256


def as_traced(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    results = tensors_in(returns)
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in results + tensors_in(flat)):
        return returns
    if operator.traced_strides == {True} and all(tensor.is_contiguous() for tensor in results):
        return returns
    known: dict[str, list[list[int]] | None] = operator.cache.setdefault("strides", {})
    key = repr(map_slots(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device), flat))
    orders = known.get(key, [])
    if orders == []:
        if len(known) > _REMEMBERED:
            known.clear()
        orders = known[key] = _traced_orders(operator, flat)
    if orders is None or [len(order) for order in orders] != [tensor.dim() for tensor in results]:
        return returns
    return fill(returns, map(_laid_out, results, orders))


def _traced_orders(operator: Operator, flat: Flat) -> list[list[int]] | None:
    """For each result of the fake, its dimensions from the outermost to the innermost."""
    try:
        with tracing.new_fake_mode() as imitate:
            results = tensors_in(fake.derived(operator, map_slots(imitate, flat)))
    except Exception:  # No graph can have been traced with such arguments, so any strides will do.
        return None
    steps = [[tracing.hint(step) for step in tensor.stride()] for tensor in results]
    return [sorted(range(len(own)), key=lambda dim: 0 if None in own else -(own[dim] or 0)) for own in steps]


def _laid_out(tensor: Tensor, order: list[int]) -> Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
