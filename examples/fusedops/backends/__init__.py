"""Which compiled code can take a call. `cpp` and `triton_kernels` offer the same functions to an op.

The `*_serves` functions are the `when` of kernels. Where none holds, declop runs the op's `forward`.
"""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

from . import build, cpp

_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def _alike(first: Tensor, others: tuple[Tensor, ...]) -> bool:
    dtype, device = first.dtype, first.device
    return all(other.dtype is dtype and other.device == device for other in others)


def cpp_serves(op: object, first: Tensor, *others: Tensor) -> bool:
    return first.dtype in cpp.TYPES and first.is_cpu and _alike(first, others) and build.library() is not None


def triton_serves(op: object, first: Tensor, *others: Tensor) -> bool:
    """Triton's interpreter takes CPU tensors too, so that the kernels can be checked without a GPU."""
    return _HAS_TRITON and (_INTERPRETED or first.is_cuda) and first.dtype in _TRITON_DTYPES and _alike(first, others)


@functools.cache
def load_triton() -> ModuleType:
    return importlib.import_module(".triton_kernels", __name__)


def best(*tensors: Tensor) -> ModuleType | None:
    """The backend for a backward kernel."""
    return load_triton() if triton_serves(None, *tensors) else cpp if cpp_serves(None, *tensors) else None
