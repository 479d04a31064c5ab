"""Ops that the tests of this folder share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from declop import HigherOrderOp

Function = Callable[..., Tensor]


class Base(HigherOrderOp, namespace="higher"):
    pass


class Repeat(Base):
    times: int = 2

    def forward(self, fn: Function, x: Tensor) -> Tensor:
        for _ in range(self.times):
            x = fn(x)
        return x


class Call(Base):
    def forward(self, fn, *operands: Tensor) -> Tensor:
        return fn(*operands)


class Scan(Base):
    """Calls its function on other shapes than the operands', and gets a pair back."""

    def forward(self, fn: Callable[..., tuple[Tensor, Tensor]], carry: Tensor, xs: Tensor) -> tuple[Tensor, Tensor]:
        ys = []
        for x in xs.unbind():
            carry, y = fn(carry, x=x)
            ys.append(y)
        return carry, torch.stack(ys)


class Halves(Base):
    def forward(self, fn: Function, x: Tensor) -> Tensor:
        cut = x.shape[0] // 2
        return torch.cat([fn(x[:cut]), fn(x)])


class Tripled(Base):
    """Its backward is three times too large, so that a test can tell who gave a gradient."""

    def forward(self, fn: Function, x: Tensor) -> Tensor:
        return fn(x)

    def backward(self, grad: Tensor, fn: Function, x: Tensor) -> Tensor:
        return 3 * torch.func.vjp(fn, x)[1](grad)[0]


class OnCpu(Base):
    """Its kernel cannot be traced, and adds 100, so that a test can tell that it ran."""

    def forward(self, fn: Function, x: Tensor) -> Tensor:
        return fn(x)

    def cpu(self, fn, x):
        return torch.from_numpy(np.add(fn(x).numpy(), 100))


class Model(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.linear = op, nn.Linear(3, 3)
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x):
        doubled = self.linear.bias * 2
        return self.op(lambda t: self.linear(t).sin() * doubled + self.shift, x)


ORACLES = {
    "derived": (Repeat(times=3), lambda fn, x: fn(fn(fn(x)))),
    "written": (Tripled(), lambda fn, x: fn(x.detach() + 3 * (x - x.detach()))),
    "kernel": (OnCpu(), lambda fn, x: fn(x) + 100),
    "shapes": (Halves(), lambda fn, x: torch.cat([fn(x[: len(x) // 2]), fn(x)])),
}
"""Each op, and the same in plain torch."""


def pair(name):
    model, reference = map(Model, ORACLES[name])
    reference.load_state_dict(model.state_dict())
    return model, reference


def assert_trains_alike(model, reference, rows=4):
    x, found = torch.randn(rows, 3, requires_grad=True), []
    for each in (model, reference):
        result = each(x)
        parameters = [parameter for _, parameter in sorted(each.named_parameters())]
        found.append([result, *torch.autograd.grad(result.cos().sum(), [x, *parameters])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def nodes_of(graph_module, name):
    return [node for node in graph_module.graph.nodes if str(node.target) == f"higher__{name}"]
