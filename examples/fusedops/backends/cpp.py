"""Calls into kernels.cpp. The ops have checked the shapes, and declop has made the tensors contiguous."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import build

TYPES = {torch.float32: "float", torch.float64: "double"}

# The parameters of each function: pointers, sizes and doubles.
_PARAMETERS = {
    "add_rms_norm": "pppppssd",
    "add_rms_norm_backward": "pppppppss",
    "rms_norm": "ppppssd",
    "rms_norm_backward": "ppppppss",
    "rotate": "pppssss",
    "swiglu": "ppps",
    "swiglu_backward": "ppppps",
    "decode": "ppppppsssssd",
    "scatter_rows": "pppsss",
    "suppress": "ppsd",
}
_C_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "s": ctypes.c_int64, "d": ctypes.c_double}


@functools.cache
def _function(name: str, *dtypes: torch.dtype) -> Callable[..., bool | None]:
    library = build.library()
    # `declop.use` forces a kernel without asking its `when`.
    if library is None or len(set(dtypes)) > 1 or dtypes[0] not in TYPES:
        raise TypeError(f"The C++ kernel {name} needs a compiler, and all float32 or all float64. It got {dtypes}.")
    function = library[f"{name}_{TYPES[dtypes[0]]}"]
    function.argtypes = [_C_TYPES[letter] for letter in _PARAMETERS[name]]
    function.restype = ctypes.c_bool if name == "scatter_rows" else None
    return function


def _run(name: str, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    _function(name, *(tensor.dtype for tensor in tensors))(*map(Tensor.data_ptr, tensors), *numbers)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, rstd: Tensor) -> None:
    _run("add_rms_norm", (x, residual, weight, out, rstd), rstd.numel(), x.shape[-1], eps)


def add_rms_norm_backward(
    grad: Tensor, grad_sum: Tensor, total: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight = torch.empty_like(total), torch.zeros_like(weight)
    tensors = grad, grad_sum, total, weight, rstd, grad_x, grad_weight
    _run("add_rms_norm_backward", tensors, rstd.numel(), total.shape[-1])
    return grad_x, grad_x, grad_weight


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, rstd: Tensor) -> None:
    _run("rms_norm", (x, weight, out, rstd), rstd.numel(), x.shape[-1], eps)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(x), torch.zeros_like(weight)
    _run("rms_norm_backward", (grad, x, weight, rstd, *grads), rstd.numel(), x.shape[-1])
    return grads


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    _run("rotate", (x, cos, sin), math.prod(x.shape[:2]), *x.shape[1:3], cos.shape[1])


def swiglu(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _run("swiglu", (gate, up, out), out.numel())


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(gate), torch.empty_like(up)
    _run("swiglu_backward", (grad, gate, up, *grads), grad.numel())
    return grads


def decode(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    run, (batch, groups, keys, width) = _function("decode", q.dtype, k.dtype, v.dtype), k.shape
    # Keys and values are often views of a long cache, which a copy would read twice. So this kernel does not
    # declare `contiguous`, and copies only where the last dimension has gaps.
    q, k, v = q.contiguous(), k if k.stride(3) == 1 else k.contiguous(), v if v.stride(3) == 1 else v.contiguous()
    out, lse, heads = q.new_empty(q.shape), q.new_empty(q.shape[:3]), q.shape[1] // groups
    strides = (ctypes.c_int64 * 6)(*k.stride()[:3], *v.stride()[:3])
    run(*map(Tensor.data_ptr, (q, k, v, out, lse)), strides, batch, groups, heads, keys, width, scale)
    return out, lse


def scatter_rows(rows: Tensor, cache: Tensor, slots: Tensor) -> None:
    run, (pages, page_size, heads, width) = _function("scatter_rows", rows.dtype, cache.dtype), cache.shape
    if not run(rows.data_ptr(), cache.data_ptr(), slots.data_ptr(), slots.numel(), heads * width, pages * page_size):
        raise IndexError(f"The slot {int(slots.max())} is out of bounds for a cache of {pages * page_size} slots.")


def suppress(boxes: Tensor, threshold: float) -> Tensor:
    keep = boxes.new_ones(len(boxes), dtype=torch.bool)
    _function("suppress", boxes.dtype)(boxes.data_ptr(), keep.data_ptr(), len(boxes), threshold)
    return keep
