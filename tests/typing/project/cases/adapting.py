from torch import Tensor, nn
from typing_extensions import assert_type

import declop
from declop import Op, WithResiduals


class Scale(Op):
    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[tuple[Tensor, int], Tensor]:
        return WithResiduals((x * weight, 1), x)


def layers(x: Tensor, weight: nn.Parameter) -> None:
    layer = declop.as_module(Scale(), weight=weight)
    assert_type(layer(x), tuple[Tensor, int])
    nn.Sequential(layer)

    declop.as_module("scale")  # error
