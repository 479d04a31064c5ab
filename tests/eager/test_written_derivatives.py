"""A written derivative is the op's derivative, in both modes and at every order."""

import itertools

import numpy as np
import pytest
import torch
from torch import Tensor, func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from declop import DeclopWarning, HigherOrderOp, MissingRuleError, Mut, NoGrad, Op, WithResiduals

from .tools import every_path, grad, leaf, through_numpy

X = torch.tensor([4.0, 2.25], dtype=torch.float64)


def bisect(x):
    """A square root whose iterations have another derivative than a square root has."""
    low, step = torch.zeros_like(x), x + 1
    for _ in range(50):
        step = step / 2
        low = torch.where((low + step) ** 2 <= x, low + step, low)
    return low


class Solver(Op, namespace="eager_written", abstract=True):
    def forward(self, x: Tensor) -> Tensor:
        return bisect(x)


class Implicit(Solver):
    def backward(self, grad, result):
        return grad / (2 * result)


class OnlyJvp(Solver):
    def jvp(self, tangents, result):
        return tangents.x / (2 * result)


class ByKernel(Solver):
    def backward_cpu(self, grad, x):
        return through_numpy(lambda grad, x: grad / (2 * np.sqrt(x)), grad, x)


class OpaqueRule(Solver):
    backward = ByKernel.backward_cpu


class OpaqueJvp(Solver):
    def jvp(self, tangents, x):
        return through_numpy(lambda tangent, x: tangent / (2 * np.sqrt(x)), tangents.x, x)


class Residuals(Op, namespace="eager_written"):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(bisect(x), 0.5 / bisect(x))

    def backward(self, grad, x, residuals):
        return grad * residuals


def dual(f):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    return run


def twice(f):
    def run(x):
        x = x.clone().requires_grad_()
        return grad(grad(f(x), x, create_graph=True), x)

    return run


FORWARD = {"jacfwd": func.jacfwd, "dual": dual, "batched": lambda f: func.vmap(func.jacfwd(f))}
SECOND = {
    "hessian": func.hessian,
    "twice": twice,
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(f)),
}
USES = {**FORWARD, **SECOND, "jacrev": func.jacrev}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("op", [Implicit, OnlyJvp])
def test_every_derivative_follows_the_written_one(op, use):
    assert_close(USES[use](op.apply)(X), USES[use](torch.sqrt)(X))


@pytest.mark.parametrize("use", [*FORWARD, *SECOND])
@pytest.mark.parametrize("op", [ByKernel, OpaqueRule])
def test_forward_does_not_stand_in_for_an_opaque_rule_that_it_contradicts(op, use):
    with pytest.raises(MissingRuleError):
        USES[use](op.apply)(X)


def test_nor_for_an_opaque_jvp():
    with pytest.raises(MissingRuleError, match="the two disagree"):
        grad(OpaqueJvp.apply(x := leaf()), x)


def test_residuals_give_forward_mode_but_a_contradicting_forward_no_second_derivative():
    assert_close(func.jacfwd(Residuals.apply)(X), func.jacfwd(torch.sqrt)(X))
    for use in SECOND.values():
        with pytest.raises(MissingRuleError, match="the two disagree"):
            use(Residuals.apply)(X)


def test_a_zero_gradient_does_not_make_the_two_agree():
    with pytest.raises(MissingRuleError, match="the two disagree"):
        func.hessian(lambda x: (ByKernel.apply(x) - ByKernel.apply(X)).square().sum())(X)


def test_a_graph_compares_them_when_it_runs():
    step = torch.compile(lambda x: func.jvp(ByKernel.apply, (x,), (x,))[1], backend="aot_eager", fullgraph=True)
    with pytest.raises(MissingRuleError, match="the two disagree"):
        step(X)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("rule", ["backward", "backward_cpu"])
