import abc
from typing import Generic, TypeVar

from torch import Tensor
from typing_extensions import assert_type

from declop import Op

T = TypeVar("T")


class Unary(Op):
    scale: float = 1.0

    @abc.abstractmethod
    def function(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) * self.scale


class Logged:
    def describe(self) -> str:
        return "op"


class Sine(Logged, Unary):
    phase: float = 0.0

    def function(self, x: Tensor) -> Tensor:
        return (x + self.phase).sin()


class Shifted(Sine):
    scale: float = 2.0

    def forward(self, x: Tensor, shift: float = 0.0) -> Tensor:
        return assert_type(super().forward(x), Tensor) + shift


class Changed(Sine):
    def forward(self, x: int) -> Tensor:  # error
        raise NotImplementedError


class Identity(Op, Generic[T], abstract=True):
    def forward(self, value: T) -> T:
        return value


class Pair(Identity[tuple[Tensor, Tensor]]):
    pass


def inherited(x: Tensor) -> None:
    assert_type(Sine(scale=2, phase=1)(x), Tensor)
    assert_type(Sine().describe(), str)
    assert_type(Shifted.apply(x, shift=1), Tensor)
    assert_type(Pair.apply((x, x)), tuple[Tensor, Tensor])

    Unary()  # error
    Sine.apply(x, shift=1)  # error
    Shifted(phase="0")  # error
    Pair()(x)  # error
