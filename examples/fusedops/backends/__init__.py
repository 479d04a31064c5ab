"""What the C++ and the Triton kernels need, said once for all the ops. Where it is not met, declop runs torch code."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

import declop
from declop import Unsupported

from . import build, cpp

_Method = TypeVar("_Method", bound=Callable[..., object])
_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Triton's interpreter takes CPU tensors too, so that the kernels can be checked without a GPU.
_TRITON_DEVICES = ("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)


def alike(op: object, first: Tensor, *others: Tensor, **residuals: Tensor) -> bool | Unsupported:
    dtype, device = first.dtype, first.device
    are_alike = dtype.is_floating_point and all(other.dtype is dtype and other.device == device for other in others)
    return are_alike or Unsupported("its tensors must have one floating dtype and one device")


def cpp_serves(op: object, *tensors: Tensor, **residuals: Tensor) -> bool | Unsupported:
    return alike(op, *tensors) and (build.library() is not None or Unsupported("the C++ code could not be built"))


def cpp_kernel(*, backward: bool = False, when: Callable[..., object] = cpp_serves) -> Callable[[_Method], _Method]:
    return declop.kernel("cpu", backward=backward, dtypes=cpp.TYPES, contiguous=True, when=when)


def triton_kernel(*, backward: bool = False, deterministic: bool = True) -> Callable[[_Method], _Method]:
    def mark(method: _Method) -> _Method:
        for device in _TRITON_DEVICES:
            method = declop.kernel(
                device, backward=backward, priority=1 if deterministic else 2, deterministic=deterministic,
                requires="triton", dtypes=_TRITON_DTYPES, contiguous=True, when=alike,
            )(method)  # fmt: skip
        return method

    return mark


@functools.cache
def load_triton() -> ModuleType:
    return importlib.import_module(".triton_kernels", __name__)
