"""An `Opaque` residual that holds the memory of a result or an argument never gives a wrong gradient."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close

import declop
from declop import ContractError, Op, Opaque, WithResiduals

from ..support import every_path

pytest.importorskip("numpy")

HOLDERS = {
    "attribute": lambda value: SimpleNamespace(value=value).__getattribute__,
    "closure": lambda value: lambda name: value,
    "view among many": lambda value: partial(lambda parts, name: parts[-1][0], [*map(str, range(2000)), value[None]]),
}
each_kernel = pytest.mark.parametrize("numpy", [False, True], ids=["tensors", "arrays"])
each_holder = pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)


def keeping(compute, numpy, hold=HOLDERS["closure"]):
    """`compute` gives the result and its derivative, which the op keeps in an object."""

    class Keeps(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Opaque[object]]: ...

        def fake(self, x):
            return WithResiduals(torch.empty_like(x), None)

        @declop.kernel("cpu", numpy=numpy)
        def cpu(self, x):
            result, slope = compute(x)
            return WithResiduals(result, hold(slope))

        @declop.kernel("cpu", numpy=numpy, backward=True)
        def backward_cpu(self, grad, residuals):
            return grad * residuals("value")

    return Keeps.apply


def exponential(x):
    return (result := torch.e**x), result


def half_square(x):
    return x * x / 2, x


def gradient(function, x):
    return torch.autograd.grad(function(x).sum(), x)[0]


def overwriting(op):
    def function(x):
        result = op(inner := x + 0)
        return result + 0 * inner.add_(1)

    return function


@every_path
@each_kernel
@each_holder
def test_the_caller_may_write_to_a_result(path, numpy, hold):
    op, x = keeping(exponential, numpy, hold), torch.randn(3, requires_grad=True)
    with path():
        assert_close(gradient(lambda x: op(x).add_(1), x), x.exp())
        assert_close(func.grad(lambda x: op(x).add_(1).sum())(x), x.exp())


@every_path
@each_kernel
@each_holder
def test_a_write_to_an_argument_raises(path, numpy, hold):
    op, x = keeping(half_square, numpy, hold), torch.randn(3, requires_grad=True)
    with path():
        assert_close(gradient(op, x), x)
        for differentiate in (gradient, lambda function, x: func.grad(lambda x: function(x).sum())(x)):
            with pytest.raises(ContractError, match=r"(?s)its argument x in an Opaque residual.*a copy of x"):
                differentiate(overwriting(op), x)


@each_kernel
def test_an_object_with_a_copy_allows_the_write(numpy):
    x = torch.randn(3, requires_grad=True)
    assert_close(gradient(overwriting(keeping(lambda x: (x * x / 2, x + 0), numpy)), x), x)


@each_kernel
def test_a_graph_may_write_without_counting(numpy):
    """Inductor does when it reuses a buffer."""
    op = torch.compile(keeping(half_square, numpy), backend="aot_eager", fullgraph=True)
    x = torch.tensor([1.0, torch.nan], requires_grad=True)
    assert_close(gradient(op, x), x, equal_nan=True)
    result = op(x)
    x.data.add_(1)
    with pytest.raises(ContractError, match="compiled code that reused it"):
        result.sum().backward()
