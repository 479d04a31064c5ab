"""Who shares a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from . import C, T, keys

storage_users: Callable[[int], int] = C._storage_Use_Count

SOLE_USER = 2
"""What `storage_users` gives for a storage with one tensor: the Python object that asks counts too."""

SOLE_OWNER_TEST = "_d_users((_d_storage := {0}.untyped_storage())._cdata) == 2 and _d_storage.resizable()"
"""As source: no other tensor, and no NumPy array, uses the memory of a dense tensor. `_d_users` is `storage_users`."""


def storage_identity(tensor: Tensor) -> int | None:
    """A number that is equal for tensors with one storage. None where a tensor has no storage."""
    return tensor.untyped_storage()._cdata if C._has_storage(tensor) else None


def parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a tensor's values."""
    if tensor.layout is torch.strided and type(tensor) is Tensor:
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        names = ["_values"] if tensor.is_nested else tensor.__tensor_flatten__()[0]
        inner = (getattr(tensor, name) for name in names)
        return [part for value in inner if isinstance(value, Tensor) for part in parts(value)]
    if tensor.layout in (torch.strided, T._mkldnn):
        return [tensor]
    with keys.below_in_place():
        return [tensor._values() if tensor.is_sparse else tensor.values()]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    return tensor._version
