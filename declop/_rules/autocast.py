"""The `autocast` keyword."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import keys
from .operator import Operator


def _is_eligible(tensor: Tensor) -> bool:
    """As for torch's own ops, float64 is left alone."""
    device = tensor.device.type
    is_floating = tensor.is_floating_point() and tensor.dtype is not torch.float64 and tensor.element_size() > 1
    return is_floating and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def cast(operator: Operator, flat: Flat) -> Flat:
    """A `Mut` argument is never cast: the write would go to the copy."""
    policy = operator.definition.options.autocast
    eligible = [tensor for tensor in tensors_in(flat) if _is_eligible(tensor)] if policy else []
    if not eligible:
        return flat
    if policy == "promote":
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in eligible))
    elif policy == "lower":
        dtype = torch.get_autocast_dtype(eligible[0].device.type)
    else:
        dtype = policy if isinstance(policy, torch.dtype) else torch.float32
    read = [index for index in range(len(flat)) if index not in operator.signature.mutable]
    return map_slots(lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, flat, read)


def at_autocast(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    flat = cast(operator, flat)
    with keys.without(keys.top(key_set)):
        return operator.call(flat)
