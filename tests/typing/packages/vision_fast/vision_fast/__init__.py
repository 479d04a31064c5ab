"""A package that subclasses and extends the ops of another."""

import torch
from torch import Tensor
from vision_ops import RMSNorm

import declop

calls: list[float] = []


class OffsetNorm(RMSNorm):
    offset: float = 1.0

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return super().forward(x, weight + self.offset)


@declop.kernel("cpu", of=RMSNorm)
def fused(op: RMSNorm, x: Tensor, weight: Tensor) -> Tensor:
    calls.append(op.eps)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, op.eps)
