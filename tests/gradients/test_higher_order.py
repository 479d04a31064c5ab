"""Higher derivatives lose no terms: they are right, or they raise."""

import types

import pytest
import torch
from torch import Tensor, func

from declop import MissingRuleError, Mut, NoGrad, Op, WithResiduals

from . import uses
from .kinds import KINDS
from .tools import compiled, eager_and_compiled, gradient, numbers, second, through_numpy


class Cube(Op, namespace="gradient_higher"):
    def forward(self, x: Tensor) -> Tensor:
        return through_numpy(lambda x: x**3, x)

    def fake(self, x):
        return torch.empty_like(x)

    def backward(self, grad, x):
        return grad * 3 * x**2

    def jvp(self, tangents, x):
        return tangents.x * 3 * x**2


@eager_and_compiled
def test_a_written_jvp(run):
    def f(x):
        return func.jvp(lambda x: Cube.apply(x), (x,), (torch.ones_like(x),))[1]

    assert run(f)(numbers(False)).tolist() == [3, 12, 27]


@eager_and_compiled
def test_a_written_jvp_nests(run):
    f = func.jacfwd(func.jacfwd(lambda x: Cube.apply(x).sum()))
    assert run(f)(numbers(False)).diag().tolist() == [6, 12, 18]


SECOND = {
    "create_graph": second,
    "grad": lambda f, x: func.grad(lambda x: func.grad(lambda x: f(x).sum())(x).sum())(x.detach()),
    "backward of grad": lambda f, x: gradient(func.grad(lambda x: f(x).sum()), x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x.detach()).diag(),
    "dual": lambda f, x: uses.dual_tensors(lambda x, _: gradient(f, x), x, torch.zeros_like(x))[1],
}


def through_residuals(named):
    class Hides(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x**3, 3 * x**2)

        backward = (lambda _, g, x, residuals: g * residuals) if named else (lambda _, g, residuals: g * residuals)

    return Hides.apply


