"""Results that share memory, and arguments that overlap."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots
from .._torch import memory, tracing, transforms


class _Memory:
    """The memory of some tensors."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.storages: set[int | None] = set()

    def add(self, tensor: Tensor) -> None:
        for part in memory.parts(tensor):
            self.tensors.append(part)
            self.storages.add(memory.storage_identity(part) or id(part))

    def holds(self, tensor: Tensor) -> bool:
        for part in memory.parts(tensor):
            identity = memory.storage_identity(part)
            if (identity or id(part)) in self.storages:
                return True
            # Only a storage that borrows its memory, from NumPy say, can lie inside another.
            if identity and type(part) is Tensor and not part.untyped_storage().resizable() and self._spans(part):
                return True
        return False

    def _spans(self, part: Tensor) -> bool:
        start, end = _span(part)
        spans = (_span(other) for other in self.tensors if memory.storage_identity(other))
        return any(start < other_end and other_start < end for other_start, other_end in spans)


def _span(tensor: Tensor) -> tuple[int, int]:
    if tracing.has_no_data([tensor]) or tracing.overrides_dispatch(type(tensor)):
        return 0, 0
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def unshared(returns: Flat, inputs: Sequence[Tensor]) -> Flat:
    """The returns, each a tensor of its own: compilers and autograd rely on that."""
    taken = _Memory()
    for tensor in inputs:
        taken.add(tensor)

    def own(tensor: Tensor) -> Tensor:
        if taken.holds(tensor) or (tensor.requires_grad and not torch.is_grad_enabled() and not memory.is_view(tensor)):
            return tensor.clone()
        taken.add(tensor)
        if tensor.is_conj() or tensor.is_neg():
            return tensor.resolve_conj().resolve_neg()
        # Autograd forbids writing to an op's result if that is a view, even of a temporary.
        return tensor.detach() if memory.is_view(tensor) and not torch.is_grad_enabled() else tensor

    return map_slots(own, returns)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have an element in common. Interleaved slices of one tensor do not."""
    first, second = transforms.innermost(first), transforms.innermost(second)
    identity = memory.storage_identity(first)
    if first is second or identity is None or identity != memory.storage_identity(second):
        return first is second
    layouts = [[tracing.hint(n) for n in (t.storage_offset(), *t.shape, *t.stride())] for t in (first, second)]
    if None in layouts[0] + layouts[1]:
        return True
    unit = math.gcd(first.element_size(), second.element_size())
    views = [_in_units(t, [n or 0 for n in layout], unit) for t, layout in zip((first, second), layouts)]
    if any(0 in sizes for _, sizes, _ in views):
        return False
    ends = [offset + 1 + sum((n - 1) * step for n, step in zip(sizes, steps)) for offset, sizes, steps in views]
    if max(view[0] for view in views) >= min(ends):
        return False
    with tracing.real_tensors():
        marks = torch.zeros(max(ends), dtype=torch.bool, device="cpu")
        one, other = (marks.as_strided(sizes, steps, offset) for offset, sizes, steps in views)
        one.fill_(True)
        return bool(other.any())


def _in_units(tensor: Tensor, layout: list[int], unit: int) -> tuple[int, list[int], list[int]]:
    width, rank = tensor.element_size() // unit, tensor.dim()
    return layout[0] * width, [*layout[1 : 1 + rank], width], [*(step * width for step in layout[1 + rank :]), 1]
