"""A `backward` whose gradients have no true history gives no higher derivative of zero."""

import math

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.autograd.functional import hessian
from torch.testing import assert_close

from declop import MissingRuleError, NoGrad, Op

from .tools import every_path, grad, leaf, through_numpy


def by_autograd(grad, x, **keywords):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, grad, **keywords)[0]


def by_accumulation(grad, x):
    with torch.enable_grad():
        x = x.data.requires_grad_()
        x.sin().backward(grad)
    return x.grad


def by_item(grad, x, write):
    found = torch.empty_like(x)
    with torch.no_grad():
        for at in range(len(x)):
            write(found, at, grad[at] * x[at].cos())
    return found


LOSING = {
    "autograd.grad": by_autograd,
    "create_graph on a detached tensor": lambda grad, x: by_autograd(grad, x, create_graph=True),
    "Tensor.backward": by_accumulation,
    "no_grad": torch.no_grad()(lambda grad, x: grad * x.cos()),
    "inference_mode": torch.inference_mode()(lambda grad, x: grad * x.cos()),
    "no_grad and indexing": lambda grad, x: by_item(grad, x, Tensor.__setitem__),
    "no_grad and a view": lambda grad, x: by_item(grad, x, lambda found, at, value: found[at].copy_(value)),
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


def test_autograd_on_an_argument_with_no_history_names_the_remedy():
    with pytest.raises(MissingRuleError, match=r"(?s)backward runs autograd on a tensor.*torch.func.vjp"):
        torch.func.jacrev(sine_with(with_own_history))(leaf().detach())


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
def test_a_constant_stays_one_for_a_transform_further_out(outer):
    class Scale(Op):
        def forward(self, x: Tensor, w: NoGrad[Tensor]) -> Tensor:
            return x * w

        def backward(self, grad, w):
            return grad * w

    def mixed(function):
        return outer(torch.func.grad(lambda x, w: function(x * w, w).square().sum()), 1)(leaf(), leaf(3.0, 4.0, 5.0))

    assert_close(mixed(Scale.apply), mixed(lambda x, w: x * w.detach()))


@pytest.mark.parametrize("spoil", [Tensor.detach, lambda tangent: tangent.clamp(min=0)], ids=["detach", "clamp"])
@pytest.mark.parametrize("size", [3, 10_000])
def test_a_jvp_that_autograd_sees_in_part_gives_no_gradient_of_zero(spoil, size):
    def product(name, forward):
        class Product(Op, name=name):
            def forward(self, x: Tensor, y: Tensor) -> Tensor:
                return forward(x, y)

            def jvp(self, tangents, x, y):
                return tangents.x * y + x * spoil(tangents.y)

        return Product.apply

    x, y = torch.rand(2, size, dtype=torch.float64, requires_grad=True)
    with pytest.raises(MissingRuleError):
        torch.autograd.grad(
            product("opaque_product", lambda x, y: through_numpy(np.multiply, x, y))(x, y).sum(), (x, y)
        )
    if spoil is Tensor.detach:
        assert_close(torch.autograd.grad(product("product", torch.mul)(x, y).sum(), (x, y)), (y, x))


def test_a_jvp_may_ignore_the_only_argument_that_needs_a_gradient():
    class Sine(Op):
        def forward(self, x: Tensor, unused: Tensor) -> Tensor:
            return through_numpy(np.sin, x)

        def jvp(self, tangents, x):
            return tangents.x * x.cos()

    assert torch.func.grad(lambda y: Sine.apply(leaf().detach(), y).sum())(leaf()).tolist() == [0, 0, 0]


THROUGH_NUMBERS = {
    "tolist": lambda grad, x: grad * x.new_tensor([math.cos(value) for value in x.tolist()]),
    "the gradient's item": lambda grad, x: grad.item() * x.cos(),
    "torch.tensor": lambda grad, x: grad * torch.tensor([each.cos() for each in x], dtype=x.dtype),
    "float": lambda grad, x: grad * torch.stack([x.new_full((), float(each)) for each in x]).cos(),
}


@every_path
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("rule", THROUGH_NUMBERS.values(), ids=THROUGH_NUMBERS)
def test_a_backward_that_computes_with_python_numbers(path, rule):
    class SumOfSines(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin().sum()

        def backward(self, grad, x):
            return rule(grad, x)

    with path():
        for _ in range(6):
            assert_close(
                *(hessian(lambda x, f=f: f(x) ** 2, leaf()) for f in (SumOfSines.apply, lambda x: x.sin().sum()))
            )


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("method", ["backward", "jvp"])
def test_a_rule_that_divides_by_a_python_number(outer, inner, method):
    class Norm(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.norm()

        if method == "backward":

            def backward(self, grad, x):
                return grad * x / x.norm().item()
        else:

            def jvp(self, tangents, x):
                return tangents.x @ x / x.norm().item()

    assert_close(outer(inner(Norm.apply))(leaf()), hessian(torch.norm, leaf()))


@every_path
def test_a_backward_that_only_logs_a_number_or_stops_by_it_keeps_its_own_derivative(path):
    log = []

    class Exp(Op):
        def forward(self, x: Tensor) -> Tensor:
            return through_numpy(np.exp, x)

        def backward(self, grad, x):
            log.append(grad.norm().item())
            total, term, order = 0, grad, 0
            while term.abs().max().item() > 1e-14:
                total, term, order = total + term, term * x / (order + 1), order + 1
            return total

    with path():
        for _ in range(3):
            assert_close(*(hessian(lambda x, f=f: f(x).sin().sum(), leaf()) for f in (Exp.apply, torch.exp)))
    assert len(log) == 3 * 4  # one first derivative, and one more for each row of the second


@pytest.mark.parametrize(
    "two",
    [lambda x: x.new_full([], 2), lambda x: torch.full_like(x, 2), lambda x: torch.tensor(2.0)],
    ids=["new_full", "full_like", "tensor"],
)
def test_a_backward_that_makes_a_constant_compiles_under_a_transform(two):
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad, x):
            return grad * x * two(x)

    gradient = torch.compile(torch.func.grad(lambda x: Square.apply(x).sum()), backend="aot_eager", fullgraph=True)
    assert gradient(torch.arange(3.0)).tolist() == [0, 2, 4]
