from collections.abc import Callable

from torch import Tensor, nn
from typing_extensions import assert_type

from declop import Op


class Norm(Op):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor | None = None, *, dim: int = -1) -> Tensor:
        return x


class Stack(Op):
    dim: int

    def forward(self, first: Tensor, /, *rest: Tensor) -> tuple[Tensor, int]:
        return first, len(rest)


class Layer(nn.Module):
    def __init__(self) -> None:
        self.norm = Norm()

    def forward(self, x: Tensor) -> Tensor:
        return assert_type(self.norm(x), Tensor)


def instances(x: Tensor) -> None:
    assert_type(Norm(eps=1e-5)(x), Tensor)
    assert_type(Norm()(x=x, weight=None, dim=0), Tensor)
    assert_type(Stack(dim=0)(x, x, x), tuple[Tensor, int])

    Norm()()  # error
    Norm()("x")  # error
    Norm()(x, x, 0)  # error
    Norm()(x, eps=1.0)  # error
    Stack(dim=0)(first=x)  # error
    Stack(dim=0)(x, 1)  # error


def apply(x: Tensor) -> None:
    assert_type(Norm.apply(x), Tensor)
    assert_type(Norm.apply(x, weight=x, dim=1), Tensor)
    function: Callable[[Tensor], Tensor] = lambda x: Norm.apply(x)  # noqa: E731

    Norm.apply()  # error
    Norm.apply(x, dim="last")  # error
    Norm.apply(x, eps=1.0)  # error
    Stack.apply(x)  # error
    Norm().apply(x)  # error
