"""Results that share memory, and arguments that overlap."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots
from .._torch import memory, tracing, transforms


class _Memory:
    """The memory of some tensors."""

    def __init__(self) -> None:
        self.storages: set[int] = set()
        self.unmeasured: list[Tensor] = []
        self.edges: list[int] = []
        """Where the stretches of this memory begin and end, in order. They are found only when they are needed."""

    def add(self, tensor: Tensor) -> None:
        for part in memory.parts(tensor):
            identity = memory.storage_identity(part)
            self.storages.add(identity or id(part))
            if identity:
                self.unmeasured.append(part)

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
        edges = self.edges
        while self.unmeasured:
            start, end = _span(self.unmeasured.pop())
            if start < end:
                low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
                edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
        start, end = _span(part)
        low, high = bisect.bisect_right(edges, start), bisect.bisect_left(edges, end)
        return start < end and (low % 2 == 1 or low < high)


def _span(tensor: Tensor) -> tuple[int, int]:
    if tracing.has_no_data([tensor]) or tracing.overrides_dispatch(type(tensor)):
        return 0, 0
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def clone_if_aliased(
    returns: Flat, inputs: Sequence[Tensor], share: Callable[[int, Tensor], Tensor | None] | None = None
) -> Flat:
    """The returns, each a tensor of its own: compilers and autograd rely on that.

    `share` gets each one that is not, and its position. It may give a tensor to use in place of a copy.
    """
    taken = _Memory()
    for tensor in inputs:
        taken.add(tensor)

    def own(tensor: Tensor, position: int = 0) -> Tensor:
        if taken.holds(tensor):
            shared = None if share is None else share(position, tensor)
            return tensor.clone() if shared is None else shared
        if tensor.requires_grad and not torch.is_grad_enabled() and not memory.is_view(tensor):
            return tensor.clone()
        taken.add(tensor)
        if tensor.is_conj() or tensor.is_neg():
            return tensor.resolve_conj().resolve_neg()
        # Autograd forbids writing to an op's result if that is a view, even of a temporary.
        return tensor.detach() if memory.is_view(tensor) and not torch.is_grad_enabled() else tensor

    if share is None:
        return map_slots(own, returns)
    return [map_slots(functools.partial(own, position=at), [slot])[0] for at, slot in enumerate(returns)]


def clone_unless_view(returns: Flat, inputs: Sequence[Tensor], views: Sequence[int]) -> Flat:
    """`clone_if_aliased`, except at the positions `views`. The autograd kernel makes those known views again."""
    return clone_if_aliased(returns, inputs, lambda position, tensor: tensor.detach() if position in views else None)


def overlap(first: Tensor, second: Tensor) -> bool:
    return find_overlap([first, second], [True, True]) is not None


def find_overlap(tensors: Sequence[Tensor], written: Sequence[bool]) -> tuple[int, int] | None:
    """Two tensors with an element in common, at least one of them written. Interleaved slices have none."""
    tensors = [transforms.innermost(tensor) for tensor in tensors]
    tensors = [memory.parts(tensor)[0] if tensor.layout is torch.jagged else tensor for tensor in tensors]
    groups: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(memory.storage_identity(tensor) or id(tensor), []).append(index)
    for group in groups.values():
        group.sort(key=lambda index: not written[index])
        if len(group) > 1 and written[group[0]]:
            found = _overlap_in([tensors[index] for index in group], sum(written[index] for index in group))
            if found is not None:
                first, second = sorted(group[position] for position in found)
                return first, second
    return None


def _are_apart(spans: Sequence[tuple[int, int]]) -> bool:
    return all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(spans)))


def _are_columns(views: Sequence[tuple[list[int], list[int], int]]) -> bool:
    """Whether views take different columns of the same rows, as the parts of a fused projection do."""
    for row in {step for _, steps, _ in views for step in steps if step > 1}:
        spans = [
            (at % row, at % row + 1 + sum((n - 1) * step for n, step in zip(sizes, steps) if step % row))
            for sizes, steps, at in views
        ]
        if _are_apart(spans) and all(end <= row for _, end in spans):
            return True
    return False


def _overlap_in(tensors: Sequence[Tensor], written: int) -> tuple[int, int] | None:
    """The tensors share one storage, and the first `written` of them are written."""
    if memory.storage_identity(tensors[0]) is None:
        return 0, 1
    unit = math.gcd(*(tensor.element_size() for tensor in tensors))
    views = {}
    for index, tensor in enumerate(tensors):
        layout = [tracing.hint(n) for n in (tensor.storage_offset(), *tensor.shape, *tensor.stride())]
        if None in layout:
            return 0, index or 1
        numbers, width, rank = [n or 0 for n in layout], tensor.element_size() // unit, tensor.dim()
        sizes, steps = [*numbers[1 : 1 + rank], width], [*(step * width for step in numbers[1 + rank :]), 1]
        if 0 not in sizes:
            views[index] = sizes, steps, numbers[0] * width
    spans = sorted(
        (at, at + 1 + sum((n - 1) * step for n, step in zip(sizes, steps))) for sizes, steps, at in views.values()
    )
    if _are_apart(spans) or _are_columns([*views.values()]):
        return None
    with tracing.real_tensors():
        dtype = torch.uint8 if written < 255 else torch.int32
        writers = torch.zeros(max(end for _, end in spans) - spans[0][0], dtype=dtype, device="cpu")
        for index, (sizes, steps, at) in views.items():
            view = writers.as_strided(sizes, steps, at - spans[0][0])
            other = int(view.max())
            if other:
                return other - 1, index
            if index < written:
                view.fill_(index + 1)
    return None
