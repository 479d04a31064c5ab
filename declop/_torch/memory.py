"""Who shares a tensor's memory."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from . import C, T, for_speed, keys

NAMES: dict[str, object] = {"_d_users": for_speed("_C._storage_Use_Count"), "_d_references": sys.getrefcount}

# The count is 2 for a storage with one tensor, since the Python object that asks is a user too.
SOLE_OWNER_TEST = "_d_users((_d_storage := {0}.untyped_storage())._cdata) == 2 and _d_storage.resizable()"
"""As source, over `NAMES`: no other tensor or array uses this tensor's memory. It raises NotImplementedError for a
tensor that has no storage."""


def _lone_references() -> tuple[int, int]:
    local, held = object(), [object()]
    return sys.getrefcount(local), sys.getrefcount(held[0])


LONE_LOCAL, LONE_MEMBER = _lone_references()
"""What `_d_references` gives for an object that only one local variable holds, and only one container."""


def storage_identity(tensor: Tensor) -> int | None:
    """A number that is equal for tensors with one storage. None where a tensor has no storage."""
    return tensor.untyped_storage()._cdata if C._has_storage(tensor) else None


def has_own_data(tensor: Tensor) -> bool:
    """Whether it is dense, has data, and is in no wrapper of a transform."""
    return C._has_storage(tensor) and not (tensor.is_nested or tensor.is_meta or T._is_functional_tensor(tensor))


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor, and nothing in C++ such as an autograd node, holds the memory of this dense tensor."""
    users: Any = NAMES["_d_users"]
    storage = tensor.untyped_storage()
    is_held_once = tensor._use_count() == 1  # type: ignore[attr-defined]
    return is_held_once and users is not None and users(storage._cdata) == 2 and storage.resizable()


def is_expanded(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()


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


def edge_metadata(node: Any) -> list[tuple[torch.dtype, torch.device]]:
    """The dtype and device of each input of an autograd node that needs a gradient."""
    found = (following._input_metadata[position] for following, position in node.next_functions if following)
    return [(metadata.dtype, metadata.device) for metadata in found]
