"""Running a fake once for each distinct call in a graph.

A compiler asks about each node five to ten times, and a model repeats its layers. Nothing is remembered beyond one
compile, since a fake may read globals.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import compilers, tracing

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)

_known: weakref.WeakKeyDictionary[Any, dict[object, Flat]] = weakref.WeakKeyDictionary()


class _ResultMetadata:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.strides, self.dtype, self.device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def _key(slots: Flat) -> tuple[object, ...] | None:
    """None if anything about the slots is symbolic, or otherwise more than a key can say."""
    key: list[object] = []
    first: dict[int, int] = {}
    for slot in slots:
        key.append(len(slot) if isinstance(slot, (list, tuple)) else None)
        for entry in slot if isinstance(slot, (list, tuple)) else [slot]:
            if type(entry) in _CONSTANTS:
                key.append(repr(entry))
            elif metadata := compilers.static_metadata(entry):
                key.append((metadata, first.setdefault(id(entry), len(first))))
            else:
                return None
    return tuple(key)


def once_per_compile(fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat) -> Flat:
    context = compilers.current_compile()
    arguments = None if context is None or not tracing.is_faking() else _key(flat)
    if arguments is None:
        return fake(operator, flat)
    known, key = _known.setdefault(context, {}), (operator, arguments, torch.get_default_dtype())
    if key in known:
        return map_slots(_ResultMetadata.empty, known[key], kind=_ResultMetadata)
    returns = fake(operator, flat)
    if _key(returns) is not None and not any(t.storage_offset() or t.requires_grad for t in tensors_in(returns)):
        known[key] = map_slots(_ResultMetadata, returns)
    return returns
