"""A `backward` whose gradients have no true history gives no higher derivative of zero."""

import pytest
import torch
from torch import Tensor
from torch.autograd.functional import hessian
from torch.testing import assert_close

from declop import MissingRuleError, Op

from .tools import every_path, grad, leaf


def by_autograd(grad, x, **keywords):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, grad, **keywords)[0]


def by_accumulation(grad, x):
    with torch.enable_grad():
        x = x.data.requires_grad_()
        x.sin().backward(grad)
    return x.grad


LOSING = {
    "autograd.grad": by_autograd,
    "create_graph on a detached tensor": lambda grad, x: by_autograd(grad, x, create_graph=True),
    "Tensor.backward": by_accumulation,
    "no_grad": torch.no_grad()(lambda grad, x: grad * x.cos()),
    "no_grad and a broadcast": torch.no_grad()(lambda grad, x: (grad * x.cos() / 2).expand(2, -1)),
}


def sine_with(rule, **keywords):
    class Sine(Op, **keywords):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

        def backward(self, grad, x):
            return rule(grad, x)

    return Sine.apply


@every_path
@pytest.mark.parametrize("rule", LOSING)
@pytest.mark.parametrize("loss", [torch.sum, lambda y: (y * y).sum()], ids=["sum", "squares"])
def test_forward_stands_in(path, rule, loss):
    op, x = sine_with(LOSING[rule]), leaf()
    with path():
        for _ in range(2):
            assert_close(hessian(lambda x: loss(op(x)), x), hessian(lambda x: loss(x.sin()), x))


@every_path
@pytest.mark.parametrize("rule", LOSING)
def test_a_surrogate_has_only_the_first_derivative(path, rule):
    op, x = sine_with(LOSING[rule], surrogate=True), leaf()
    with path():
        first = grad(op(x), x, create_graph=True)
        assert_close(first, x.cos())
        with pytest.raises(MissingRuleError, match="has no higher derivative"):
            grad(first, x)


@every_path
def test_one_branch_may_lose_it(path):
    op = sine_with(lambda grad, x: grad * x.cos() if x[0] > 0 else by_autograd(grad, x))
    with path():
        for x in leaf(1.0), leaf(2.0), leaf(-1.0):
            assert_close(grad(grad(op(x), x, create_graph=True), x), -x.sin())


def with_mask(grad, x):
    with torch.no_grad():
        mask = (x > 0).to(x.dtype)
    return grad * mask * x.cos()


def with_own_history(grad, x):
    with torch.enable_grad():
        return torch.autograd.grad(x.sin(), x, grad, create_graph=True)[0]


@every_path
@pytest.mark.parametrize("rule", [with_mask, with_own_history, lambda grad, x: torch.func.vjp(torch.sin, x)[1](grad)])
def test_a_rule_that_keeps_it_is_differentiated(path, rule):
    op, x = sine_with(rule, surrogate=True), leaf()
    with path():
        assert_close(grad(grad(op(x), x, create_graph=True), x), -x.sin())


@pytest.mark.parametrize("seed", [1245, 1389, 1478])
@pytest.mark.parametrize("is_detached", [True, False], ids=["detach", "no_grad"])
def test_forward_mode_where_one_inner_product_hides_the_loss(seed, is_detached):
    class Product(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * y

        def backward(self, grad, x, y):
            with torch.set_grad_enabled(is_detached):
                grad = grad.detach() if is_detached else grad
                return grad * y, grad * x

    x, y = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(seed)).double()
    assert_close(torch.func.jvp(Product.apply, (x, y), (y, x))[1], x * x + y * y)
