"""A kernel runs with the device of its tensors current, as a built-in op does.

Launches, streams and `device="cuda"` all go by the current device, so a kernel that got tensors on `cuda:1` would
otherwise work on `cuda:0`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._torch import keys, thread_state, tracing
from .._types import tree

_T = TypeVar("_T")


def matters_for(backend: str) -> bool:
    """False on the CPU and with one device, where generated code leaves the switch out."""
    accelerator = None if backend.endswith("CPU") else torch.accelerator.current_accelerator()
    if accelerator is None or not backend.endswith(keys.of_device(accelerator)):
        return False
    return thread_state.has_several(accelerator.type)


def index_for(values: Iterable[object]) -> int | None:
    """The device to make current: that of the first tensor off the CPU, or else the one that an argument names."""
    named = None
    for value in values:
        for leaf in (value,) if isinstance(value, Tensor) else tree.leaves(value):
            if isinstance(leaf, Tensor) and not leaf.is_cpu:
                is_real = type(leaf) is Tensor or not tracing.has_no_data([leaf])
                return _index(leaf.device) if is_real else None
            if isinstance(leaf, torch.device):
                named = named or leaf
    return None if named is None or tracing.is_faking() else _index(named)


def _index(device: torch.device) -> int | None:
    return device.index if thread_state.has_several(device.type) else None


def call(values: Iterable[object], function: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
    """Call a function on the device of some values."""
    index = index_for(values)
    if index is None:
        return function(*args, **kwargs)
    return thread_state.call_on_device(index, function, *args, **kwargs)


def following_arguments(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def run(op: object, /, *args: object, **kwargs: object) -> Any:
        return call((*args, *kwargs.values()), kernel, op, *args, **kwargs)

    return run
