"""Remembering what a fake says about real calls, so that a graph does not run it for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._lower.signature import Flat
from ..operator import Operator

_T = TypeVar("_T")
_REMEMBERED = 256


def _form(slot: Any) -> Hashable:
    if isinstance(slot, Tensor):
        return slot.shape, slot.stride() if slot.layout is torch.strided else slot.layout, slot.dtype, slot.device
    return tuple(map(_form, slot)) if isinstance(slot, (list, tuple)) else repr(slot)


def remembered(operator: Operator, find: Callable[[Operator, Flat], _T], flat: Flat) -> _T:
    """`find` runs once for calls that differ only in the values of their tensors."""
    known: dict[Hashable, _T] = operator.cache.setdefault(find, {})
    key = tuple(map(_form, flat))
    try:
        return known[key]
    except KeyError:
        if len(known) > _REMEMBERED:
            known.clear()
    return known.setdefault(key, find(operator, flat))