def through_saved(named, wrap=lambda slope: slope, unwrap=lambda saved: saved):
    class Hides(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3

        def save(self, x):
            return wrap(3 * x**2)

        backward = (lambda _, g, x, saved: g * unwrap(saved)) if named else (lambda _, g, saved: g * unwrap(saved))

    return Hides.apply


def through_an_object(named):
    return through_saved(named, lambda slope: types.SimpleNamespace(slope=slope), lambda saved: saved.slope)


def through_floats(named):
    return through_saved(named, lambda slope: [part.item() for part in slope], torch.tensor)


def through_a_constant_result(named):
    class Hides(Op):
        def forward(self, x: Tensor) -> tuple[Tensor, NoGrad[Tensor]]:
            return x**3, 3 * x**2

        backward = (lambda _, g, x, result: g * result[1]) if named else (lambda _, g, result: g * result[1])

    return lambda x: Hides.apply(x)[0]


def through_a_buffer(named):
    class Hides(Op):
        def forward(self, x: Tensor, slope: Mut[NoGrad[Tensor]]) -> Tensor:
            slope.add_(3 * x**2)
            return x**3

        backward = (
            (lambda _, g, x, slope, new_slope: g * new_slope) if named else (lambda _, g, new_slope: g * new_slope)
        )

    return lambda x: Hides.apply(x, torch.zeros_like(x))


def through_a_kernel(named):
    class Hides(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3

        def slope(self, grad, result):
            return through_numpy(lambda grad, result: grad * 3 * result ** (2 / 3), grad, result)

        backward_cpu = (lambda op, g, x, result: op.slope(g, result)) if named else slope

    return Hides.apply


HIDING = [
    through_residuals,
    through_saved,
    through_an_object,
    through_floats,
    through_a_constant_result,
    through_a_buffer,
    through_a_kernel,
]


@pytest.mark.parametrize("way", SECOND)
@pytest.mark.parametrize("make", HIDING)
def test_forward_stands_in_where_the_arguments_are_named(make, way):
    assert SECOND[way](make(named=True), numbers()).tolist() == pytest.approx([6, 12, 18])


@pytest.mark.parametrize("way", SECOND)
@pytest.mark.parametrize("make", HIDING)
def test_it_raises_where_they_are_not(make, way):
    f = make(named=False)
    assert gradient(f, numbers(), create_graph=True).tolist() == pytest.approx([3, 12, 27])
    assert func.grad(lambda x: f(x).sum())(numbers()).tolist() == pytest.approx([3, 12, 27])
    with pytest.raises(MissingRuleError, match="Add x"):
        SECOND[way](f, numbers())


@pytest.mark.parametrize("kind", ["all opaque", "residuals alone"])
def test_a_compiled_grad_of_tracked_tensors_raises_only_in_its_backward_pass(kind):
    f, x, w = KINDS[kind], numbers(False), numbers()
    found = compiled(func.grad(lambda x, w: f(x, w).sum()))(x, w)
    torch.testing.assert_close(found, x.cos() * w * w)
    with pytest.raises(MissingRuleError, match="has no higher derivative"):
        found.sum().backward()


@pytest.mark.parametrize("detach", [Tensor.detach, lambda tensor: tensor])
@pytest.mark.parametrize("has_reference", [False, True])
def test_numpy_in_backward_is_not_taken_for_a_constant(detach, has_reference):
    class Misplaced(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3 if has_reference else through_numpy(lambda x: x**3, x)

        def backward(self, grad, x):
            return grad * x * torch.from_numpy(3 * detach(x).numpy())

    assert gradient(Misplaced.apply, numbers(), create_graph=True).tolist() == [3, 12, 27]
    if has_reference:
        assert second(Misplaced.apply, numbers()).tolist() == [6, 12, 18]
    else:
        with pytest.raises(MissingRuleError):
            second(Misplaced.apply, numbers())


def test_a_written_first_derivative_is_used_under_create_graph():
    class Off(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3

        def backward_cpu(self, grad, x):
            return grad * 7

    assert gradient(Off.apply, numbers(), create_graph=True).tolist() == [7, 7, 7]


def test_backward_gives_the_derivative_of_a_kernel_beside_it():
    class Both(Cube):
        def backward(self, grad, x, needs):
            return grad * 3 * x**2 if needs.x else None

        def backward_cpu(self, grad, x):
            return through_numpy(lambda grad, x: grad * 3 * x**2, grad, x)

    assert second(Both.apply, numbers()).tolist() == [6, 12, 18]


def test_forward_mode_is_not_taken_from_a_partly_opaque_forward():
    class Partly(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * through_numpy(lambda x: x**2, x)

        def backward(self, grad, x):
            return grad * 3 * x**2

    arguments = numbers(False), numbers(False)
    expected = uses.dual_tensors(lambda x, _: x**3, *arguments)
    torch.testing.assert_close(uses.dual_tensors(lambda x, _: Partly.apply(x), *arguments), expected)


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_a_jvp_with_residuals_and_no_reference_raises_when_nested(outer):
    class Hides(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(*through_numpy(lambda x: [x**3, 3 * x**2], x))

        def backward(self, grad, residuals):
            return grad * residuals

        def jvp(self, tangents, residuals):
            return tangents.x * residuals

    inner = func.jacfwd(lambda x: Hides.apply(x).sum())
    assert inner(numbers()).tolist() == [3, 12, 27]
    with pytest.raises(MissingRuleError):
        outer(inner)(numbers(False))


class Round(Op, namespace="gradient_higher", surrogate=True):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def backward(self, grad):
        return grad


@eager_and_compiled
def test_a_surrogate_is_never_bypassed(run):
    def f(x):
        return Round.apply(x)

    for g in (f, func.vmap(f)):
        assert gradient(run(g), numbers()).tolist() == [1, 1, 1]
    assert run(func.vmap(func.grad(f)))(numbers(False)).tolist() == [1, 1, 1]


def test_a_surrogate_has_higher_derivatives_and_forward_mode():
    assert second(lambda x: Round.apply(x) ** 2, numbers()).tolist() == [2, 2, 2]
    for f in (Round.apply, func.vmap(Round.apply)):
        assert torch.equal(func.jacfwd(f)(numbers(False)), torch.eye(3, dtype=numbers().dtype))


class SinePlusWithSave(Op, namespace="gradient_higher"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x.sin() + y

    def save(self, x):
        return x.cos()

    def backward(self, grad, x, y, saved):
        return grad * saved, grad


class SinePlusWithResiduals(Op, namespace="gradient_higher"):
    def forward(self, x: Tensor, y: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x.sin() + y, x.cos())

    def backward(self, grad, x, y, residuals):
        return grad * residuals, grad


@pytest.mark.parametrize("op", [SinePlusWithSave, SinePlusWithResiduals])
def test_backward_may_pass_on_the_expanded_gradient_of_a_sum(op):
    x = torch.rand(3)
    torch.testing.assert_close(func.hessian(lambda x: op.apply(x, x * x).sum())(x), torch.diag(2 - x.sin()))
