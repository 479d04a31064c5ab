"""Catching kernels that read uninitialised memory, or write past the end of a tensor that they allocate.

A dispatch mode sees each allocation. It appends a *fence* of known bytes to the storage, which an overrun changes, and
fills `torch.empty` results with zeros or with NaN, so that two runs differ if the kernel reads them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._compare.tensors import bytes_of, is_dense, is_inexact, room_for
from .._lower.signature import tensors_in
from .._torch import checking

_EMPTY = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "empty_permuted")}
_EMPTY |= {"aten::new_empty", "aten::new_empty_strided"}
_FILLED = {f"aten::{form}" for name in ("zeros", "ones", "full") for form in (name, f"{name}_like", f"new_{name}")}
_FILLED |= {"aten::clone", "aten::_to_copy"}
_RESHAPING = ("aten::resize_", "aten::resize_as_", "aten::set_")

_FENCE = 0x5A
_CALL_COST = 10_000
"""Under this mode, a call takes about as long as the checks spend on so many elements."""


class TooSlow(Exception):
    """Code has made more calls than its guard allows, as a solver does that never converges."""


class MemoryGuard(checking.LightMode):
    """Gives each new tensor a fence of spare memory, fills those that are left empty, and notes what the code does."""

    def __init__(self, poison: bool = False, max_calls: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.poison, self.remaining_calls = poison, max_calls
        self.dtypes: set[torch.dtype] = set()
        self.work = 0
        """A measure of the time taken, in elements, that is the same on every machine."""
        self.largest = 0
        """The number of elements in the largest tensor that was made."""
        self._fenced: list[tuple[Tensor, int, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = checking.name_of(func), kwargs or {}
        if name and not name.startswith(("aten::", "prim")):
            tensors = tensors_in([*args, *kwargs.values()])
            if tensors and all(map(is_dense, tensors)):
                return self.inside(func, tensors, args, kwargs)
        self.remaining_calls -= 1
        if self.remaining_calls < 0:
            raise TooSlow("it takes too many steps")
        result = func(*args, **kwargs)
        self.work += _CALL_COST
        if name in _RESHAPING:
            self._fenced.clear()
        if isinstance(result, Tensor) and is_dense(result):
            self.dtypes.add(result.dtype)
            if not getattr(func, "is_view", False):
                self.work, self.largest = self.work + result.numel(), max(self.largest, result.numel())
            if (name in _EMPTY or name in _FILLED) and "out" not in kwargs and result.numel():
                self._fence(result, name in _EMPTY)
        return result

    def _fence(self, tensor: Tensor, is_empty: bool) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if storage.resizable():
            storage.resize_(max(size, room_for(tensor)))
            bytes_of(tensor)[size:] = _FENCE
            self._fenced.append((tensor, tensor.numel(), size))
        if is_empty and self.poison and not is_inexact(tensor):
            # A small value, since it may be read as an index.
            tensor.fill_(1) if tensor.dtype in (torch.int32, torch.int64) else bytes_of(tensor)[:size].fill_(1)
        elif is_empty:
            bytes_of(tensor)[:size] = 0xFF if self.poison else 0  # all ones is a NaN

    def overrun(self) -> tuple[Tensor, int] | None:
        """A tensor past whose end something was written, and how many bytes of its fence have changed."""
        for tensor, count, size in self._fenced:
            if tensor.numel() == count and (changed := int((bytes_of(tensor)[size:] != _FENCE).sum())):
                return tensor, changed
        return None
