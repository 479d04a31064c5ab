import torch
from torch import Tensor
from typing_extensions import assert_type

import declop
from declop.ops import aten
from declop.ops.aten import (
    Add,
    Add_,
    Addmm,
    Cat,
    Max,
    MaxPool2d,
    Ones,
    Random_,
    Relu,
    Size,
    Split,
    __And__,
    _Softmax,
)

# isort: split
from declop.ops.aten import Nope  # noqa: F401  # error


def calls(x: Tensor) -> None:
    assert_type(Addmm.apply(x, x, x, beta=0.5), Tensor)
    assert_type(Add.apply(x, x), Tensor)
    assert_type(Add.apply(x, 2), Tensor)
    assert_type(Add()(self=x, other=x, out=x), Tensor)
    assert_type(Add_.apply(x, x), Tensor)
    assert_type(__And__.apply(x, x), Tensor)
    assert_type(_Softmax.apply(x, 0, False), Tensor)
    assert_type(aten.Relu_.apply(x), Tensor)
    assert_type(aten.Relu_.default()(x), Tensor)
    assert_type(Cat.apply([x, x], dim=1), Tensor)
    assert_type(MaxPool2d.apply(x, 2, stride=(1, 1)), Tensor)
    assert_type(Ones.apply(x.shape, dtype=torch.half, device="cpu"), Tensor)

    Addmm.apply(x, x)  # error
    Add.apply(x, "two")  # error
    Add()(x, x, beta=2)  # error
    aten.Relu_.apply(1)  # error
    Ones.apply([2], dtype="half")  # error
    Add(x, x)  # error


def the_arguments_choose_the_overload(x: Tensor) -> None:
    assert_type(Max.apply(x), Tensor)
    assert_type(Max.apply(x, 0), tuple[Tensor, Tensor])
    assert_type(Size.apply(x), list[int])
    assert_type(Size.apply(x, 0), int)
    assert_type(Split.apply(x, 2), list[Tensor])


def overloads(x: Tensor) -> None:
    assert_type(Add.Scalar.apply(x, 2), Tensor)
    assert_type(Add.Tensor()(x, x, alpha=2), Tensor)
    assert_type(Add.int.apply(1, 2), int)
    assert_type(Max.dim.apply(x, 0, keepdim=True), tuple[Tensor, Tensor])
    assert_type(Random_.from_.apply(x, 0, to=4), Tensor)
    assert_type(declop.info(Add.Scalar).schema, str)

    Add.Scalar.apply(x, x)  # error
    Add.out.apply(x, x)  # error
    Add.Nope  # error


class Leaky(Relu.default):
    slope: float = 0.1

    def forward(op, /, self: Tensor) -> Tensor:
        return assert_type(super().forward(self), Tensor) + op.slope * self


assert_type(Leaky(slope=0.2)(torch.ones(1)), Tensor)
