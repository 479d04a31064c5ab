"""The cost of choosing a kernel. Every contestant adds tensors of four elements."""

import contextlib

import torch
from torch import Tensor

import declop
from declop import Op

from . import floors
from .calls import custom_add, plain_add
from .report import line
from .timing import Row, interleaved, sides


class Plain(Op, namespace="bench_kernels"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)


class Declared(Plain):
    @declop.kernel("cpu", requires="torch", dtypes=torch.float32, contiguous=True, deterministic=False)
    def fast(self, x, y):
        return torch.add(x, y)


class TwoKernels(Plain):
    def cpu(self, x, y):
        return torch.add(x, y)

    @declop.kernel("cpu", priority=-1)
    def spare(self, x, y):
        return torch.add(x, y)


class Tuned(TwoKernels):
    pass


class Allocates(Plain):
    def cpu(self, x, y):
        return torch.add(x, y, out=torch.empty_like(x))


class Fills(Plain):
    def cpu(self, x, y, *, out):
        torch.add(x, y, out=out)


class OneBackward(Plain):
    def backward_cpu(self, grad, x, y):
        return grad * y, grad * x


class TwoBackwards(OneBackward):
    @declop.kernel("cpu", backward=True, priority=1, dtypes=torch.float32, contiguous=True)
    def fast_backward(self, grad, x, y):
        return grad * y, grad * x


def tuning():
    entry = {"op": "bench_kernels::tuned", "arguments": {"x": {"dtype": "float32", "shape": ["1..16"]}}}
    backward = {"op": "bench_kernels::two_backwards", "backward": "backward_cpu"}
    return declop.Tuning([entry | {"kernel": "spare"}, backward])


def rows():
    x, y, buffer = (torch.ones(4) for _ in range(3))
    floor, target = floors.chosen_by_thread(plain_add, x, y), {"custom_op": 0.4}
    peers = sides(x, y, declop=TwoKernels(), custom_op=custom_add, floor=floor)
    yield Row("inside `use`", peers, target, lambda: declop.use(TwoKernels, "spare"))
    yield Row("inside `prefer`", peers, target, lambda: declop.prefer("spare"))
    yield Row("a kernel with `out`", sides(x, y, declop=Fills(), by_hand=Allocates(), custom_op=custom_add), {})
    yield Row("`into`", sides(x, y, declop=declop.into(buffer, Fills()), custom_op=custom_add), {})

    a, b = (torch.ones(4, requires_grad=True) for _ in range(2))
    steps = {
        name: lambda op=op: torch.autograd.grad(op(a, b), (a, b), x)
        for name, op in {"declop": TwoBackwards(), "one kernel": OneBackward()}.items()
    }
    yield Row("forward and backward, two backward kernels", steps, {}, calls=20)
    yield Row("the same, tuned", steps, {}, tuning, calls=20)


def extra_costs(rounds):
    """What a feature adds to a call of an op that has none of it, as a share of one `torch.add`."""
    x, y = torch.ones(4), torch.ones(4)
    for work, op, context, target in [
        ("four declarations that are met", Declared(), contextlib.nullcontext, "0.3"),
        ("a tuned look-up", Tuned(), tuning, "0.5"),
    ]:
        contestants = sides(x, y, declop=op, plain=Plain(), add=torch.add, nothing=lambda x, y: None)
        with context():
            times = interleaved(contestants, rounds)
        share = times.over_rounds(lambda each: (each["declop"] - each["plain"]) / (each["add"] - each["nothing"]))
        line(work, f"{times.typical('declop'):.1f} µs", f"+ {share:.2f} `torch.add`", target)
