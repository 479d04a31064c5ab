"""The cost of a call that needs no gradient. Every contestant runs the same kernel on tensors of four elements."""

import dataclasses
import enum
import functools

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils._python_dispatch import TorchDispatchMode

import declop
from declop import Mut, Op

from . import floors
from .timing import Row, sides


class Add(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def plain_add(x, y):
    return torch.add(x, y)


library = torch.library.Library("peer", "FRAGMENT")
library.define("raw_add(Tensor x, Tensor y) -> Tensor")
library.impl("raw_add", plain_add, "CPU")
raw_add = torch.ops.peer.raw_add.default


@custom_op("peer::add", mutates_args=())
def custom_add(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y)


custom_add.register_fake(lambda x, y: torch.empty_like(x))
custom_add.register_autograd(lambda ctx, grad: (grad, grad))


class CastAdd(Add, autocast="lower"):
    pass


@custom_op("peer::cast_add", mutates_args=())
def custom_cast_add(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y)


custom_cast_add.register_autocast("cpu", torch.bfloat16)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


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


def rows():
    x, y, v = (torch.ones(4) for _ in range(3))
    peers = {"declop": Add(), "raw": raw_add, "custom_op": custom_add}
    no_gradient = {"raw": 0.75, "custom_op": 0.3}
    least = floors.calls(plain_add, x, y)
    yield Row("two tensors, no gradient", sides(x, y, **peers, plain=plain_add, **least), no_gradient)
    yield Row("the same, with `apply`", {**sides(x, y, **peers), "declop": lambda: Add.apply(x, y)}, no_gradient)
    yield Row(
        "12 arguments, with defaults and keywords",
        {
            name: lambda f=f: f(x, y, v, None, 0.5, causal=True, splits=2)
            for name, f in {"declop": Wide(), "custom_op": custom_wide}.items()
        },
        {"custom_op": 0.4},
    )
    sixteen = [torch.ones(4) for _ in range(16)]
    yield Row("a list of 16 tensors", sides(sixteen, declop=Many(), custom_op=custom_many), {"custom_op": 0.4})
    yield Row("a mutating op", sides(v, y, declop=AddInto(), custom_op=custom_add_into), {"custom_op": 0.4})
    yield Row(
        "an Enum, a tuple and a dataclass",
        sides(x, y, Mode.EXACT, (3, 4), Config(0.5, 8), declop=Rich(), custom_op=custom_rich),
        {"custom_op": 0.5},
    )
    yield Row("under `inference_mode`", sides(x, y, **peers), {}, torch.inference_mode)
    autocast = functools.partial(torch.autocast, "cpu")
    yield Row("under autocast", sides(x, y, **peers), {}, autocast)
    yield Row("under autocast, which casts", sides(x, y, declop=CastAdd(), custom_op=custom_cast_add), {}, autocast)
    p, q = torch.nn.Parameter(x.clone()), torch.nn.Parameter(y.clone())
    yield Row("with `Parameter`s, under `no_grad`", sides(p, q, **peers), {}, torch.no_grad)
    pairs = [(x, y), (torch.ones(2, 2), torch.ones(2, 2)), (x.double(), y.double())]
    yield Row(
        "three calls, in alternating ranks and dtypes",
        {name: lambda f=f: [f(*pair) for pair in pairs] for name, f in peers.items()},
        {},
    )
    yield Row("under a dispatch mode", sides(x, y, **peers), {}, Passing, calls=20)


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
