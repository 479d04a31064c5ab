"""Nested levels of autograd. A tensor that only one of them follows looks like a constant to the other."""

import warnings

import pytest
import torch
from torch import Tensor, func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import declop
from declop import DeclopWarning, Mut, Op, WithResiduals


def by_dual(function, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(y, y.cos()))).tangent


def by_backward(function, y):
    y = y.clone().requires_grad_()
    return torch.autograd.grad(function(y).sin().sum(), y)[0]


OUTER = {
    "jvp": lambda function, y: func.jvp(function, (y,), (y.cos(),))[1],
    "dual": by_dual,
    "grad": lambda function, y: func.grad(lambda y: function(y).sin().sum())(y),
    "backward": by_backward,
    "grad(dual)": lambda function, y: func.grad(lambda scale: (by_dual(function, y) * scale).sum())(torch.ones_like(y)),
}
INNER = {
    "nothing": lambda function, x: function(x),
    "vjp": lambda function, x: func.vjp(function, x)[0],
    "jvp": lambda function, x: func.jvp(function, (x,), (x,))[0],
    "vmap(vjp)": lambda function, x: func.vmap(lambda x: func.vjp(function, x)[0])(x[None])[0],
    "vjp(vmap)": lambda function, x: func.vjp(func.vmap(function), x[None])[0][0],
}
KEYWORDS = [{}, {"random": True}, {"effects": True}, {"recompute": False}]


@pytest.fixture(params=[(a, b) for a in OUTER for b in INNER if not ("dual" in a and b == "jvp")], ids="-".join)
def derivative(request):
    """Of `function(x, y)` with respect to `y`, around a transform of `x`."""
    outer, inner = OUTER[request.param[0]], INNER[request.param[1]]
    x, y = torch.randn(2, 3, dtype=torch.float64)
    return lambda function: outer(lambda y: inner(lambda x: function(x, y), x), y)


@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
@pytest.mark.parametrize("of_y", [lambda y: y, lambda y: y[:], torch.exp], ids=["itself", "view", "new"])
def test_a_result_that_depends_on_it_alone(derivative, keywords, of_y):
    class Separate(Op, **keywords):
        def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return x.sin(), of_y(y)

    assert_close(derivative(lambda x, y: torch.mul(*Separate.apply(x, y))), derivative(lambda x, y: x.sin() * of_y(y)))


@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
def test_a_write_to_it(derivative, keywords):
    def plain(x, y):
        y.sin_()
        return x * x

    class Writes(Op, **keywords):
        def forward(self, x: Tensor, y: Mut[Tensor]) -> Tensor:
            return plain(x, y)

    def using(op):
        return lambda x, y: op(x, written := y + torch.zeros_like(x)) * written

    assert_close(derivative(using(Writes.apply)), derivative(using(plain)))


def test_as_the_buffer_of_a_module(derivative):
    class Scales(nn.Module):
        def forward(self, x):
            return x * self.scale.exp()

    class Calls(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(x)

    def through_op(x, y):
        net = Scales().eval()
        net.register_buffer("scale", y)
        return Calls.apply(x, net)

    assert_close(derivative(through_op), derivative(lambda x, y: x * y.exp()))


def test_as_a_variable_that_a_function_closes_over(derivative):
    class Calls(declop.HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x)

    got = derivative(lambda x, y: Calls.apply(lambda t: t * y.exp(), x))
    assert_close(got, derivative(lambda x, y: x * y.exp()))


def test_outside_the_arguments_it_is_reported_or_followed(derivative):
    def through_op(x, y):
        class Captures(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * y

        return Captures.apply(x) + y

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeclopWarning)
        got = derivative(through_op)
    if not any("not among its arguments" in str(warning.message) for warning in caught):
        assert_close(got, derivative(lambda x, y: x * y + y))  # `vmap` runs forward as plain code


@pytest.mark.parametrize("outer", ["grad", "jvp", "backward"])
@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
def test_a_write_under_functionalize_and_a_transform_that_follows_no_argument(outer, keywords):
    class Scale(Op, **keywords):
        def forward(self, h: Mut[Tensor], w: Tensor) -> None:
            h.mul_(w)

    def using(write):
        def loss(head, x):
            write(h := x * x, w)
            return (head * h).sum()

        return func.functionalize(lambda x: func.grad(loss)(torch.ones(3), x))

    x, w = torch.randn(2, 3)
    assert_close(OUTER[outer](using(Scale.apply), x), OUTER[outer](using(Tensor.mul_), x))


def test_the_gradient_of_a_tangent_follows_a_residual():
    class Cube(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x**3, 3 * x**2)

        def backward(self, grad, x, residuals):
            return grad * residuals

    x = torch.randn(3)
    assert_close(*(OUTER["grad"](lambda x, f=f: by_dual(f, x), x) for f in (Cube.apply, lambda x: x**3)))


def test_running_statistics_under_a_transform_are_updated_once_and_with_no_warning():
    class Calls(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(x)

    def loss(x, call):
        net = nn.BatchNorm1d(3)
        return call(x, net).sin().sum(), dict(net.named_buffers())

    x = torch.randn(4, 3)
    assert_close(*(func.grad(loss, has_aux=True)(x, call) for call in (Calls.apply, lambda x, net: net(x))))


@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
def test_a_write_with_batched_tangents(keywords):
    class Scale(Op, **keywords):
        def forward(self, h: Mut[Tensor], w: Tensor) -> Mut[Tensor]:
            return h.mul_(w)

    x, w = torch.randn(2, 3)
    options = {"vectorize": True, "strategy": "forward-mode"}
    assert_close(torch.autograd.functional.jacobian(lambda x: Scale.apply(x * 1, w), x, **options), w.diag())


def test_functionalize_leaves_a_write_to_a_tensor_from_outside_in_place():
    class Counts(Op):
        def forward(self, count: Mut[Tensor], x: Tensor) -> Tensor:
            count.add_(1)
            return x.sin()

    count, x = torch.zeros(()), torch.randn(3)
    assert_close(func.functionalize(lambda x: Counts.apply(count, x))(x), x.sin())
    assert count == 1


def test_the_samples_of_a_loop_keep_the_new_values_that_an_outer_level_has_saved():
    class Doubles(Op):
        def forward(self, h: Mut[Tensor], w: Tensor) -> Tensor:
            return h.mul_(2) * w

        def backward(self, grad, grad_h, new_h, w):
            return 2 * (grad * w + grad_h), grad * new_h

    def through_op(w):
        return func.grad(lambda head: (head * func.vmap(Doubles.apply, (0, None))(x * 1, w)).sum())(torch.ones(3))

    x, w = torch.randn(2, 3), torch.randn(3)
    assert_close(by_backward(through_op, w), by_backward(lambda w: (2 * x * w).sum(0), w))
