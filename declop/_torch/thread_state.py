"""What torch keeps for each thread: the current device, and Python objects that follow a backward pass.

A `threading.local` does not reach the threads on which autograd runs the nodes of an accelerator. The objects that are
stashed here do, since the engine gives those threads the state of the one that called `backward`.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import VERSION, C

_T = TypeVar("_T")

is_deterministic: Callable[[], bool] = C._get_deterministic_algorithms
"""`torch.are_deterministic_algorithms_enabled`, without its Python frame."""


def stashed(key: str) -> Any:
    """None if nothing is stashed under this key."""
    return C._get_obj_in_tls(key) if C._is_key_in_tls(key) else None


def stash(key: str, value: object) -> None:
    """None takes the object away where torch can, so that a thread which ends has no Python object to free."""
    if value is None and hasattr(C, "_remove_obj_from_tls"):
        C._remove_obj_from_tls(key)
    else:
        if _stashing_steals():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        C._stash_obj_in_tls(key, value)


@functools.cache
def _stashing_steals() -> bool:
    """torch 2.11 takes no reference to the object, so that is freed while it is still stashed."""
    if VERSION >= (2, 13):
        return False
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    C._stash_obj_in_tls("declop.probe", probe)
    return sys.getrefcount(probe) == before


@functools.cache
def has_several(device_type: str) -> bool:
    """Whether it matters which device of this type is current."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device_type and torch.accelerator.device_count() > 1


def call_on_device(index: int, function: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
    before = C._accelerator_exchangeDevice(index)
    try:
        return function(*args, **kwargs)
    finally:
        C._accelerator_maybeExchangeDevice(before)  # "maybe": it makes no context on a device that has none yet
