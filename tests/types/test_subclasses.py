"""Tensor subclasses in annotations."""

import pytest
import torch
from torch import Tensor
from torch.testing._internal.two_tensor import TwoTensor

from declop import ArgumentError, Op
from tests.support import every_path

from .kinds import assert_same, compiled, t, with_gradients


class Packed(Tensor):
    """A subclass that exists in Python alone, and changes the meaning of one function."""

    def unpacked(self):
        return self.as_subclass(Tensor) * 2

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.neg:
            return args[0].unpacked()
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(Tensor):
    def doubled(self):
        return self * 2


class Retag(Op, namespace="subclasses"):
    def forward(self, x: Tensor, w: Tagged) -> Tagged:
        return w.doubled() * x

    def backward(self, grad, x, w):
        return 2 * grad * w, 2 * grad * x


@every_path
def test_the_kernel_gets_the_subclass_with_its_attributes_and_behaviour(path):
    class Use(Op, namespace="subclasses"):
        def forward(self, w: Packed) -> Tensor:
            return torch.neg(w) + w.offset

    x = t()
    w = x.as_subclass(Packed)
    w.offset = 7
    with path():
        assert_same(Use.apply(w), x * 2 + 7)
        with pytest.raises(ArgumentError, match="w must be a Packed, but is a Tensor"):
            Use.apply(x)


def test_the_caller_gets_the_subclass_back():
    x, w = t(), t().as_subclass(Tagged)
    assert_same(Retag.apply(x, w), w * 2 * x)
    assert_same(compiled(Retag.apply, dynamic=True)(x, w), w * 2 * x)

    def call(function):
        return with_gradients(lambda x, w: function(x, w.as_subclass(Tagged)).as_subclass(Tensor), x, t_w)

    t_w = t()
    assert_same(call(Retag.apply), call(Retag().forward))


def test_a_subclass_is_made_from_plain_tensors():
    class Tag(Op, namespace="subclasses"):
        def forward(self, x: Tensor) -> Tagged:
            return (x + 1).as_subclass(Tagged)

    x = t()
    assert_same(compiled(Tag.apply)(x), (x + 1).as_subclass(Tagged))


def test_a_wrapper_goes_in_and_comes_out():
    class Split(Op, namespace="subclasses"):
        def forward(self, x: Tensor) -> tuple[TwoTensor, int]:
            return TwoTensor(x * 2, x * 3), x.shape[0]

    class Join(Op, namespace="subclasses"):
        def forward(self, pair: TwoTensor, n: int) -> Tensor:
            return pair.a * pair.b + n

    def function(x):
        pair, n = Split.apply(x)
        return pair + 1, Join.apply(pair, n)

    x = t()
    for variant in (function, compiled(function, dynamic=True)):
        pair, joined = variant(x)
        assert type(pair) is TwoTensor
        assert_same((pair.a, pair.b, joined), (x * 2 + 1, x * 3 + 1, 6 * x * x + 3))
