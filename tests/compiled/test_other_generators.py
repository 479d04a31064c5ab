"""A draw from Python's or NumPy's generators never becomes a constant of a graph."""

import random

import numpy as np
import pytest
import torch
from torch import Tensor

from declop import MissingRuleError, Op

from ..gradients.tools import compiled

PRIVATE, NUMPY = random.Random(0), np.random.default_rng(0)
DRAWS = pytest.mark.parametrize(
    "draw", [lambda: random.random(), random.random, lambda: PRIVATE.random(), lambda: np.random.rand(), NUMPY.random]
)


def ones():
    return torch.ones(2, requires_grad=True)


@DRAWS
def test_a_random_op_draws_on_every_call(draw):
    class Noise(Op, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * draw()

    step = compiled(Noise.apply)
    assert not torch.equal(step(ones()), step(ones()))


@DRAWS
def test_a_backward_draws_on_every_call(draw):
    class NoisyGradient(Op, surrogate=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * draw()

    step, x = compiled(NoisyGradient.apply), ones()
    first, second = (torch.autograd.grad(step(x).sum(), x)[0] for _ in range(2))
    assert not torch.equal(first, second)


@DRAWS
def test_an_undeclared_draw_gets_no_derived_gradient(draw):
    class Noise(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * draw()

    with pytest.raises(MissingRuleError, match="random=True"):
        compiled(Noise.apply)(ones()).sum().backward()


def test_tracing_leaves_a_generator_as_it_was():
    generator = random.Random(1)

    class Noise(Op, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * generator.random()

    assert compiled(Noise.apply)(torch.ones((), dtype=torch.float64)).item() == random.Random(1).random()
