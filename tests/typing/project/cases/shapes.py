import torch
from torch import Tensor
from typing_extensions import assert_type

from declop import Op, Opaque, Shapes, WithResiduals


class Total(Op):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Opaque[bytes]]:
        return WithResiduals(x.sum(), b"")

    def backward(self, grad: Tensor, shapes: Shapes) -> Tensor:
        shapes.x.dtype  # error
        return grad.expand(assert_type(shapes.x, torch.Size))


def the_object_keeps_its_type(x: Tensor) -> None:
    assert_type(Total().forward(x).residuals, bytes)
