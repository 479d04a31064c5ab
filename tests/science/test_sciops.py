"""The example library on SciPy, against the same mathematics in plain PyTorch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import func
from torch.autograd import gradcheck
from torch.testing import assert_close

import declop

from .. import examples  # noqa: F401 (it puts examples/ on the path)

pytest.importorskip("scipy")
sciops = pytest.importorskip("sciops")

ORDERS = torch.arange(3)
NUMERATOR, DENOMINATOR = (0.3, 0.2), (1.0, -0.5)


def bessel(x):
    """By Bessel's integral, for which the midpoint rule converges very fast."""
    angles = (torch.arange(32, dtype=torch.float64) + 0.5) * math.pi / 32
    return (ORDERS[:, None] * angles - x[..., None] * angles.sin()).cos().mean(-1)


def filtered(x):
    ys = [NUMERATOR[0] * x[0]]
    for now, before in zip(x[1:], x):
        ys.append(NUMERATOR[0] * now + NUMERATOR[1] * before - DENOMINATOR[1] * ys[-1])
    return torch.stack(ys)


def kepler(mean, eccentricity):
    """Autograd follows Newton's steps, which converge in their derivatives too."""
    root = mean
    for _ in range(7):
        root = root - (root - eccentricity * root.sin() - mean) / (1 - eccentricity * root.cos())
    return root


INDICES = torch.tensor([[0, 0, 1, 2, 2], [0, 1, 1, 0, 2]])


def system(p):
    """The diagonal dominates, and the matrix is not symmetric."""
    return INDICES, p[:5] + 2 * (INDICES[0] == INDICES[1]), p[5:]


def dense_solve(indices, values, b):
    return torch.linalg.solve(values.new_zeros(3, 3).index_put(tuple(indices), values), b)


class Example(NamedTuple):
    """Both functions take a vector of 8 numbers between 0 and 1."""

    ours: Callable
    plain: Callable


EXAMPLES = {
    "BesselJ": Example(lambda p: sciops.BesselJ.apply(ORDERS, 4 * p[:, None]), lambda p: bessel(4 * p[:, None])),
    "LinearFilter": Example(sciops.LinearFilter(numerator=NUMERATOR, denominator=DENOMINATOR), filtered),
    "SparseSolve": Example(lambda p: sciops.SparseSolve.apply(*system(p)), lambda p: dense_solve(*system(p))),
    "Kepler": Example(
        lambda p: sciops.Kepler.apply(4 * p[:6].view(3, 2), p[6:] / 2),
        lambda p: kepler(4 * p[:6].view(3, 2), p[6:] / 2),
    ),
}
each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def point(*batch):
    return torch.rand(*batch, 8, dtype=torch.float64)


def loss(function):
    return lambda p: (function(p) - 0.25).square().sum()


@pytest.mark.parametrize("name", EXAMPLES)
def test_check(name):
    report = declop.testing.check(getattr(sciops, name), skip=["values", "sizes"])  # those two take the longest
    assert {"fake", "backward", "jvp", "vmap", "compile"} <= set(report.passed)
    assert "backward: second order" not in report.skipped


@each_example
def test_values_and_gradcheck(example):
    p = point().requires_grad_()
    assert_close(example.ours(p), example.plain(p))
    assert_close(example.ours(p.float()), example.plain(p).float())
    assert gradcheck(example.ours, p, check_forward_ad=True, check_batched_grad=True, fast_mode=True)


@each_example
def test_hessian(example):
    p = point()
    expected = torch.autograd.functional.hessian(loss(example.plain), p)
    assert_close(func.hessian(loss(example.ours))(p), expected)
    assert_close(torch.autograd.functional.hessian(loss(example.ours), p), expected)


@each_example
def test_vmap(example):
    batch = point(3).requires_grad_()
    results = func.vmap(example.ours)(batch)
    expected = torch.stack([example.plain(p) for p in batch])
    (grads,) = torch.autograd.grad((expected - 0.25).square().sum(), batch)
    assert_close(results, expected)
    assert_close(torch.autograd.grad((results - 0.25).square().sum(), batch)[0], grads)
    assert_close(func.vmap(func.grad(loss(example.ours)))(batch), grads)


@each_example
def test_compiled_training(example):
    start = point()

    def train(function):
        p = start.clone().requires_grad_()
        for _ in range(4):
            p = (p - 0.01 * torch.autograd.grad(function(p), p)[0]).detach().requires_grad_()
        return p

    trained = train(torch.compile(loss(example.ours), backend="aot_eager", fullgraph=True))
    assert_close(trained, train(loss(example.plain)))
    assert loss(example.plain)(trained) < loss(example.plain)(start)


def test_a_batch_of_bessel_functions_is_one_call(monkeypatch):
    special, shapes = sciops.special.scipy.special, []
    monkeypatch.setattr(special, "jv", lambda order, x, jv=special.jv: shapes.append(x.shape) or jv(order, x))
    x = torch.rand(5000, dtype=torch.float64)
    assert_close(func.vmap(sciops.BesselJ.apply, (None, 0))(ORDERS[1], x), bessel(x[:, None])[:, 1])
    assert shapes == [(5000,)]


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: lambda p: torch.autograd.grad(f(p).sum(), p)[0],
        lambda f: lambda p: torch.autograd.grad(torch.compile(f, backend="aot_eager", fullgraph=True)(p).sum(), p)[0],
        func.jacrev,
    ],
    ids=["eager", "compiled", "jacrev"],
)
def test_a_sparse_solve_factorises_once(differentiate, monkeypatch):
    example, splu, matrices = EXAMPLES["SparseSolve"], sciops.sparse.splu, []
    monkeypatch.setattr(sciops.sparse, "splu", lambda matrix: matrices.append(matrix) or splu(matrix))
    p, ours = point().requires_grad_(), differentiate(example.ours)
    for step in range(1, 4):
        found = ours(p)
        assert len(matrices) == step
    jacobian = func.jacrev(example.plain)(p)
    assert_close(found, jacobian if found.dim() == 2 else jacobian.sum(0))


@pytest.mark.parametrize("b", [torch.ones(3, 5), torch.ones(3, dtype=torch.float64)])
def test_a_sparse_solve_refuses_what_its_backward_cannot_take(b):
    with pytest.raises(RuntimeError, match="b must be a vector with the dtype of values"):
        sciops.SparseSolve.apply(INDICES, torch.ones(5), b)


def test_complex_arguments():
    z = torch.rand(8, dtype=torch.complex128, requires_grad=True)
    for example in (EXAMPLES["BesselJ"], EXAMPLES["LinearFilter"], EXAMPLES["SparseSolve"]):
        assert_close(example.ours(z), example.plain(z))
        assert gradcheck(example.ours, z, check_forward_ad=True, fast_mode=True)
