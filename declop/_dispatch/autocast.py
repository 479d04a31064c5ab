"""The `autocast` keyword."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from .._lower.signature import Flat, map_distinct, tensors_in
from .._read.definition import Autocast
from .._torch import keys
from .operator import Operator

_ELIGIBLE = (torch.float32, torch.bfloat16, torch.float16)
"""As for torch's own ops, float64 is left alone."""
_is_available = functools.cache(torch.amp.is_autocast_available)


def _is_eligible(tensor: Tensor) -> bool:
    if tensor.dtype not in _ELIGIBLE:
        return False
    device = _device_of(tensor)
    return _is_available(device) and torch.is_autocast_enabled(device)


def _device_of(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def cast(operator: Operator, flat: Flat) -> Flat:
    """A `Mut` argument is never cast: the write would go to the copy."""
    policy = operator.definition.options.autocast
    if not policy:
        return flat
    return cast_slots(policy, flat, [index for index in range(len(flat)) if index not in operator.signature.mutable])


def cast_slots(policy: Autocast, slots: Flat, read: Iterable[int]) -> Flat:
    eligible = {id(tensor): tensor for tensor in tensors_in(slots) if _is_eligible(tensor)}
    if not eligible:
        return slots
    if policy == "promote":
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in eligible.values()))
    elif policy == "lower":
        dtype = torch.get_autocast_dtype(_device_of(next(iter(eligible.values()))))
    else:
        dtype = policy if isinstance(policy, torch.dtype) else torch.float32
    return map_distinct(lambda t: t.to(dtype=dtype) if id(t) in eligible and t.dtype is not dtype else t, slots, read)


def at_autocast(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    flat = cast(operator, flat)
    with keys.without(keys.top(key_set)):
        return operator.call(flat)
