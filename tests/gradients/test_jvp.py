"""A written `jvp`: what it gets, and what it may return."""

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from declop import ContractError, MissingRuleError, Mut, NoGrad, Op

from . import uses
from .tools import numbers, through_numpy

FORWARD = [uses.jvp, uses.jacfwd, uses.dual_tensors, uses.linearize, uses.jacfwd_of_jacfwd, uses.backward_of_dual]


class Base(Op, namespace="gradient_jvp"):
    pass


class Many(Base):
    def forward(self, xs: list[Tensor], scale: NoGrad[Tensor]) -> tuple[list[Tensor], Tensor, NoGrad[Tensor]]:
        return [through_numpy(lambda x, scale: x * x * scale, x, scale) for x in xs], xs[0].argmax(), xs[0] + 1

    def backward(self, grad, xs, scale):
        return [part * 2 * x * scale for part, x in zip(grad[0], xs)]

    def jvp(self, tangents, xs, scale):
        return [tangent * 2 * x * scale for tangent, x in zip(tangents.xs, xs)], None


class Scale(Base):
    def forward(self, x: Mut[Tensor], w: Tensor) -> None:
        x.numpy()[...] *= w.numpy()

    def backward(self, grad_x, x, w):
        return grad_x * w, grad_x * x

    def jvp(self, tangents, x, w):
        return tangents.x * w + x * tangents.w


def scaled(x, w):
    y = x * w
    Scale.apply(y, w)
    return y


@pytest.mark.parametrize("use", FORWARD)
def test_lists_and_constant_results(use):
    x, w = torch.rand(2, 3, dtype=torch.float64)
    found = use(lambda x, w: sum(Many.apply([x, w], w)[0]), x, w)
    torch.testing.assert_close(found, use(lambda x, w: (x * x + w * w) * w.detach(), x, w))


@pytest.mark.parametrize("use", [use for use in FORWARD if use is not uses.linearize])
def test_the_tangent_of_a_written_argument(use):
    x, w = torch.rand(2, 3, dtype=torch.float64)
    torch.testing.assert_close(use(scaled, x, w), use(lambda x, w: x * w * w, x, w))


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda tangent: tangent[:2], ContractError, r"tangent of shape \(2,\) for the result"),
        (lambda tangent: (tangent, tangent), ContractError, "tuple of length 2 as the tangent"),
        (lambda tangent: through_numpy(lambda t: t, tangent), MissingRuleError, "jvp is not plain torch code"),
    ],
)
def test_a_wrong_jvp_is_refused(rule, error, message):
    class Wrong(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def jvp(self, tangents):
            return rule(tangents.x)

    with pytest.raises(error, match=message):
        func.jacfwd(Wrong.apply)(numbers(False))


def test_a_result_that_does_not_depend_on_the_tangent_gets_none():
    class Apart(Base):
        def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return x.sin(), y * 0

    def total(x):
        first, second = Apart.apply(x, torch.ones(3))
        return first + second.sqrt()

    x = torch.rand(3)
    torch.testing.assert_close(func.jacfwd(total)(x), x.cos().diag())


@pytest.mark.parametrize("view", [Tensor.t, lambda x: x[:1], lambda x: x.unfold(1, 2, 1)])
def test_functionalize_can_differentiate_a_tangent_with_other_strides_than_its_result(view):
    class Strided(Base):
        def forward(self, x: Tensor) -> Tensor:
            return view(x.square())

        def jvp(self, tangents, x):
            return view(2 * x * tangents.x).contiguous()

    x = torch.rand(2, 3, requires_grad=True)
    tangent = func.functionalize(lambda x: func.jvp(Strided.apply, (x,), (torch.ones(2, 3),))[1])(x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (tangent, view(2 * x))))


def test_a_checkpoint_may_recompute_after_forward_mode_has_ended():
    class Sine(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

    x = torch.rand(3, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3))  # In torch 2.11, a checkpoint takes no dual argument.
        y = checkpoint(lambda: Sine.apply(dual), use_reentrant=False)
        primal, tangent = forward_ad.unpack_dual(y)
    torch.testing.assert_close(torch.autograd.grad((primal + tangent).sum(), x)[0], x.cos() - x.sin())


def test_symbolic_sizes_and_a_tangent_with_other_strides_than_its_result():
    class Transposed(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x.square().t().contiguous()

        def jvp(self, tangents, x):
            return (2 * x * tangents.x).t()

    def tangent(x, direction):
        return func.jvp(Transposed.apply, (x,), (direction,))[1]

    x, direction = torch.rand(2, 3), torch.rand(2, 3)
    found = torch.compile(tangent, backend="aot_eager", dynamic=True, fullgraph=True)(x, direction)
    torch.testing.assert_close(found, (2 * x * direction).t())
