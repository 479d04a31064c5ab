"""Calls into kernels.cpp. The ops have checked the shapes."""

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


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    run = _function("add_rms_norm", x.dtype, residual.dtype, weight.dtype)
    x, total, weight = x.contiguous(), residual.contiguous(), weight.contiguous()
    out, rstd = torch.empty_like(x), x.new_empty(x.shape[:-1])
    run(*map(Tensor.data_ptr, (x, total, weight, out, rstd)), rstd.numel(), x.shape[-1], eps)
    if total is not residual:
        residual.copy_(total)
    return out, rstd


def add_rms_norm_backward(
    grad: Tensor, grad_sum: Tensor, total: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    inputs = [tensor.contiguous() for tensor in (grad, grad_sum, total, weight, rstd)]
    run = _function("add_rms_norm_backward", *(tensor.dtype for tensor in inputs))
    grad_x, grad_weight = total.new_empty(total.shape), weight.new_zeros(weight.shape)
    run(*map(Tensor.data_ptr, (*inputs, grad_x, grad_weight)), rstd.numel(), total.shape[-1])
    return grad_x, grad_weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    run = _function("rotate", x.dtype, cos.dtype, sin.dtype)
    work, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    run(work.data_ptr(), cos.data_ptr(), sin.data_ptr(), math.prod(x.shape[:2]), *x.shape[1:3], cos.shape[1])
    if work is not x:
        x.copy_(work)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    run = _function("swiglu", gate.dtype, up.dtype)
    gate, up = gate.contiguous(), up.contiguous()
    out = torch.empty_like(gate)
    run(gate.data_ptr(), up.data_ptr(), out.data_ptr(), out.numel())
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    run = _function("swiglu_backward", grad.dtype, gate.dtype, up.dtype)
    grad, gate, up = grad.contiguous(), gate.contiguous(), up.contiguous()
    grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
    run(*map(Tensor.data_ptr, (grad, gate, up, grad_gate, grad_up)), grad.numel())
    return grad_gate, grad_up


def decode(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    run, (batch, groups, keys, width) = _function("decode", q.dtype, k.dtype, v.dtype), k.shape
    # Keys and values are often views of a long cache, which a copy would read twice.
    q, k, v = q.contiguous(), k if k.stride(3) == 1 else k.contiguous(), v if v.stride(3) == 1 else v.contiguous()
    out, lse, heads = q.new_empty(q.shape), q.new_empty(q.shape[:3]), q.shape[1] // groups
    strides = (ctypes.c_int64 * 6)(*k.stride()[:3], *v.stride()[:3])
    run(*map(Tensor.data_ptr, (q, k, v, out, lse)), strides, batch, groups, heads, keys, width, scale)
    return out, lse


def scatter_rows(rows: Tensor, cache: Tensor, slots: Tensor) -> None:
    run, (pages, page_size, heads, width) = _function("scatter_rows", rows.dtype, cache.dtype), cache.shape
    rows, work, slots, capacity = rows.contiguous(), cache.contiguous(), slots.contiguous(), pages * page_size
    if not run(rows.data_ptr(), work.data_ptr(), slots.data_ptr(), slots.numel(), heads * width, capacity):
        raise IndexError(f"The slot {int(slots.max())} is out of bounds for a cache of {capacity} slots.")
    if work is not cache:
        cache.copy_(work)


def suppress(boxes: Tensor, threshold: float) -> Tensor:
    boxes, keep = boxes.contiguous(), boxes.new_ones(len(boxes), dtype=torch.bool)
    _function("suppress", boxes.dtype)(boxes.data_ptr(), keep.data_ptr(), len(boxes), threshold)
    return keep
