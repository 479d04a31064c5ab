"""A package that defines ops: with declop, and with torch.library."""

import torch
from torch import Tensor

from declop import Op


class RMSNorm(Op):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * weight


class ClipToInt(Op, name="clip", overload="int"):
    def forward(self, x: Tensor, limit: int) -> Tensor:
        return x.clamp(-limit, limit)


class ClipToTensor(Op, name="clip", overload="Tensor"):
    def forward(self, x: Tensor, limit: Tensor) -> Tensor:
        return x.clamp(-limit, limit)


@torch.library.custom_op("vision_ops::box_area", mutates_args=())
def _box_area(boxes: Tensor, scale: float = 1.0) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1) * scale
