"""Remembering what a fake says about real calls, so that a graph does not run it for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._dispatch.operator import Operator, cached_per_operator
from .._lower.signature import Flat

_T = TypeVar("_T")
_REMEMBERED = 256


def _form(slot: Any) -> Hashable:
    if isinstance(slot, Tensor):
        return slot.shape, slot.stride() if slot.layout is torch.strided else slot.layout, slot.dtype, slot.device
    return tuple(map(_form, slot)) if isinstance(slot, (list, tuple)) else repr(slot)


@cached_per_operator
def _answers(operator: Operator, find: Callable[..., object]) -> dict[Hashable, Any]:
    return {}


def remembered(find: Callable[..., _T], fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat) -> _T:
    """`find(fake, operator, flat)`, which runs once for calls that differ only in the values of their tensors."""
    known: dict[Hashable, _T] = _answers(operator, find)
    key = tuple(map(_form, flat))
    try:
        return known[key]
    except KeyError:
        if len(known) > _REMEMBERED:
            known.clear()
    return known.setdefault(key, find(fake, operator, flat))
