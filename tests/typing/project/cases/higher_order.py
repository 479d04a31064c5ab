from collections.abc import Callable

from torch import Tensor
from typing_extensions import assert_type

from declop import HigherOrderOp


class Repeat(HigherOrderOp):
    times: int = 2

    def forward(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return fn(x)


def calls(x: Tensor) -> None:
    assert_type(Repeat(times=3)(lambda y: y * 2, x), Tensor)
    assert_type(Repeat.apply(Tensor.sin, x), Tensor)

    Repeat(times="3")  # error
    Repeat.apply(x)  # error
    Repeat()(Tensor.dim, x)  # error
