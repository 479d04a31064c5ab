"""The ways in which docs/typing.md annotates "any op with this signature"."""

import abc
from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from typing_extensions import assert_type

import declop
from declop import Op, WithResiduals


class Norm(Op):
    @abc.abstractmethod
    def forward(self, x: Tensor, weight: Tensor) -> Tensor: ...


class Plain(Norm):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight


class Saving(Op):
    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x * weight, x)


class Unary(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Paired(Op):
    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x, weight


class ByName(Protocol):
    def __call__(self, x: Tensor, weight: Tensor) -> Tensor: ...


def by_position(norm: Callable[[Tensor, Tensor], Tensor]) -> None: ...
def by_name(norm: ByName) -> None: ...
def by_base(norm: Norm, x: Tensor) -> None:
    assert_type(norm(x, weight=x), Tensor)
    declop.info(norm)
    norm(x)  # error


# ty takes no op for a Callable or a Protocol.
by_position(Plain())  # ty: ignore
by_position(Saving())  # ty: ignore
by_position(Saving.apply)  # ty: ignore
by_position(Unary())  # error
by_position(Paired())  # error: mypy pyright
by_position(Unary.apply)  # error
by_name(Plain())  # ty: ignore
by_name(Saving())  # ty: ignore
by_name(Unary())  # error
by_name(Paired())  # error


def bases(x: Tensor) -> None:
    by_base(Plain(), x)
    by_base(Unary(), x)  # error
