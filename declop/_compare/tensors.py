"""Reading, copying and describing tensors of any layout."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd, memory, tracing

_MARGIN = 4096
_WIDEST = 8
_USUAL = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, which its storage and strides describe in full."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and autograd.is_inexact(value)


def numbers(tensor: Tensor) -> Tensor:
    """The values as real numbers on the CPU, in 64 bits. A complex number is a pair."""
    if tensor.is_nested:
        return torch.cat([numbers(part).flatten() for part in tensor.detach().unbind()] or [torch.zeros(0)])
    if type(tensor) is not Tensor and tracing.overrides_dispatch(type(tensor)):
        parts = memory.parts(tensor)
        if parts and all(part is not tensor for part in parts):
            return numbers(parts[0]) if len(parts) == 1 else torch.cat([numbers(part).flatten() for part in parts])
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if type(tensor) is not Tensor and not tracing.overrides_dispatch(type(tensor)):
        tensor = tensor.as_subclass(Tensor)
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    try:
        return tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)
    except RuntimeError:  # a packed dtype, which has only its bits to show
        return tensor.view(torch.uint8).long()


def are_identical(first: Tensor, second: Tensor) -> bool:
    """A quick test for the usual case. It may be false for tensors that have the same values."""
    is_usual = is_dense(first) and is_dense(second) and first.dtype is second.dtype and first.dtype in _USUAL
    return is_usual and first.device == second.device and torch.equal(first, second)


def same_values(first: Tensor, second: Tensor) -> bool:
    if are_identical(first, second):
        return True
    first, second = numbers(first), numbers(second)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def same_outputs(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    pairs: list[tuple[Any, Any]] = [(value, second.get(name)) for name, value in first.items()]
    return all(type(a) is type(b) and (same_values(a, b) if isinstance(a, Tensor) else a == b) for a, b in pairs)


def extent(tensor: Tensor) -> int:
    """The number of bytes from the start of its storage to the end of its last element."""
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    return int(tensor.storage_offset() + reach) * tensor.element_size()


def room_for(tensor: Tensor) -> int:
    """The bytes that a kernel may touch if it is wrong about the strides, the dtype and the last block."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return max(extent(tensor), start + tensor.numel() * max(_WIDEST, tensor.element_size())) + _MARGIN


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copies(tensors: Sequence[Tensor], aliased: bool = True) -> list[Tensor]:
    """Copies with the same strides and offsets, in storages with room to spare, so that a stray pointer does no harm.

    With `aliased`, tensors that share memory still do.
    """
    groups: dict[object, list[int]] = {}
    made = list(tensors)
    for index, tensor in enumerate(tensors):
        if is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg()):
            groups.setdefault(memory.storage_identity(tensor) if aliased else index, []).append(index)
        else:
            made[index] = _copy(tensor)
    for group in groups.values():
        first, used = tensors[group[0]], max(extent(tensors[index]) for index in group)
        size = max(room_for(tensors[index]) for index in group)
        buffer = torch.zeros(size + -size % 16, dtype=torch.uint8, device=first.device)
        source = bytes_of(first)[:used]
        buffer[: len(source)] = source
        for index in group:
            old = tensors[index]
            new = torch.empty(0, dtype=old.dtype, device=old.device)
            made[index] = new.set_(buffer.untyped_storage(), old.storage_offset(), old.shape, old.stride())
    return made


def _copy(tensor: Tensor) -> Tensor:
    if tensor.is_conj():
        return tensor.detach().conj().clone().conj()
    with torch.no_grad():
        new = tensor.detach().clone()
    if type(new) is not type(tensor) and not isinstance(tensor, torch.nn.Parameter):
        return copy.deepcopy(tensor).requires_grad_(False)
    vars(new).update(vars(tensor) | vars(new))
    return new


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[object, ...]:
    if tensor.is_nested:
        return tuple(tuple(part.shape) for part in tensor.unbind())
    return tuple(tensor.shape)


def show(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    words = [f"{short(value.dtype)}[{', '.join(map(str, shape_of(value)))}]"]
    if not value.is_cpu:
        words.append(f"on {value.device}")
    if value.layout is not torch.strided:
        words.append(str(value.layout).removeprefix("torch."))
    elif not value.is_nested and not value.is_contiguous():
        words.append(f"with strides {value.stride()}")
    return " ".join(words)


def position(flat_index: int, shape: Sequence[int]) -> str:
    return str([flat_index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)])
