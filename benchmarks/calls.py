"""The cost of one call. Every contestant runs the same kernel on tensors of four elements."""

import dataclasses
import enum
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

import declop
from declop import Mut, Op

from . import floors


class Row(NamedTuple):
    work: str
    contestants: dict
    """By name. "declop" is held against the peers in `targets`."""
    targets: dict


class Add(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


class Mul(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.mul(x, y)

    def backward(self, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return grad * y, grad * x


def plain_add(x, y):
    return torch.add(x, y)


library = torch.library.Library("peer", "FRAGMENT")
library.define("raw_add(Tensor x, Tensor y) -> Tensor")
library.impl("raw_add", plain_add, "CPU")
raw_add = torch.ops.peer.raw_add.default


@custom_op("peer::add", mutates_args=())
def custom_add(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y)


@custom_op("peer::mul", mutates_args=())
def custom_mul(x: Tensor, y: Tensor) -> Tensor:
    return torch.mul(x, y)


def mul_backward(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * y, grad * x


custom_add.register_autograd(lambda ctx, grad: (grad, grad))
custom_mul.register_autograd(mul_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


class AddFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.add(x, y)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class MulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return torch.mul(x, y)

    backward = staticmethod(mul_backward)


def wide(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, scale: float = 1.0, causal: bool = False,
    left: int = -1, right: int = -1, *, cap: float = 0.0, splits: int = 1, exact: bool = False, mode: str = "auto",
) -> Tensor:  # fmt: skip
    return torch.add(q, k)


class Wide(Op, namespace="bench"):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, scale: float = 1.0, causal: bool = False,
        left: int = -1, right: int = -1, *, cap: float = 0.0, splits: int = 1, exact: bool = False, mode: str = "auto",
    ) -> Tensor:  # fmt: skip
        return torch.add(q, k)


custom_wide = custom_op("peer::wide", wide, mutates_args=())


class Many(Op, namespace="bench"):
    def forward(self, xs: list[Tensor]) -> Tensor:
        return torch.add(xs[0], xs[1])


@custom_op("peer::many", mutates_args=())
def custom_many(xs: list[Tensor]) -> Tensor:
    return torch.add(xs[0], xs[1])


class AddInto(Op, namespace="bench"):
    def forward(self, x: Mut[Tensor], y: Tensor) -> None:
        x.add_(y)


@custom_op("peer::add_into", mutates_args=("x",))
def custom_add_into(x: Tensor, y: Tensor) -> None:
    x.add_(y)


class Mode(enum.Enum):
    FAST = 0
    EXACT = 1


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    blocks: int


class Rich(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor, mode: Mode, window: tuple[int, int], config: Config) -> Tensor:
        return torch.add(x, y)


@custom_op("peer::rich", mutates_args=())
def custom_flat(x: Tensor, y: Tensor, mode: int, left: int, right: int, scale: float, blocks: int) -> Tensor:
    return torch.add(x, y)


def custom_rich(x, y, mode, window, config):
    return custom_flat(x, y, mode.value, window[0], window[1], config.scale, config.blocks)


def is_huge(op, x, y):
    return x.numel() > 1 << 20


def is_large(op, x, y):
    return x.numel() > 1 << 10


class Choosing(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    @declop.kernel("cpu", priority=2, when=is_huge)
    def huge(self, x, y):
        return torch.add(x, y)

    @declop.kernel("cpu", priority=1, when=is_large)
    def large(self, x, y):
        return torch.add(x, y)

    def cpu(self, x, y):
        return torch.add(x, y)


def _sides(*arguments, **functions):
    return {
        name.replace("_", " ").replace("custom op", "custom_op"): lambda f=f: f(*arguments)
        for name, f in functions.items()
    }


def rows():
    x, y = torch.ones(4), torch.ones(4)
    a, b = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    p, q = torch.nn.Parameter(x.clone()), torch.nn.Parameter(y.clone())
    add, mul, rich, wide_op, many, add_into = Add(), Mul(), Rich(), Wide(), Many(), AddInto()
    peers = {"declop": add, "raw_impl": raw_add, "custom_op": custom_add}
    no_gradient = {"raw impl": 0.75, "custom_op": 0.3}
    yield Row(
        "two tensors, no gradient",
        _sides(x, y, **peers, plain=plain_add, floor=floors.call(plain_add, x, y)),
        no_gradient,
    )
    yield Row(
        "the same, with `apply`",
        {**_sides(x, y, **peers), "declop": lambda: Add.apply(x, y)},
        no_gradient,
    )
    yield Row(
        "recording a gradient",
        _sides(
            a,
            b,
            declop=add,
            custom_op=custom_add,
            Function=AddFunction.apply,
            floor=floors.recording(plain_add, None, a, b),
        ),
        {"custom_op": 0.35, "Function": 1.0},
    )
    mul_floor = floors.recording(lambda x, y: torch.mul(x, y), lambda grad, x, y: (grad * y, grad * x), a, b)
    yield Row(
        "recording, with both tensors saved",
        _sides(a, b, declop=mul, custom_op=custom_mul, Function=MulFunction.apply, floor=mul_floor),
        {"custom_op": 0.35, "Function": 1.0},
    )
    functions = {"declop": mul, "custom_op": custom_mul, "Function": MulFunction.apply, "floor": mul_floor}
    yield Row(
        "forward and backward",
        {name: lambda f=f: torch.autograd.grad(f(a, b), (a, b), x) for name, f in functions.items()},
        {"Function": 1.0},
    )
    v = torch.ones(4)
    yield Row(
        "12 arguments, with defaults and keywords",
        {
            name: lambda f=f: f(x, y, v, None, 0.5, causal=True, splits=2)
            for name, f in {"declop": wide_op, "custom_op": custom_wide}.items()
        },
        {"custom_op": 0.4},
    )
    sixteen = [torch.ones(4) for _ in range(16)]
    yield Row("a list of 16 tensors", _sides(sixteen, declop=many, custom_op=custom_many), {"custom_op": 0.4})
    yield Row("a mutating op", _sides(v, y, declop=add_into, custom_op=custom_add_into), {"custom_op": 0.4})
    yield Row(
        "an Enum, a tuple and a dataclass",
        _sides(x, y, Mode.EXACT, (3, 4), Config(0.5, 8), declop=rich, custom_op=custom_rich),
        {"custom_op": 0.5},
    )
    contexts = {
        "under `inference_mode`": (torch.inference_mode, x, y),
        "under autocast": (functools.partial(torch.autocast, "cpu"), x, y),
        "with `Parameter`s, under `no_grad`": (torch.no_grad, p, q),
    }
    for work, (context, *tensors) in contexts.items():
        sides = _sides(*tensors, **peers)
        yield Row(work, {name: (side, context) for name, side in sides.items()}, dict.fromkeys(no_gradient))
    pairs = [(x, y), (torch.ones(2, 2), torch.ones(2, 2)), (x.double(), y.double())]
    yield Row(
        "three calls, in alternating ranks and dtypes",
        {
            name: lambda side=side: [side(*pair) for pair in pairs]
            for name, side in zip(_sides(**peers), peers.values())
        },
        dict.fromkeys(no_gradient),
    )
    yield Row(
        "through `torch.ops`",
        _sides(x, y, declop=torch.ops.bench.add.default, raw_impl=raw_add, custom_op=torch.ops.peer.add.default),
        {"custom_op": 0.65, "raw impl": None},
    )


def choosing():
    """The contestants from which the extra cost of `when` is worked out."""
    x, y, op, add = torch.ones(4), torch.ones(4), Choosing(), Add()
    return {
        "three kernels": lambda: op(x, y),
        "one kernel": lambda: add(x, y),
        "predicates": lambda: is_huge(op, x, y) or is_large(op, x, y),
        "torch.add": lambda: torch.add(x, y),
        "nothing": lambda: None,
    }
