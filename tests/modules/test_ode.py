"""The neural ODE among the examples, against autograd through its steps and against a known solution."""

import pytest
import torch
from torch import func, nn
from torch.autograd import gradcheck
from torch.testing import assert_close

import declop
from benchmarks.copies import peak_bytes

from .. import examples  # noqa: F401 (it puts examples/ on the path)
from .support import Model, batch, mlp

pytest.importorskip("scipy")
NeuralODE = pytest.importorskip("sciops").NeuralODE


def test_check():
    report = declop.testing.check(NeuralODE, skip=["values", "sizes", "layouts"])  # those take the longest
    assert {"fake", "backward", "jvp", "vmap", "compile"} <= set(report.passed)


def test_a_linear_equation_gives_the_matrix_exponential():
    net, y = nn.Linear(3, 3, bias=False).double(), batch().requires_grad_()

    def with_gradients(result):
        return result, torch.autograd.grad(result.sin().sum(), [y, net.weight])

    expected = y @ torch.matrix_exp(2 * net.weight).T
    assert_close(with_gradients(NeuralODE(time=2.0, steps=128)(y, net)), with_gradients(expected))


def test_gradcheck():
    model = Model(NeuralODE(), mlp().double())
    parameters = {name: each.detach().requires_grad_() for name, each in model.named_parameters()}

    def solve(y, *tensors):
        return func.functional_call(model, dict(zip(parameters, tensors)), (y,))

    assert gradcheck(solve, (batch().requires_grad_(), *parameters.values()), fast_mode=True)


def test_memory_does_not_grow_with_the_steps():
    def peak(solve):
        def step():
            torch.autograd.grad(solve(y, net).sum(), net[0].weight)

        for _ in range(3):  # The first calls of an op are checked, and compiled code is compiled.
            step()
        return peak_bytes(step)

    net, y, ops = mlp(), torch.randn(256, 3), [NeuralODE(steps=steps) for steps in (2, 12)]
    compiled = [torch.compile(lambda y, net, op=op: op(y, net), backend="aot_eager", fullgraph=True) for op in ops]
    for few, many in (ops, compiled):
        assert peak(many) == peak(few) > y.nbytes
    few, many = (peak(op.forward) for op in ops)
    assert many > 4 * few


def test_compiled_training():
    def train(function, compiles):
        torch.manual_seed(0)
        model, y, losses = Model(function, mlp().double()), batch(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if compiles:
            model.compile(backend="aot_eager", fullgraph=True)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(model(y).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, list(model.parameters())

    losses, parameters = train(NeuralODE(), compiles=True)
    assert_close((losses, parameters), train(NeuralODE().forward, compiles=False))
    assert losses[-1] < losses[0]
