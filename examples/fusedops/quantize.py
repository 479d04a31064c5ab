"""An op whose gradient is, on purpose, not the derivative of its result."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import declop
from declop import NoGrad, Op

from ._common import wide


class Granularity(enum.Enum):
    """What shares one scale."""

    TENSOR = enum.auto()
    ROW = enum.auto()


class Quantized(NamedTuple):
    codes: NoGrad[Tensor]
    """In int8, from -127 to 127."""
    scale: NoGrad[Tensor]
    rounded: Tensor
    """codes * scale, in the dtype of x. Its gradient passes straight through to x."""


class Quantize(Op, surrogate=True):
    """Symmetric int8 quantisation."""

    granularity: Granularity = Granularity.ROW

    def forward(self, x: Tensor) -> Quantized:
        size = wide(x).abs()
        largest = size.amax(-1, keepdim=True) if self.granularity is Granularity.ROW else size.amax()
        scale = (largest / 127).clamp(min=torch.finfo(size.dtype).tiny)
        steps = (wide(x) / scale).round()
        return Quantized(steps.to(torch.int8), scale, (steps * scale).to(x.dtype))

    def backward(self, grad: Quantized) -> Tensor:
        return grad.rounded

    def samples(self, device: torch.device) -> Iterator[object]:
        for granularity in Granularity:
            yield declop.testing.Sample(torch.randn(3, 8, device=device), granularity=granularity)
