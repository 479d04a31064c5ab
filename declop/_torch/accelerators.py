"""What an accelerator can do, and what it forbids at the moment. Backends differ, and many lack these functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import C, T

_SYNC_IS_AN_ERROR = 2
"""What `torch.cuda.get_sync_debug_mode` gives after `set_sync_debug_mode("error")`."""
LONGEST_ASSERTION = 250
"""In bytes. CUDA passes the message to a kernel, in an array of a fixed size."""


def module_of(device: torch.device) -> Any:
    """`torch.cuda`, `torch.mps` and so on, or None."""
    return getattr(torch, device.type, None)


def forbids_waiting(device: torch.device) -> bool:
    """Whether it would be an error to read a value from this device, as while a CUDA graph is being captured."""
    module = module_of(device)
    if hasattr(module, "is_current_stream_capturing") and module.is_current_stream_capturing():
        return True
    return hasattr(module, "get_sync_debug_mode") and module.get_sync_debug_mode() == _SYNC_IS_AN_ERROR


def assert_async(holds: Tensor, message: str) -> None:
    """Queue an assertion on the device. A backend that has none raises `NotImplementedError`."""
    T._assert_async(holds, message)


def has_float64(device: torch.device) -> bool:
    """False for MPS, and for some GPUs of Intel's."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    try:
        with C._DisableTorchDispatch():
            torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """The most precise dtype of a floating or complex tensor's kind that its device has."""
    if tensor.is_cpu or has_float64(tensor.device):
        return torch.complex128 if tensor.is_complex() else torch.float64
    return torch.complex64 if tensor.is_complex() else torch.float32
