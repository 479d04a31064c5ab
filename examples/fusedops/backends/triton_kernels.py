"""Triton kernels, which compute in float32, and their launchers, which take contiguous tensors of checked shapes."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS = 1024
_ROWS = 16


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _add_rms_norm(x, residual, weight, out, rstd, width, eps, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * width + columns, columns < width
    total = _load(residual + at, inside)
    if ADDS:
        # The sum is rounded as it is stored, and the rounded value is what gets normalised.
        stored = (_load(x + at, inside) + total).to(residual.dtype.element_ty)
        tl.store(residual + at, stored, mask=inside)
        total = stored.to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(total * total, axis=0) / width + eps)
    tl.store(rstd + row, scale)
    tl.store(out + at, total * scale * _load(weight + columns, inside), mask=inside)


@triton.jit
def _add_rms_norm_backward(
    grad, grad_sum, total, weight, rstd, grad_x, partial, rows, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ATOMIC: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    group, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain, grad_weight = _load(weight + columns, columns < width), tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = group * ROWS + step
        at, inside = row * width + columns, columns < tl.where(row < rows, width, 0)
        scale, incoming = _load(rstd + row, row < rows), _load(grad + at, inside)
        normed = _load(total + at, inside) * scale
        along = tl.sum(incoming * gain * normed, axis=0) / width
        outgoing = scale * (incoming * gain - normed * along)
        if ADDS:
            outgoing += _load(grad_sum + at, inside)
        tl.store(grad_x + at, outgoing, mask=inside)
        grad_weight += incoming * normed
    if ATOMIC:
        tl.atomic_add(partial + columns, grad_weight, mask=columns < width)
    else:
        tl.store(partial + group * width + columns, grad_weight, mask=columns < width)


@triton.jit
def _rotate(x, cos, sin, length, heads, half, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    angle = token % length * half + column
    c, s = _load(cos + angle, column < half), _load(sin + angle, column < half)
    at, inside = (token * heads + head) * 2 * half + column, (head < heads) & (column < half)
    first, second = _load(x + at, inside), _load(x + at + half, inside)
    tl.store(x + at, first * c - second * s, mask=inside)
    tl.store(x + at + half, second * c + first * s, mask=inside)


@triton.jit
def _swiglu(gate, up, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = _load(gate + at, at < count)
    tl.store(out + at, g / (1 + tl.exp(-g)) * _load(up + at, at < count), mask=at < count)


@triton.jit
def _swiglu_backward(grad, gate, up, grad_gate, grad_up, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    incoming, g = _load(grad + at, inside), _load(gate + at, inside)
    opening = 1 / (1 + tl.exp(-g))
    tl.store(grad_gate + at, incoming * _load(up + at, inside) * opening * (1 + g * (1 - opening)), mask=inside)
    tl.store(grad_up + at, incoming * g * opening, mask=inside)


def _launch(kernel, programs: int, first: Tensor, *arguments: object) -> None:
    if first.numel():
        kernel[(programs,)](first, *arguments)


def add_rms_norm(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, rstd: Tensor) -> None:
    """Without x, `residual` is only read."""
    width, adds = residual.shape[-1], x is not None
    tensors = x if adds else residual, residual, weight, out, rstd
    _launch(_add_rms_norm, rstd.numel(), *tensors, width, eps, triton.next_power_of_2(width), adds)


def add_rms_norm_backward(
    grad: Tensor, grad_sum: Tensor | None, total: Tensor, weight: Tensor, rstd: Tensor, atomic: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Without atomic additions, whose order varies, each program needs a row of its own for the weight's gradient."""
    rows, width = rstd.numel(), total.shape[-1]
    groups, block = triton.cdiv(rows, _ROWS), triton.next_power_of_2(width)
    grad_x, partial = torch.empty_like(total), rstd.new_zeros(1 if atomic else groups, width)
    adds = grad_sum is not None
    tensors = grad, grad_sum if adds else grad, total, weight, rstd, grad_x, partial
    _launch(_add_rms_norm_backward, groups, *tensors, rows, width, _ROWS, block, atomic, adds)
    return grad_x, grad_x, partial.sum(0).to(weight.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    (batch, length, heads, _), half = x.shape, cos.shape[1]
    _launch(_rotate, batch * length, x, cos, sin, length, heads, half, *map(triton.next_power_of_2, (heads, half)))


def swiglu(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _launch(_swiglu, triton.cdiv(out.numel(), _ELEMENTS), gate, up, out, out.numel(), _ELEMENTS)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads, count = (torch.empty_like(gate), torch.empty_like(up)), gate.numel()
    _launch(_swiglu_backward, triton.cdiv(count, _ELEMENTS), grad, gate, up, *grads, count, _ELEMENTS)
    return grads
