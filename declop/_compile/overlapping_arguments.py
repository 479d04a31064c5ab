"""A compiled call in which a tensor that is written shares memory with another argument.

In eager mode the kernel sees its own writes through that argument. A functional graph has only values, and so would
give it two separate tensors. Such a call goes into the graph as `declop::carried`, with the layout of its arguments.
That op copies them into new memory that is shared in the same way, runs the kernel there, and returns the new values.
It also serves a write to a view of an input that has a storage offset, which torch would put in the wrong place.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import aliasing
from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick, tensors_in
from .._torch import inductor_writes, input_overlap, memory, tracing

_ALIGNMENT = 64
"""In bytes. A copy starts at the same distance from such a boundary as the original."""


def _is_static(tensor: Tensor) -> bool:
    return all(type(number) is int for number in (tensor.storage_offset(), *tensor.shape, *tensor.stride()))


def _span(tensor: Tensor) -> tuple[Any, Any]:
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """For any values of their symbolic sizes."""
    identity = memory.storage_identity(first)
    if identity is None or identity != memory.storage_identity(second):
        return False
    if _is_static(first) and _is_static(second):
        return aliasing.overlap(first, second)
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return not (tracing.surely(end <= other_start) or tracing.surely(other_end <= start))


def layout_of(operator: Operator, flat: Flat) -> list[Any] | None:
    """None if no copy is needed. Else the tensors to copy, by storage, each as `[position, offset, strides]`."""
    mutable = operator.signature.mutable
    tensors = [(tensor, slot in mutable) for slot in range(len(flat)) for tensor in pick(flat, [slot])]
    groups: dict[int, list[int]] = {}
    for index, (tensor, _) in enumerate(tensors):
        groups.setdefault(memory.storage_identity(tensor) or id(tensor), []).append(index)
    copied = [group for group in groups.values() if any(tensors[index][1] for index in group)]
    has_unusable_base = any(map(inductor_writes.has_unusable_base, pick(flat, mutable)))
    if not has_unusable_base and not any(_overlaps([tensors[index] for index in group]) for group in copied):
        return None
    return [[[at, tensors[at][0].storage_offset(), tensors[at][0].stride()] for at in group] for group in copied]


def _overlaps(group: Sequence[tuple[Tensor, bool]]) -> bool:
    """torch itself keeps the views of one base together if all are written, so traced sizes are enough for those."""
    written, read = ([tensor for tensor, is_written in group if is_written == wanted] for wanted in (True, False))
    if any(itertools.starmap(may_overlap, itertools.product(written, read))):
        return True
    return aliasing.find_overlap(written, [True] * len(written)) is not None


def guard_inputs(operator: Operator, flat: Flat) -> None:
    """Compile again if the inputs of the graph that this call takes come to overlap, or to overlap differently."""
    input_overlap.guard(pick(flat, operator.signature.mutable), tensors_in(flat), _describe_overlap)


def _describe_overlap(tensors: Sequence[Tensor], written: Sequence[bool]) -> list[tuple[int, int]] | None:
    """None if nothing overlaps. Else for each tensor, the first one with the same storage, and its own offset."""
    storages = list(map(memory.storage_identity, tensors))
    if len(set(storages)) == len(storages) or aliasing.find_overlap(tensors, written) is None:
        return None
    return [(storages.index(storage), int(tensor.storage_offset())) for storage, tensor in zip(storages, tensors)]


def copies(tensors: Sequence[Tensor], layout: Sequence[Any]) -> list[Tensor]:
    """The tensors, with those in the layout moved to new memory."""
    moved = list(tensors)
    for group in layout:
        if tracing.has_no_data(tensors):
            for at, _, strides in group:
                moved[at] = tensors[at].new_empty_strided(tensors[at].shape, strides)
            continue
        start = min(offset * tensors[at].element_size() for at, offset, _ in group) // _ALIGNMENT * _ALIGNMENT
        end = max(
            (offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(tensors[at].shape, strides)))
            * tensors[at].element_size()
            for at, offset, strides in group
        )
        storage = tensors[group[0][0]].new_empty(end - start, dtype=torch.uint8).untyped_storage()
        for at, offset, strides in group:
            tensor = tensors[at]
            moved[at] = tensor.new_empty(0).set_(
                storage, offset - start // tensor.element_size(), tensor.shape, strides
            )
            unrepeated = tuple(slice(None) if step else slice(1) for step in strides)
            moved[at][unrepeated].copy_(tensor[unrepeated])
    return moved
