"""Triton kernels, which compute in float32, and their launchers. The ops have checked the shapes."""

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
def _add_rms_norm(x, residual, weight, out, rstd, width, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * width + columns, columns < width
    # The sum is rounded as it is stored, and the rounded value is what gets normalised.
    stored = (_load(x + at, inside) + _load(residual + at, inside)).to(residual.dtype.element_ty)
    tl.store(residual + at, stored, mask=inside)
    total = stored.to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(total * total, axis=0) / width + eps)
    tl.store(rstd + row, scale)
    tl.store(out + at, total * scale * _load(weight + columns, inside), mask=inside)


@triton.jit
def _add_rms_norm_backward(
    grad, grad_sum, total, weight, rstd, grad_x, partial, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    group, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain, grad_weight = _load(weight + columns, columns < width), tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = group * ROWS + step
        at, inside = row * width + columns, columns < tl.where(row < rows, width, 0)
        scale, incoming = _load(rstd + row, row < rows), _load(grad + at, inside)
        normed = _load(total + at, inside) * scale
        along = tl.sum(incoming * gain * normed, axis=0) / width
        tl.store(grad_x + at, _load(grad_sum + at, inside) + scale * (incoming * gain - normed * along), mask=inside)
        grad_weight += incoming * normed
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
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *arguments)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, total, width = x.contiguous(), residual.contiguous(), x.shape[-1]
    out, rstd = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _launch(_add_rms_norm, rstd.numel(), x, total, weight.contiguous(), out, rstd, width, eps, block)
    if total is not residual:
        residual.copy_(total)
    return out, rstd


def add_rms_norm_backward(
    grad: Tensor, grad_sum: Tensor, total: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    inputs = [tensor.contiguous() for tensor in (grad, grad_sum, total, weight, rstd)]
    rows, width = rstd.numel(), total.shape[-1]
    groups, block = triton.cdiv(rows, _ROWS), triton.next_power_of_2(width)
    # Each program sums its own rows, so the result does not depend on the order of atomic additions.
    grad_x, partial = total.new_empty(total.shape), rstd.new_empty(groups, width)
    _launch(_add_rms_norm_backward, groups, *inputs, grad_x, partial, rows, width, _ROWS, block)
    return grad_x, partial.sum(0).to(weight.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    work, (batch, length, heads, _), half = x.contiguous(), x.shape, cos.shape[1]
    blocks = map(triton.next_power_of_2, (heads, half))
    _launch(_rotate, batch * length, work, cos.contiguous(), sin.contiguous(), length, heads, half, *blocks)
    if work is not x:
        x.copy_(work)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out, count = gate.new_empty(gate.shape), gate.numel()
    _launch(_swiglu, triton.cdiv(count, _ELEMENTS), gate.contiguous(), up.contiguous(), out, count, _ELEMENTS)
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    inputs, count = [tensor.contiguous() for tensor in (grad, gate, up)], gate.numel()
    grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(_swiglu_backward, triton.cdiv(count, _ELEMENTS), *inputs, grad_gate, grad_up, count, _ELEMENTS)
    return grad_gate, grad_up
