"""A subclass whose `backward` names other values than its parent's, as docs/typing.md shows it."""

from torch import Tensor
from typing_extensions import assert_type

from declop import Op


class Exp(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * x.exp()


class FromResult(Exp):
    def backward(self, grad: Tensor, result: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]  # ty: ignore
        return grad * result


class FromNothing(Exp, surrogate=True):
    def backward(self, grad: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]  # ty: ignore
        return grad


def calls(x: Tensor) -> None:
    assert_type(FromResult.apply(x), Tensor)
    assert_type(FromNothing()(x), Tensor)
