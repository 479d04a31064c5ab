"""The tensors and generators of one call as JSON and raw bytes, and fresh copies made from those.

Files hold these descriptions, so the format may grow but never change. A dense tensor is a view of a block of bytes,
and the tensors of one storage share one block. That keeps strides, overlaps and `x is y`. A block holds only the part
of the storage that the call can reach, so a slice of a large buffer stays small.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compare.tensors import bytes_of, extent, shape_of, short
from .._torch import memory, tracing

Description: TypeAlias = dict[str, Any]
Value: TypeAlias = Tensor | torch.Generator

_ALIGNMENT = 256
"""A block starts at a multiple of this in its storage, since kernels may branch on the alignment of a pointer."""


def _is_view_of_bytes(value: Value) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())


def form_of(values: Sequence[Value]) -> Hashable:
    """All that two calls must have in common to be of one kind. Contents and storage offsets are no part of it."""
    storages: dict[object, int] = {}
    forms: list[Hashable] = []
    for value in values:
        if not isinstance(value, Tensor):
            forms.append(value.device)
        elif _is_view_of_bytes(value):
            storage = storages.setdefault(memory.storage_identity(value), len(storages))
            forms.append((value.device, value.dtype, value.shape, value.stride(), storage))
        else:
            forms.append((value.device, value.dtype, shape_of(value), value.layout))
    return tuple(forms)


def _serialized(tensor: Tensor) -> Tensor:
    """For a sparse, quantized or nested tensor, whose parts only torch knows."""
    file = io.BytesIO()
    torch.save(tensor.detach().to("cpu"), file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def describe(values: Sequence[Value], scratch: Collection[int]) -> tuple[list[Description], list[Tensor]]:
    """A description of each value, and the blocks that they refer to by position. Those may be views of the values.

    `scratch` has the ids of the tensors whose contents mean nothing.
    """
    descriptions: list[Description] = [{"device": str(value.device)} for value in values]
    blocks: list[Tensor] = []
    by_storage: dict[object, list[tuple[Tensor, Description]]] = {}
    for value, description in zip(values, descriptions):
        if not isinstance(value, Tensor):
            description.update(kind="generator", block=len(blocks))
            blocks.append(value.get_state())
        elif _is_view_of_bytes(value):
            kind = "scratch" if id(value) in scratch else "dense"
            description.update(kind=kind, dtype=short(value.dtype), shape=value.shape, strides=value.stride())
            if kind == "dense":
                by_storage.setdefault(memory.storage_identity(value), []).append((value, description))
        else:
            description.update(kind="serialized", block=len(blocks))
            blocks.append(_serialized(value))
    for group in by_storage.values():
        filled = [tensor for tensor, _ in group if tensor.numel()]
        start = min((int(tensor.storage_offset()) * tensor.itemsize for tensor in filled), default=0)
        start -= start % _ALIGNMENT
        for tensor, description in group:
            offset = tensor.storage_offset() - start // tensor.itemsize if tensor.numel() else 0
            description.update(block=len(blocks), offset=offset)
        blocks.append(bytes_of(group[0][0])[start : max(map(extent, filled), default=0)])
    return descriptions, blocks


def restore(
    descriptions: Sequence[Description], blocks: Sequence[Tensor], device_for: Callable[[str], torch.device]
) -> list[Value]:
    """New values, which share no memory with the blocks."""
    storages: dict[int, torch.UntypedStorage] = {}
    values: list[Value] = []
    for description in descriptions:
        device, index = device_for(description["device"]), description.get("block", -1)
        if description["kind"] == "generator":
            generator = torch.Generator(device)
            if device.type == torch.device(description["device"]).type:  # the state of another kind would not fit
                generator.set_state(blocks[index].clone())
            values.append(generator)
            continue
        if description["kind"] == "serialized":
            tensor = torch.load(io.BytesIO(tracing.as_bytes(blocks[index])), weights_only=True).to(device)
        elif description["kind"] == "scratch":
            dtype = getattr(torch, description["dtype"])
            tensor = torch.empty_strided(description["shape"], description["strides"], dtype=dtype, device=device)
            bytes_of(tensor).zero_()
        else:
            if index not in storages:
                storages[index] = blocks[index].to(device, copy=True).untyped_storage()
            tensor = torch.empty(0, dtype=getattr(torch, description["dtype"]), device=device)
            tensor.set_(storages[index], description["offset"], description["shape"], description["strides"])
        values.append(tensor.requires_grad_(description["requires_grad"]))
    return values
