"""A backward pass that runs inside a checkpoint, under saved-tensor hooks, or in inference mode."""

import contextlib

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from declop import HigherOrderOp, Op

from .tools import leaf


def plain(x, w):
    return (x * w).sin() * w


def derived():
    class Derived(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w)

    return Derived.apply


def opaque():
    class Opaque(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w)

        def backward(self, grad, x, w):
            return tuple(torch.from_numpy(each.detach().numpy()) for each in func.vjp(plain, x, w)[1](grad))

    return Opaque.apply


def jvp_alone():
    class JvpAlone(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w)

        def jvp(self, tangents, x, w):
            return (x * w).cos() * w * (tangents.x * w + x * tangents.w) + (x * w).sin() * tangents.w

    return JvpAlone.apply


def higher_order():
    class Calls(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return func.vjp(fn, x)[1](grad)[0]

    return lambda x, w: Calls.apply(lambda t: plain(t, w), x)


def gradients(op, create_graph, around_block, around_backward):
    def block(x, w):
        (force,) = torch.autograd.grad(op(x, w).pow(2).sum(), x, create_graph=create_graph)
        return (force * x * w).sin() + op(x, w)

    x, w = leaf(0.3, -0.6, 0.9), leaf(1.5, 0.5, -1.0)
    loss = around_block(block, x, w).sum()
    with around_backward():
        loss.backward()
    return x.grad, w.grad


SETTINGS = {
    "checkpoint": (lambda block, *args: checkpoint(block, *args, use_reentrant=False), contextlib.nullcontext),
    "hooks": (lambda block, *args: block(*args), torch.autograd.graph.save_on_cpu),
    "inference mode": (lambda block, *args: block(*args), torch.inference_mode),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("define", [derived, opaque, jvp_alone, higher_order])
def test_every_step_has_the_gradients_of_plain_code(define, create_graph, setting):
    op, expected = define(), gradients(plain, create_graph, *SETTINGS[setting])
    for _ in range(6):  # Other checks are due on each of the first few.
        assert_close(gradients(op, create_graph, *SETTINGS[setting]), expected)
