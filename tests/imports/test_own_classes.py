"""An op that declop defined is imported as its own class."""

import pytest
import torch
from torch import Tensor

import declop
from declop import Op
from declop.ops import ImportedOp


def define(factor):
    class RMSNorm(Op, namespace="imports_own"):
        def forward(self, x: Tensor) -> Tensor:
            return x * factor

    return RMSNorm


def test_under_either_spelling_and_after_redefinition():
    for factor in (2, 3):
        cls = define(factor)
        from declop.ops.imports_own import RMSNorm, RmsNorm, op_rms_norm

        assert RMSNorm is RmsNorm is op_rms_norm is cls
        assert RMSNorm.apply(torch.ones(())) == factor
    assert declop.ops.imports_own.__all__ == ["RMSNorm", "RmsNorm"]
    declop.unregister(cls)
    with pytest.raises(ImportError):
        from declop.ops.imports_own import RMSNorm


def test_overloads():
    class Base(Op, namespace="imports_overloads"):
        pass

    class ScaleByInt(Base, name="scale", overload="int"):
        def forward(self, x: Tensor, n: int) -> Tensor:
            return x * n

    class ScaleByTensor(Base, name="scale", overload="Tensor"):
        def forward(self, x: Tensor, n: Tensor) -> Tensor:
            return x * n + 1

    class Shift(Base, overload="int"):
        def forward(self, x: Tensor, n: int) -> Tensor:
            return x + n

    from declop.ops import imports_overloads as ops

    x = torch.ones(2)
    assert issubclass(ops.Scale, ImportedOp)
    assert ops.Scale.int is ops.ScaleByInt is ScaleByInt
    assert ops.Scale.Tensor is ops.ScaleByTensor is ScaleByTensor
    assert [ops.Scale.apply(x, 2).tolist(), ops.Scale.apply(x, x + 2).tolist()] == [[2, 2], [4, 4]]
    assert ops.Shift is Shift

    class Scale(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

    assert ops.Scale is Scale


def test_two_classes_of_one_name_are_told_apart_by_their_ops():
    def make(name):
        class Twin(Op, namespace="imports_twins", name=name):
            def forward(self, x: Tensor) -> Tensor:
                return x + 1

        return Twin

    left, right = make("left"), make("right")
    from declop.ops.imports_twins import Left, Right

    assert (Left, Right) == (left, right)
    with pytest.raises(ImportError, match="imports_twins::left and imports_twins::right"):
        from declop.ops.imports_twins import Twin  # noqa: F401