def test_forward_stands_in_for_an_opaque_rule_that_it_agrees_with(rule, dtype):
    def opaque(self, grad, x):
        wide = (t.resolve_conj().to(torch.promote_types(dtype, torch.float32)) for t in (grad, x))
        return through_numpy(lambda grad, x: grad * np.cos(x).conj(), *wide).to(dtype)

    class Plain(Op, abstract=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

    sine, x = (
        type(Plain)("Sine", (Plain,), {rule: opaque, "__qualname__": "<locals>.Sine"}),
        torch.randn(4, 9).to(dtype),
    )
    assert_close(*(func.vmap(lambda x, f=f: func.jvp(f, (x,), (x,))[1])(x) for f in (sine.apply, torch.sin)))


@pytest.mark.parametrize(
    "change", [lambda g: g.clamp(-1, 1), lambda g: g / g.norm(), torch.relu, lambda g: g * (g.abs() == g.abs().max())]
)
@pytest.mark.parametrize("surrogate", [False, True])
def test_a_rule_that_is_not_linear_has_no_transpose(change, surrogate):
    class Clip(Op, surrogate=surrogate):
        def forward(self, x: Tensor) -> Tensor:
            return x * 1

        def backward(self, grad):
            return change(grad)

    with pytest.raises(MissingRuleError, match="no forward-mode derivative"):
        func.jacfwd(Clip.apply)(torch.ones(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("plain", [lambda x: (x * x).softmax(0), lambda x: x[:4].view(2, 2).corrcoef()])
def test_a_derivative_that_is_all_rounding_error_is_still_linear(dtype, plain):
    for x in torch.randn(20, 5, dtype=dtype, generator=torch.Generator().manual_seed(0)) * 5:

        class Flat(Op):  # a new one each time, since only its first call is tested
            def forward(self, x: Tensor) -> Tensor:
                return plain(through_numpy(np.copy, x))

            def backward(self, grad, x):
                return func.vjp(plain, x)[1](grad)[0]

        assert_close(func.jvp(Flat.apply, (x,), (x / 100,)), func.jvp(plain, (x,), (x / 100,)))


@pytest.mark.parametrize("change", [lambda g: g.clamp(-1, 1), lambda g: g + g.detach()])
def test_a_tiny_derivative_is_not_taken_for_rounding_error(change):
    class Tiny(Op):
        def forward(self, x: Tensor) -> Tensor:
            return through_numpy(lambda x: x * 1e-10, x)

        def backward(self, grad):
            return change(grad) * 1e-10

    with pytest.raises(MissingRuleError, match="no forward-mode derivative"):
        func.jacfwd(Tiny.apply)(X)


def test_a_rule_that_hides_from_autograd_gives_no_zero_tangent():
    class Hidden(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

        def backward(self, grad, x):
            with torch.no_grad():
                return grad * x.cos()

    assert_close(func.jacfwd(Hidden.apply)(X), X.cos().diag())


def test_nor_if_it_hides_only_in_float32_and_its_first_derivative_was_zero():
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad, x):
            return 2 * x * (grad.detach() if grad.dtype is torch.float32 else grad)

    for x in (torch.zeros(2), X.float()):
        assert_close(func.jacfwd(Square.apply)(x), 2 * x.diag())


@pytest.mark.parametrize("first", [-1, 1e-6])
def test_a_rule_that_clips_is_not_trusted_because_its_first_gradient_was_small(first):
    class Clip(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.relu() ** 2

        def backward(self, grad, x):
            return (2 * grad * x.relu()).clamp(-1, 1)

    assert_close(func.jacfwd(Clip.apply)(torch.tensor(first, dtype=X.dtype)).item(), 2 * max(first, 0.0))
    with pytest.raises(MissingRuleError, match="no forward-mode derivative"):
        func.jacfwd(Clip.apply)(X)


def test_a_backward_that_branches_on_a_batch_is_told_to_be_a_kernel():
    class Sine(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

        def backward(self, grad, x):
            return grad * x.cos() if x.any() else grad

    class ByLoop(Sine):
        backward_cpu = Sine.backward

    with pytest.raises(MissingRuleError, match=r"(?s)branches on one.*backward_cpu"):
        func.vmap(func.grad(Sine.apply))(X)
    assert_close(func.vmap(func.grad(ByLoop.apply))(X), X.cos())


@pytest.mark.parametrize("factor", [1, 2])
def test_a_random_op_with_an_opaque_rule_has_forward_mode_if_the_two_agree(factor):
    class Drop(Op, random=True):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            mask = torch.rand_like(x)
            return WithResiduals(x * mask, mask)

        def backward_cpu(self, grad, residuals):
            return factor * grad * residuals

    if factor == 1:
        assert_close(*func.jvp(Drop.apply, (X,), (X,)))
    else:
        with pytest.raises(MissingRuleError, match="the two disagree"):
            func.jvp(Drop.apply, (X,), (X,))


def test_a_solver_is_caught_once_its_closed_over_weight_gets_a_wrong_gradient():
    class FixedPoint(HigherOrderOp):
        def forward(self, fn, z: Tensor, x: Tensor) -> Tensor:
            while ((new := fn(z, x)) - z).abs() > 1e-6:
                z = new
            return new

        def backward(self, grad, fn, result, x):
            vjp, total = func.vjp(fn, result, x)[1], grad
            for _ in range(30):
                total = grad + vjp(total)[0]
            return None, vjp(total)[1]

    def weight_gradient(start):
        return grad(FixedPoint.apply(lambda z, x: w * z + x, torch.tensor(start), torch.tensor(1.0)), w)

    w = nn.Parameter(torch.tensor(0.5))
    assert_close(weight_gradient(0.0), torch.tensor(4.0), atol=1e-3, rtol=0)
    with pytest.warns(DeclopWarning, match="FixedPoint.backward is not the derivative of forward"):
        weight_gradient(2.0)


@every_path
@pytest.mark.parametrize("rule", ["backward", "backward_cpu"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (1, 1)])
def test_a_gradient_in_a_broadcast_shape_is_summed(path, rule, shape):
    class Plain(Op, abstract=True):
        def forward(self, x: Tensor, ws: list[Tensor]) -> Tensor:
            return x * ws[0]

    body = {rule: lambda self, grad, x, ws: (grad * ws[0], [grad * x]), "__qualname__": "<locals>.Scale"}
    x, w = torch.randn(2, 3), torch.randn(shape, requires_grad=True)
    with path():
        assert_close(grad(type(Plain)("Scale", (Plain,), body).apply(x, [w]), w), grad(x * w, w))


@every_path
def test_nobody_else_sees_what_backward_overwrites(path):
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad: Mut[Tensor], x: Mut[Tensor]):
            return grad.mul_(x.mul_(2))

    x, weights = leaf(), torch.ones(3, dtype=torch.float64)
    with path():
        y = x * x + Square.apply(x)
        for _ in range(2):
            assert torch.autograd.grad(y, x, weights, retain_graph=True)[0].tolist() == [4, 8, 12]
        assert torch.autograd.gradcheck(Square.apply, x, check_forward_ad=True, check_batched_grad=True)
    assert weights.tolist() == [1, 1, 1] and x.tolist() == [1, 2, 3]

    # Here x is batched at one level and its tangent at another, and `mul_` needs the tangent batched at both.
    slope = func.grad(lambda x: Square.apply(x).sum())
    hessians = func.vmap(lambda x: func.jacfwd(lambda step: slope(x + step))(torch.zeros(3)))(torch.rand(2, 3))
    torch.testing.assert_close(hessians, 2 * torch.eye(3).expand(2, 3, 3))


def test_an_undeclared_write_in_backward_is_reported():
    class Twice(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def backward(self, grad):
            return grad.mul_(2)

    with pytest.warns(DeclopWarning, match=r"(?s)Twice.backward writes to its gradient.*Mut\[Tensor\]"):
        grad(Twice.apply(x := leaf()) * 3, x)


def test_a_backward_that_forgets_to_return_is_reported_at_its_line():
    class Sine(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

        def backward(self, grad, x):
            grad * x.cos()

    class Stop(Sine):
        def backward(self, grad):
            return None

    with pytest.warns(DeclopWarning, match="Sine.backward has ended without a `return`") as caught:
        for _ in range(3):
            grad(Sine.apply(x := leaf()), x)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, Sine.backward.__code__.co_firstlineno)]
    assert grad(Stop.apply(x), x) is None


def test_a_backward_that_forgets_the_gradient_is_reported_with_its_class():
    with pytest.warns(DeclopWarning, match=r"def backward\(self, grad, x, ...\)"):

        class Sine(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x.sin()

            def backward(self, x):
                return x.cos()


@pytest.mark.parametrize("method", ["backward", "backward_cpu"])
def test_a_rule_may_ask_whether_an_argument_requires_grad(method):
    def rule(self, grad, x, y):
        return grad * y if x.requires_grad else None, grad * x if y.requires_grad else None

    class Product(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * y

        locals()[method] = rule

    def f(x):
        return Product.apply(x, X)

    for jacobian in (func.jacrev, func.jacfwd):
        assert_close(jacobian(f)(X + 1), X.diag())
    x = leaf(1.0, 2.0)
    assert_close(grad(torch.compile(f, backend="aot_eager", fullgraph=True)(x), x), X)


@pytest.mark.parametrize(
    "slopes", [torch.tensor([1e-12, 1e-12]), torch.tensor([1e3, 1]), torch.ones(100_000)], ids=["tiny", "steep", "many"]
)
def test_one_wrong_element_keeps_forward_from_standing_in(slopes):
    class Sqrt(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.cat([x[:-1].sqrt(), bisect(x[-1:])]) * slopes

        def backward_cpu(self, grad, x):
            return grad * slopes / (2 * x.sqrt())

    x = torch.full(slopes.shape, 4.0, dtype=torch.float64)
    with pytest.raises(MissingRuleError, match="the two disagree"):
        func.jvp(Sqrt.apply, (x,), (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_forward_that_detaches_gives_second_derivatives_only_if_they_are_right(dtype):
    class OneNewtonStep(Op):
        def forward(self, x: Tensor) -> Tensor:
            z = x.detach().sqrt()
            return z - (z * z - x) / (2 * z)

        def backward_cpu(self, grad, x):
            return grad / (2 * x.sqrt())

    class Softmax(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x - x.detach().max()).softmax(0)

        def backward_cpu(self, grad, x):
            return (grad - (grad * x.softmax(0)).sum()) * x.softmax(0)

    expected = func.hessian(lambda x: x.softmax(0))(X.to(dtype))
    for outer, inner in itertools.product([func.jacrev, func.jacfwd], repeat=2):
        with pytest.raises(MissingRuleError, match="no higher derivative"):
            outer(inner(OneNewtonStep.apply))(X.to(dtype))
        assert_close(outer(inner(Softmax.apply))(X.to(dtype)), expected)


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("tolerance", [1e-10, 1e-2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_solver_that_starts_at_its_solution_gives_no_second_derivative(outer, inner, tolerance, dtype):
    class Sqrt(Op):
        def forward(self, x: Tensor, guess: NoGrad[Tensor]) -> Tensor:
            for _ in range(20):
                guess, old = (guess + x / guess) / 2, guess
                if (guess - old).abs().max() < tolerance:
                    break
            return guess

        def backward_cpu(self, grad, x, guess, result):
            return grad / (2 * result)

    x = torch.tensor(4.0, dtype=dtype)
    assert_close(outer(inner(Sqrt.apply))(x, x / 4), torch.tensor(-1 / 32, dtype=dtype), rtol=1e-3, atol=0)
    assert_close(inner(Sqrt.apply)(x.requires_grad_(), x / 2), torch.tensor(1 / 4, dtype=dtype))
    with pytest.raises(MissingRuleError, match="no higher derivative"):
        outer(inner(Sqrt.apply))(x, x / 2)


def test_an_op_that_asserts_on_its_argument_has_second_derivatives():
    class Entropy(Op):
        def forward(self, p: Tensor) -> Tensor:
            assert abs(p.sum() - 1) < 1e-9
            return -(p * p.log()).sum()

        def backward_cpu(self, grad, p):
            return -grad * (p.log() + 1)

    p = torch.tensor([0.25, 0.25, 0.5], dtype=torch.float64)
    assert_close(func.hessian(Entropy.apply)(p), torch.diag(-1 / p))


def test_a_backward_that_iterates_is_given_no_large_gradient():
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad, x):
            z, steps = torch.zeros_like(grad), 0
            while (rest := grad - z / (2 * x)).norm() > 1e-6:
                z, steps = z + rest, steps + 1
                assert steps < 1000
            return z

    x = torch.tensor([1.0, 2.0, 3.0])
    assert_close(func.jvp(Square.apply, (x,), (torch.ones(3),))[1], 2 * x, rtol=1e-5, atol=0)


def test_forward_mode_of_a_backward_that_calls_autograd():
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def backward(self, grad, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return torch.autograd.grad(x * x, x, grad)[0]

    assert_close(func.jacfwd(Square.apply)(X), 2 * X.diag())
    assert torch.autograd.gradcheck(Square.apply, leaf(), check_forward_ad=True, check_batched_forward_grad=True)


def test_forward_stands_in_where_torch_cannot_transpose_a_rule():
    mask = torch.tensor([[True, False], [True, True]])

    class Select(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.masked_select(mask) ** 2

        def backward(self, grad, x):
            return torch.zeros_like(x).masked_scatter(mask, 2 * grad * x.masked_select(mask))

    x = torch.randn(2, 2)

    def second(function):
        return torch.func.jvp(lambda x: torch.func.jvp(function, (x,), (x,))[1], (x,), (x,))[1]

    torch.testing.assert_close(second(Select.apply), 4 * x[mask] ** 2)
