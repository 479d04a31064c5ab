"""Imported inside a kernel, as a library does that must also load where there is no Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(source, target, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * FACTOR, at < count)


def double(x):
    y = torch.empty_like(x)
    torch.library.wrap_triton(scale)[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), FACTOR=2, BLOCK=64)
    return y
