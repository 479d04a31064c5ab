import copy
import enum
from typing import ClassVar, Literal

import attrs
from torch import Tensor
from typing_extensions import assert_type

import declop
from declop import Op


class Mode(enum.Enum):
    FAST = 1


class Scale(Op, namespace="cases", autocast="float32", inline=True):
    factor: float
    eps: float = 1e-6
    mode: Mode = Mode.FAST
    reduce: Literal["sum", "mean"] = "sum"
    dims: tuple[int, ...] = attrs.field(factory=tuple)
    name: str = "scale"
    limit: ClassVar[int] = 3

    def forward(self, x: Tensor) -> Tensor:
        assert_type(self.eps, float)
        return x * self.factor


def fields(op: Scale) -> None:
    assert_type(Scale(factor=2, dims=(0,), mode=Mode.FAST, reduce="mean", name="x"), Scale)
    assert_type(op.factor, float)
    assert_type(op.dims, tuple[int, ...])
    assert_type(op.reduce, Literal["sum", "mean"])
    assert_type(copy.deepcopy(op), Scale)
    assert_type(declop.replace(op, eps=1.0), Scale)
    assert_type({op}, set[Scale])

    Scale()  # error
    Scale(2.0)  # error
    Scale(factor="2")  # error
    Scale(factor=2, reduce="max")  # error
    Scale(factor=2, epsilon=1.0)  # error
    Scale(factor=2, limit=4)  # error
    op.eps = 1.0  # error
    op.nope  # error
    Scale.nope  # error
