"""Work that declop could do sample by sample, or twice, beside code that does it once."""

import sys
from pathlib import Path

import numpy as np
import scipy.special
import torch
from torch import Tensor, func
from torch.autograd import Function

from declop import Op

from .timing import Row, sides

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from sciops import BesselJ

BATCH = 512


def gate(x, weight):
    return torch.tanh(x * weight)


def gate_backward(grad, x, weight, result):
    inner = grad * (1 - result * result)
    return inner * weight, inner * x


class Gate(Op, namespace="bench"):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return gate(x, weight)

    def backward(self, grad, x, weight, result):
        return gate_backward(grad, x, weight, result)


class GateFunction(Function):
    generate_vmap_rule = True
    forward = staticmethod(gate)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, grad):
        return gate_backward(grad, *ctx.saved_tensors)


def gate_backward_in_numpy(*tensors):
    return tuple(map(torch.from_numpy, gate_backward(*(tensor.detach().numpy() for tensor in tensors))))


class GateBackwardFunction(Function):
    forward = staticmethod(gate_backward_in_numpy)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def vmap(info, in_dims, *tensors):
        return GateBackwardFunction.apply(*tensors), (0, 0)  # Each batch is in front here, and the rest broadcasts.


class GateKernelFunction(GateFunction):
    """What `GateKernels` takes without declop: a second Function, so that the backward kernel gets plain tensors."""

    @staticmethod
    def backward(ctx, grad):
        return GateBackwardFunction.apply(grad, *ctx.saved_tensors)


class GateKernels(Op, namespace="bench", gufunc="(n),(n)->(n)"):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return gate(x, weight)

    def backward_cpu(self, grad, x, weight, result):
        return gate_backward_in_numpy(grad, x, weight, result)


GATES = {"declop": GateKernels.apply, "Function": GateKernelFunction.apply, "plain torch": gate}


class NumPyTotal(Op, namespace="bench"):
    """If only the first result is used, a gradient is missing, and declop must show that NumPy has not lost it."""

    def forward(self, xs: list[Tensor]) -> tuple[Tensor, Tensor]:
        return torch.stack(xs[1:]).sum(0) * np.size(xs[0].detach().numpy()), 2 * xs[0]


def block(x, up, down):
    hidden = torch.nn.functional.layer_norm(x, x.shape[-1:])
    return x + torch.nn.functional.gelu(hidden @ up) @ down


class Block(Op, namespace="bench", recompute=False):
    def forward(self, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return block(x, up, down)


def _vmap_then_backward(width):
    inputs = torch.randn(BATCH, width, requires_grad=True), torch.randn(width, requires_grad=True)

    def step(function):
        return lambda: torch.autograd.grad(func.vmap(function, (0, None))(*inputs).sum(), inputs)

    contestants = {"declop": step(Gate()), "Function": step(GateFunction.apply)}
    return Row(f"`vmap`, then `.backward()`, on {BATCH} x {width}", contestants, {"Function": 1.5}, calls=5)


def _through_backward_kernel(width):
    x, weight = torch.randn(BATCH, width), torch.randn(width)

    def per_sample(function):
        return func.vmap(func.grad(lambda x, weight: function(x, weight).pow(2).sum(), 1), (0, None))

    contestants = sides(x, weight, **{name: per_sample(function) for name, function in GATES.items()})
    work = f"per-sample gradients through a backward kernel with `gufunc=`, on {BATCH} x {width}"
    return Row(work, contestants, {"plain torch": 3}, calls=5)


def _jacobian():
    functions = {name: func.jacrev(function) for name, function in GATES.items()}
    work = f"`jacrev` through a backward kernel with `gufunc=`, of {BATCH} results"
    return Row(work, sides(torch.randn(BATCH), torch.randn(BATCH), **functions), {"plain torch": 3}, calls=5)


def _special_function():
    functions = {
        "declop": func.vmap(BesselJ.apply, (None, 0)),
        "one direct call": BesselJ.apply,
        "SciPy alone": lambda order, x: torch.from_numpy(scipy.special.jv(order.numpy(), x.numpy())),
    }
    arguments = torch.tensor(2.0, dtype=torch.float64), torch.rand(5000, dtype=torch.float64)
    work = "`vmap` of a special function with `gufunc=`, on 5,000 elements"
    return Row(work, sides(*arguments, **functions), {"one direct call": 3}, calls=5)


def _long_list():
    def step(count):
        xs = [torch.ones(4, requires_grad=True) for _ in range(count)]
        return lambda: torch.autograd.grad(NumPyTotal.apply(xs)[0].sum(), xs, allow_unused=True)[1]

    contestants = {"declop": step(3000), "a list of 300": step(300)}
    work = "derived backward of a list of 3,000 tensors, when `forward` touches NumPy"
    return Row(work, contestants, {"a list of 300": 12}, calls=1)


def _without_recompute(tokens, width):
    shapes = (tokens, width), (width, 4 * width), (4 * width, width)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def step(function):
        return torch.autograd.grad(function(*inputs).sum(), inputs)

    contestants = {"declop": lambda: step(Block.apply), "plain torch": lambda: step(block)}
    work = f"forward and backward of an MLP block with `recompute=False`, on {tokens} x {width}"
    return Row(work, contestants, {"plain torch": 1.05}, calls=3)


def rows():
    yield _vmap_then_backward(16)
    yield _vmap_then_backward(1024)
    yield _through_backward_kernel(16)
    yield _through_backward_kernel(256)
    yield _jacobian()
    yield _special_function()
    yield _long_list()
    yield _without_recompute(64, 128)
    yield _without_recompute(256, 256)
