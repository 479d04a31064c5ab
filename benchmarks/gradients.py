"""The cost of recording a gradient, and of the backward pass. All contestants run the same code for each."""

import functools
import types
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.library import custom_op

from declop import Mut, Needs, Op

from . import floors
from .calls import Add, custom_add, plain_add
from .timing import Row, sides


class AddFunction(Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.add(x, y)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class DerivedMul(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.mul(x, y)


SETTINGS = types.SimpleNamespace(function=torch.mul)


class ConfiguredMul(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return SETTINGS.function(x, y)


class Mul(DerivedMul):
    def backward(self, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return grad * y, grad * x


class SavingMul(DerivedMul):
    def save(self, x, y):
        return x, y

    def backward(self, grad, saved):
        return grad * saved[1], grad * saved[0]


class NeedsMul(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor, *, needs: Needs = Needs()) -> Tensor:
        return torch.mul(x, y)

    backward = Mul.backward


class Pair(NamedTuple):
    x: Tensor
    y: Tensor


class PairMul(Op, namespace="bench"):
    def forward(self, pair: Pair) -> Tensor:
        return torch.mul(pair.x, pair.y)

    def backward(self, grad: Tensor, pair: Pair) -> Pair:
        return Pair(grad * pair.y, grad * pair.x)


def mul_backward(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * y, grad * x


class MulFunction(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return torch.mul(x, y)

    backward = staticmethod(mul_backward)


@custom_op("peer::mul", mutates_args=())
def custom_mul(x: Tensor, y: Tensor) -> Tensor:
    return torch.mul(x, y)


custom_mul.register_autograd(mul_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


class Stack(Op, namespace="bench"):
    def forward(self, xs: list[Tensor]) -> Tensor:
        return torch.stack(xs)

    def backward(self, grad: Tensor) -> list[Tensor]:
        return list(grad.unbind())


class StackFunction(Function):
    @staticmethod
    def forward(ctx, *xs):
        return torch.stack(xs)

    @staticmethod
    def backward(ctx, grad):
        return grad.unbind()


@custom_op("peer::stack", mutates_args=())
def custom_stack(xs: list[Tensor]) -> Tensor:
    return torch.stack(xs)


custom_stack.register_autograd(lambda ctx, grad: list(grad.unbind()))


class Accumulate(Op, namespace="bench"):
    def forward(self, x: Mut[Tensor], y: Tensor) -> Mut[Tensor]:
        return x.add_(y)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


class AccumulateFunction(AddFunction):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        return x.add_(y)


def both_passes(work, inputs, weight, targets=None, grad=torch.autograd.grad, **functions):
    """`functions` take the inputs."""
    contestants = {name: lambda f=f: grad(f(*inputs), inputs, weight) for name, f in functions.items()}
    return Row(work, contestants, targets or {}, calls=30)


def rows():
    x, y, *sixteen = (torch.ones(4, requires_grad=True) for _ in range(18))
    targets, weight = {"custom_op": 0.35, "Function": 1.0}, torch.ones(4)
    add = {"declop": Add(), "custom_op": custom_add, "Function": AddFunction.apply}
    peers = {"custom_op": custom_mul, "Function": MulFunction.apply}
    floor = floors.recording(lambda x, y: torch.mul(x, y), lambda grad, x, y: (grad * y, grad * x), x, y)
    yield Row("recording a gradient", sides(x, y, declop=Mul(), **peers, floor=floor), targets)
    least = floors.recording(plain_add, None, x, y)
    yield Row("recording, with nothing saved", sides(x, y, **add, floor=least), targets)
    yield both_passes("forward and backward", (x, y), weight, {"Function": 1.0}, declop=Mul(), **peers, floor=floor)
    again = functools.partial(torch.autograd.grad, create_graph=True)
    yield both_passes("the same, with `create_graph`", (x, y), weight, grad=again, declop=Mul(), **peers)
    yield both_passes("the same, with nothing saved", (x, y), weight, **add)
    yield both_passes("the same, through `torch.ops`", (x, y), weight, declop=torch.ops.bench.mul.default, **peers)
    yield both_passes("the same, with `save`", (x, y), weight, declop=SavingMul(), **peers)
    yield both_passes("the same, with `needs`", (x, y), weight, declop=NeedsMul(), **peers)
    yield both_passes("the same, with a NamedTuple", (x, y), weight, declop=lambda *p: PairMul.apply(Pair(*p)), **peers)
    yield both_passes("the same, with a derived backward", (x, y), weight, declop=DerivedMul(), **peers)
    yield both_passes("the same, derived and reading a variable", (x, y), weight, declop=ConfiguredMul(), **peers)
    yield both_passes(
        "the same, with a list of 16 tensors",
        sixteen,
        torch.ones(16, 4),
        declop=lambda *xs: Stack.apply(list(xs)),
        custom_op=lambda *xs: custom_stack(list(xs)),
        Function=lambda *xs: StackFunction.apply(*xs),
    )
    yield both_passes(
        "the same, in place",
        (x, y),
        weight,
        declop=lambda x, y: Accumulate.apply(x.clone(), y),
        Function=lambda x, y: AccumulateFunction.apply(x.clone(), y),
    )
