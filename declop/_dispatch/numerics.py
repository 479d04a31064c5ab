"""Cheap numerical tests for use inside a call. They look for mistakes far beyond rounding, and never draw at random.

Those that give a tensor need no data, so a graph can hold them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd, tracing, transforms


def probe(like: Any, seed: int = 0) -> Tensor:
    """A fixed tensor with the shape, dtype and device of another. Its values look random, and are about 1 in size."""
    steps = (torch.arange(math.prod(like.shape), device=like.device) + 11 * seed + 3) % 4093
    angles = (steps * steps * 31 + steps * 17) % 1009 * (2 * math.pi / 1009)
    values = torch.complex(angles.cos(), (3 * angles).sin()) if like.dtype.is_complex else angles.cos()
    return ((values + values.sgn()) / 2).to(like.dtype).reshape(like.shape)


def epsilon(tensors: Iterable[Any]) -> float:
    return max((torch.finfo(t.dtype).eps for t in tensors if autograd.is_inexact(t)), default=0.0)


def widened(tensor: Tensor) -> Tensor:
    """In at least single precision, with zero for what is not finite."""
    wide = (tensor if tensor.layout is torch.strided or tensor.is_nested else tensor.to_dense()).detach()
    wide = wide if wide.element_size() > 2 and autograd.is_inexact(wide) else wide.float()
    return torch.where(wide.isfinite(), wide, 0)


def norm(tensors: Iterable[Tensor]) -> Any:
    return sum(widened(tensor).abs().square().sum() for tensor in tensors) ** 0.5


def dot(first: Iterable[Tensor | None], second: Iterable[Tensor | None]) -> Any:
    """The real inner product of two lists of tensors, in which None is zero."""
    pairs = [(a, b) for a, b in zip(first, second) if a is not None and b is not None]
    return sum(torch.real(widened(a.conj() * b).sum()) for a, b in pairs)


def is_true(flag: Tensor | bool) -> bool:
    """For any sample, under whatever transforms."""
    if not isinstance(flag, Tensor):
        return flag
    inner = transforms.innermost(flag)
    with tracing.real_tensors():
        return bool(inner.any())


def any_of(flags: Sequence[Tensor]) -> Tensor | bool:
    """Of tensors with no dimensions. The result is on an accelerator if one of them is."""
    device = next((flag.device for flag in flags if not flag.is_cpu), "cpu")
    return torch.stack([flag.to(device, non_blocking=flag.is_cpu) for flag in flags]).any() if flags else False


def differ(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = 0) -> Tensor | bool:
    """Whether some element differs, relative to its tensor's largest, by over both `tolerance` and half the digits."""
    if [(t.shape, t.dtype) for t in first] != [(t.shape, t.dtype) for t in second]:
        return True
    pairs = [(max(tolerance, epsilon([a]) ** 0.5), widened(a), widened(b)) for a, b in zip(first, second) if a.numel()]
    return any_of([(a - b).abs().max() > part * a.abs().max() for part, a, b in pairs])


def are_close(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = 0) -> bool:
    return not is_true(differ(first, second, tolerance))
