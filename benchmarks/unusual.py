"""The cost of calls that are off the beaten path: less common types, a default device, and many forms of call."""

import functools
import itertools

import torch
from torch import Tensor
from torch.library import custom_op

from declop import Mut, Op, WithResiduals

from . import floors
from .calls import Add, custom_add, plain_add
from .gradients import both_passes
from .timing import Row, sides


class DictMul(Op, namespace="bench"):
    def forward(self, factors: dict[str, Tensor]) -> Tensor:
        return torch.mul(factors["x"], factors["y"])

    def backward(self, grad: Tensor, factors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"x": grad * factors["y"], "y": grad * factors["x"]}


@custom_op("peer::dict_mul", mutates_args=())
def custom_values_mul(values: list[Tensor]) -> Tensor:
    return torch.mul(values[0], values[1])


custom_values_mul.register_autograd(
    lambda ctx, grad: [grad * factor for factor in reversed(ctx.saved_tensors)],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
)


class AddToEach(Op, namespace="bench"):
    def forward(self, xs: Mut[list[Tensor]], y: Tensor) -> None:
        xs[0].add_(y)
        xs[1].add_(y)

    def backward(self, grad_xs: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        return grad_xs, grad_xs[0] + grad_xs[1]


@custom_op("peer::add_to_each", mutates_args=())  # A custom_op that writes cannot have a gradient.
def custom_add_to_each(xs: list[Tensor], y: Tensor) -> list[Tensor]:
    return [xs[0].add(y), xs[1].add(y)]


custom_add_to_each.register_autograd(lambda ctx, grads: (grads, grads[0] + grads[1]))


def add_to_each(x, y):
    AddToEach.apply(xs := [x.clone(), x.clone()], y)
    return xs[0] + xs[1]


def add_to_each_by_peer(x, y):
    xs = custom_add_to_each([x.clone(), x.clone()], y)
    return xs[0] + xs[1]


class Square(Op, namespace="bench"):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x * x, x + x)

    def backward(self, grad: Tensor, residuals: Mut[Tensor]) -> Tensor:
        return residuals.mul_(grad)


@custom_op("peer::square", mutates_args=())
def custom_square(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * x, x + x


custom_square.register_autograd(
    lambda ctx, grad, _: ctx.saved_tensors[0].mul_(grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def rows():
    x, y = (torch.ones(4, requires_grad=True) for _ in range(2))
    passes = functools.partial(both_passes, weight=torch.ones(4), targets={"custom_op": 1.0})
    yield passes(
        "forward and backward, with a dict",
        (x, y),
        declop=lambda x, y: DictMul.apply({"x": x, "y": y}),
        custom_op=lambda x, y: custom_values_mul([x, y]),
    )
    yield passes("the same, with a `Mut` list", (x, y), declop=add_to_each, custom_op=add_to_each_by_peer)
    yield passes("the same, with `Mut` residuals", (x,), declop=Square(), custom_op=lambda x: custom_square(x)[0])

    peers, target = {"declop": Add(), "custom_op": custom_add}, {"custom_op": 0.4}
    default_device = functools.partial(torch.device, "cpu")
    yield Row("a call under a default device", sides(x.detach(), y.detach(), **peers), target, default_device)
    forms = itertools.product((torch.float32, torch.float64, torch.int32, torch.int64), range(1, 7))
    pairs = [[torch.ones([1] * rank, dtype=dtype) for _ in range(2)] for dtype, rank in forms]
    for pair in pairs[:8]:
        Add.apply(*pair)
    yield Row("a call in a ninth form", sides(*pairs[8], **peers), target)
    contestants = {**peers, "floor": floors.many_forms(plain_add, pairs)}
    calls = {name: lambda f=f: [f(*pair) for pair in pairs] for name, f in contestants.items()}
    yield Row("24 calls, each with another rank or dtype", calls, target, calls=5)
