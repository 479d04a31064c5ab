"""A program that uses both installed packages. It is run, and type-checked."""

import torch
import vision_fast
import vision_ops
from torch import Tensor
from typing_extensions import assert_type

import declop
from declop.ops.aten import Mul

# isort: split
from declop.ops.vision_fast import OffsetNorm
from declop.ops.vision_ops import BoxArea, Clip, RMSNorm, RmsNorm


def main() -> None:
    x, weight = torch.randn(2, 4, requires_grad=True), torch.randn(4)
    unit = x / (x.square().mean(-1, keepdim=True) + 0.5).sqrt()
    assert RMSNorm is RmsNorm is vision_ops.RMSNorm

    y = assert_type(RmsNorm(eps=0.5)(x, weight), Tensor)
    torch.testing.assert_close(y, Mul.apply(unit, weight))
    assert vision_fast.calls == [0.5], "the other package's kernel runs"
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, unit * weight)))

    torch.testing.assert_close(assert_type(OffsetNorm(eps=0.5, offset=2)(x, weight), Tensor), unit * (weight + 2))
    assert declop.info(OffsetNorm).qualname == "vision_fast::offset_norm"
    with declop.use(RMSNorm, "forward"):
        RMSNorm.apply(x, weight)
    assert vision_fast.calls == [0.5], "neither the subclass nor a forced forward runs that kernel"

    five = torch.tensor(5.0)
    assert assert_type(Clip.apply(five, 2), Tensor) == assert_type(Clip.int.apply(five, 2), Tensor) == 2
    assert Clip.Tensor()(five, torch.tensor(3.0)) == 3
    assert assert_type(BoxArea.apply(torch.tensor([[0.0, 0.0, 2.0, 3.0]]), scale=2), Tensor) == 12
    print("ran with", declop.__file__)


def mistakes(x: Tensor) -> None:
    RMSNorm.apply(x)  # error
    RmsNorm(epsilon=1.0)  # error
    OffsetNorm(offset="1")  # error
    Clip.int.apply(x, x)  # error
    Clip.apply(x, "2")  # error
    BoxArea.apply(x, scale="2")  # error


if __name__ == "__main__":
    main()
