"""`View` results under `vmap`, however the op is batched: a later write is either right or refused."""

import re

import pytest
import torch
from torch import Tensor, func

from declop import ContractError, MissingRuleError, Mut, View

from .counting import Base


def tail(x):
    return x[1:].t()


class Batched(Base):
    def forward(self, x: Tensor, y: Tensor) -> View[Tensor]:
        return tail(x)


class Drawing(Batched, random=True):
    pass


class Logging(Batched, effects=True):
    pass


class InNumpy(Base):
    def forward(self, x: Tensor, y: Tensor) -> View[Tensor]:
        return torch.from_numpy(x.detach().numpy()[1:].T)

    def backward(self, grad):
        return torch.nn.functional.pad(grad.t(), (0, 0, 1, 0)), None


class WithRule(InNumpy):
    def vmap(self, batched, x, y):
        return x[:, 1:].mT if batched.x else tail(x).expand(len(y), -1, -1)


def write_to_result(op, x, y):
    base = x * 1
    op(base, y).mul_(3)
    return base


def write_to_base(op, x, y):
    base = x * 1
    result = op(base, y)
    base.mul_(3)
    return result * 1


def only_read(op, x, y):
    return op(x * 1, y).sin()


def vmap(function, in_dims=0):
    return func.vmap(function, in_dims, randomness="different")


def total(function):
    return lambda x, y: function(x, y).square().sum()


def backward(function, x, y):
    return torch.autograd.grad(total(function)(x.requires_grad_(), y), x)


WITHOUT_GRADIENTS = {
    "first": lambda f, x, y: vmap(f)(x[0], y[0]),
    "last": lambda f, x, y: vmap(f, (2, 0))(x[0].movedim(0, 2).contiguous(), y[0]),
    "one sample": lambda f, x, y: vmap(f)(x[0, :1], y[0, :1]),
    "nested": lambda f, x, y: vmap(vmap(f), 1)(x, y),
    "functionalized": lambda f, x, y: func.functionalize(vmap(f))(x[0], y[0]),
}
WITH_GRADIENTS = {
    "backward": lambda f, x, y: backward(vmap(f), x[0], y[0]),
    "shared, backward": lambda f, x, y: backward(vmap(f, (None, 0)), x[0, 0], y[0]),
    "grad of vmap": lambda f, x, y: func.grad(total(vmap(f)))(x[0], y[0]),
    "vmap of grad": lambda f, x, y: vmap(func.grad(total(f)))(x[0], y[0]),
    "shared, vmap of grad": lambda f, x, y: vmap(func.grad(total(f)), (None, 0))(x[0, 0], y[0]),
    "last, vmap of grad": lambda f, x, y: vmap(func.grad(total(f)), (2, 0))(x[0].movedim(0, 2).contiguous(), y[0]),
    "vmap of grad of vmap": lambda f, x, y: vmap(func.grad(total(vmap(f))))(x, y),
    "jvp of vmap": lambda f, x, y: func.jvp(lambda x: vmap(f)(x, y[0]), (x[0],), (x[1],)),
    "vmap of jvp": lambda f, x, y: vmap(lambda x, t, y: func.jvp(lambda x: f(x, y), (x,), (t,)))(x[0], x[1], y[0]),
}
OPS = pytest.mark.parametrize("op", [Batched, Drawing, Logging, InNumpy, WithRule])


def compare(op, use, run):
    x, y = torch.rand(2, 5, 4, 3), torch.rand(2, 5)
    expected = run(lambda x, y: use(lambda x, y: tail(x), x, y), x.clone(), y)
    torch.testing.assert_close(run(lambda x, y: use(op.apply, x, y), x, y), expected)


@OPS
@pytest.mark.parametrize("write", [write_to_result, write_to_base])
@pytest.mark.parametrize("run", WITHOUT_GRADIENTS.values(), ids=WITHOUT_GRADIENTS)
def test_writes_without_gradients_go_through(op, write, run):
    compare(op, write, run)


@OPS
def test_a_view_of_an_argument_that_is_not_batched_shows_a_write(op):
    compare(op, write_to_base, lambda f, x, y: vmap(f, (None, 0))(x[0, 0], y[0]))


@OPS
@pytest.mark.parametrize("run", WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
def test_gradients(op, run):
    compare(op, only_read, run)


@OPS
@pytest.mark.parametrize("write", [write_to_result, write_to_base])
@pytest.mark.parametrize("run", WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
def test_writes_with_gradients_are_right_or_refused(op, write, run):
    try:
        compare(op, write, run)
    except (RuntimeError, ContractError) as error:
        assert re.search("is a view and|written in place|more than one element", str(error))


@pytest.mark.parametrize("run", WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
def test_a_detached_view_gets_no_derivative(run):
    class Detached(Base):
        def forward(self, x: Tensor, y: Tensor) -> tuple[View[Tensor], Tensor]:
            return x.detach()[1:], x[1:] * y

    x, y = torch.rand(2, 5, 4, 3), torch.rand(2, 5)
    bodies = Detached.apply, lambda x, y: (x.detach()[1:], x[1:] * y)
    torch.testing.assert_close(*(run(lambda x, y, f=f: torch.mul(*f(x, y)), x.clone(), y) for f in bodies))


def test_views_that_depend_on_the_sample_are_refused():
    class Row(Base):
        def forward(self, x: Tensor, index: Tensor) -> View[Tensor]:
            return x[int(index)]

    with pytest.raises(MissingRuleError, match=r"Row.* cannot return this View under vmap.*evenly spaced"):
        func.vmap(Row.apply)(torch.rand(3, 4, 2), torch.tensor([0, 3, 1]))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_view_of_what_the_op_writes_is_refused(requires_grad):
    class WritesAndViews(Base, effects=True):
        def forward(self, x: Mut[Tensor], y: Tensor) -> View[Tensor]:
            return x.mul_(y)[1:]

    with pytest.raises(ContractError, match="returned a View of memory that it writes to"):
        WritesAndViews.apply(torch.ones(3, requires_grad=requires_grad).clone(), torch.ones(3))
