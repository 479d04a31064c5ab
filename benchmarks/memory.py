"""The memory that a recorded call keeps alive."""

import gc

import torch
from torch import Tensor

from declop import Op, WithResiduals


class Norm(Op, namespace="bench"):
    def forward(self, x: Tensor, bias: Tensor) -> WithResiduals[Tensor, Tensor]:
        shifted = x + bias
        scale = shifted.square().mean(-1, keepdim=True).rsqrt()
        return WithResiduals(shifted * scale, scale)

    def backward(self, grad: Tensor, result: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        both = (grad - result * (grad * result).mean(-1, keepdim=True)) * residuals
        return both, both


def kept_for_backward():
    """The bytes still allocated once the arguments are dropped, and the bytes of what `backward` names."""
    leaf = torch.ones(256, 512, requires_grad=True)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = Norm.apply(leaf + 1, leaf + 2)
    return sum(event.self_cpu_memory_usage for event in profile.events()), result.nbytes + result[:, 0].nbytes
