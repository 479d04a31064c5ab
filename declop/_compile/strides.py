"""Compiled code relies on the fake's strides. Where the fake is derived, the kernel's results are made to fit."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._dispatch import graph_expectations
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, map_slots, tensors_in
from .._torch import compilers, tracing
from . import forms


def as_traced(fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat, returns: Flat) -> Flat:
    results = tensors_in(returns)
    for tensor in results + tensors_in(flat):
        if tensor.layout is not torch.strided or tensor.is_nested:
            return returns
    if False not in graph_expectations.of(operator).contiguous and all(tensor.is_contiguous() for tensor in results):
        return returns
    traced = forms.remembered(_traced_strides, fake, operator, flat)
    actual = [tensor.stride() for tensor in results]
    if traced is None or traced == actual or list(map(len, traced)) != list(map(len, actual)):
        return returns
    return fill(returns, map(_restrided, results, traced))


def _traced_strides(
    fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat
) -> list[tuple[int | None, ...]] | None:
    """Those of each result of the fake. One that depends on data is None."""
    try:
        with compilers.apart_from_modes() as to_fake:
            results = tensors_in(fake(operator, map_slots(to_fake, flat)))
    except Exception:  # No graph can have been traced with such arguments, so any strides will do.
        return None
    return [tuple(map(tracing.hint, tensor.stride())) for tensor in results]


def _restrided(tensor: Tensor, strides: tuple[int | None, ...]) -> Tensor:
    order = sorted(range(len(strides)), key=lambda dim: 0 if None in strides else -(strides[dim] or 0))
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
