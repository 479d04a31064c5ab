"""A tour that checks itself: `python -m declop.demo`. It exits with an error if an op disagrees with PyTorch."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import declop
from declop import Op


class RMSNorm(Op, namespace="demo"):
    """Scale each row of x to unit root mean square. `forward` alone makes a whole op: the rest is derived."""

    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * weight


class SwiGLU(Op, namespace="demo", name="swiglu"):
    """silu(gate) * up, with a kernel for the CPU and a backward that saves only what it names."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * gate.sigmoid() * up

    def cpu(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate.sigmoid().mul_(gate).mul_(up)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        opening = gate.sigmoid()
        return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening


class Model(nn.Module):
    def __init__(self, norm: Callable[[Tensor, Tensor], Tensor], swiglu: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.norm, self.swiglu = norm, swiglu
        self.weight = nn.Parameter(torch.ones(8))
        self.gate, self.up, self.down = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x, self.weight)
        y: Tensor = self.down(self.swiglu(self.gate(x), self.up(x)))
        return y.squeeze(-1)


def train(model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def gradients(model: Callable[[Tensor], Tensor], x: Tensor) -> Sequence[Tensor]:
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x)


def compare(what: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    error = torch.stack([(a - e).abs().max() for a, e in zip(actual, expected, strict=True)]).max().item()
    if not error < 1e-4:
        sys.exit(f"MISMATCH in {what}: the ops and stock PyTorch differ by {error:.1e}.")
    print(f"   {what}: within {error:.1e} of stock PyTorch")


def main() -> None:
    torch.manual_seed(0)
    print("1. Two classes have become two operators.")
    for cls in (RMSNorm, SwiGLU):
        print(f"   {declop.info(cls).schema}")

    stock = Model(lambda x, w: nn.functional.rms_norm(x, [8], w, 1e-5), lambda g, u: nn.functional.silu(g) * u)
    ours = copy.deepcopy(stock)
    ours.norm, ours.swiglu = RMSNorm(eps=1e-5), SwiGLU()
    x = torch.randn(128, 8)
    y = (x[:, 0] * x[:, 1]).tanh()

    print("2. They train a model.")
    losses = list(train(ours, x, y))
    print(f"   the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}")
    compare(f"{len(losses)} losses", losses, list(train(stock, x, y)))

    print("3. They work under torch.func.")
    per_row = [torch.func.vmap(torch.func.grad(model))(x) for model in (ours, stock)]
    compare("vmap of grad", per_row[:1], per_row[1:])
    compare("hessian", [torch.func.hessian(ours)(x[0])], [torch.func.hessian(stock)(x[0])])

    print("4. They compile as one graph.")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")  # Inductor would need a C++ compiler.
    compare("gradients", gradients(compiled, x), gradients(stock, x))

    print("5. They export, each as one node.")
    program = torch.export.export(ours, (x,))
    nodes = [str(node.target) for node in program.graph.nodes if str(node.target).startswith("demo.")]
    if nodes != ["demo.rms_norm.default", "demo.swiglu.default"]:
        sys.exit(f"MISMATCH in the exported graph:\n{program.graph}")
    print(f"   {', '.join(nodes)}")
    compare("results", [program.module()(x)], [stock(x)])

    print("6. declop.testing.check tests what an op promises, and finds a planted mistake.")
    sample = torch.randn(3, 4), torch.randn(3, 4)
    declop.testing.check(SwiGLU, *sample)
    print("   SwiGLU passes")

    class Careless(SwiGLU):
        def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            return grad * up * gate.sigmoid(), grad * gate * gate.sigmoid()  # One term is missing.

    try:
        declop.testing.check(Careless, *sample)
    except declop.testing.CheckError as error:
        print(f"   Careless fails: {', '.join(error.failed)}")
    else:
        sys.exit("MISMATCH: the check passed a wrong backward.")


if __name__ == "__main__":
    main()
