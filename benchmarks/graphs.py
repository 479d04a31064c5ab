"""The cost of a call through `torch.ops`, which is how compiled and exported graphs call an op."""
# ruff: noqa: F821 (shapes are strings)

import torch
from jaxtyping import Float32
from torch import Tensor
from torch.library import custom_op

from declop import Op, WithResiduals

from . import calls
from .timing import Row, sides

LENGTH = 50
TARGET = {"custom_op": 0.65}


class Scaled(Op, namespace="bench"):
    scale: float = 1.0

    def forward(self, x: Tensor, y: Tensor, mode: calls.Mode) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(torch.add(x, y), torch.neg(x))


@custom_op("peer::scaled", mutates_args=())
def custom_scaled(x: Tensor, y: Tensor, mode: str, *, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    return torch.add(x, y), torch.neg(x)


class Annotated(Op, namespace="bench"):
    def forward(self, x: Float32[Tensor, "n"], y: Float32[Tensor, "n"]) -> Float32[Tensor, "n"]:
        return torch.add(x, y)


class Chain(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, y):
        for _ in range(LENGTH):
            x = self.op(x, y)
        return x


def _overloads(name):
    return {"declop": getattr(torch.ops.bench, name).default, "custom_op": getattr(torch.ops.peer, name).default}


def _compiled(work, targets, *arguments, **chains):
    torch.compiler.reset()
    compiled = {name: torch.compile(chain, fullgraph=True, dynamic=False) for name, chain in chains.items()}
    return Row(work, sides(*arguments, **compiled), targets, calls=4)


def rows():
    x, y = torch.ones(4), torch.ones(4)
    yield Row("`torch.ops.ns.name.default`", sides(x, y, **_overloads("add"), raw=calls.raw_add), TARGET)
    packets = {"declop": torch.ops.bench.add, "custom_op": torch.ops.peer.add, "raw": torch.ops.peer.raw_add}
    yield Row("`torch.ops.ns.name`", sides(x, y, **packets), TARGET)
    yield Row("a mutating op through `torch.ops`", sides(torch.ones(4), y, **_overloads("add_into")), TARGET)
    yield Row(
        "a field, an Enum and residuals through `torch.ops`",
        {name: lambda f=f: f(x, y, "EXACT", scale=2.0) for name, f in _overloads("scaled").items()},
        TARGET,
    )
    chains = {"declop": Chain(calls.Add()), "custom_op": Chain(calls.custom_add)}
    yield _compiled(f"{LENGTH} calls in a compiled graph", TARGET, x, y, **chains)
    audited = chains | {"declop": Chain(Annotated())}
    yield _compiled("the same, with a fake from shape annotations", TARGET, x, y, **audited)
    yield _compiled("the same, with a transposed result", TARGET, torch.ones(2, 2).T, torch.ones(2, 2).T, **chains)
    exported = {name: torch.export.export(chain, (x, y)).module() for name, chain in chains.items()}
    yield Row(f"{LENGTH} calls in an exported graph", sides(x, y, **exported), TARGET, calls=4)
