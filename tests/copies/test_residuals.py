"""A residual that is an argument, or a view of one, is saved as it is."""

import pytest
import torch
from torch import Tensor, func

from declop import ContractError, MissingRuleError, Mut, Opaque, WithResiduals

from ..extending.support import Wrapped
from ..support import past_first_calls
from ..wrappers import Boxed, Generic
from .counting import Base, allocations, every_path, large


@pytest.fixture(autouse=True)
def generated_nodes():
    with past_first_calls():
        yield


TAKEN = {
    "itself": lambda x: x,
    "view": lambda x: x.t(),
    "data": lambda x: x.data.t(),
    "numpy": lambda x: torch.from_numpy(x.numpy().T),
}


class FirstSquared(Base):
    how: str = "view"

    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x[0, 0].square(), TAKEN[self.how](x))

    def backward(self, grad, residuals):
        found = torch.zeros_like(residuals if self.how == "itself" else residuals.t()) * grad
        found[0, 0] = 2 * residuals[0, 0] * grad
        return found


@every_path
@pytest.mark.parametrize("how", TAKEN)
def test_it_is_not_copied(path, how):
    x = large(requires_grad=True)
    with allocations() as made, path():
        result = FirstSquared(how=how)(x)
        FirstSquared(how=how)(x.detach())
    grad = torch.autograd.grad(result, x)[0]
    assert made == [] and grad[0, 0] == 2 * x[0, 0] and grad.count_nonzero() == 1


def loss(x, how, write):
    y = x * 1
    result = FirstSquared(how=how)(y)
    if write:
        y.mul_(2)
    return result


@every_path
@pytest.mark.parametrize("how", TAKEN)
def test_a_later_write_is_caught(path, how):
    with path(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss(torch.rand(2, 3, requires_grad=True), how, write=True).backward()


@pytest.mark.parametrize("wrapper", [Generic, Wrapped])
def test_a_subclass_hides_later_writes_so_it_gets_a_copy(wrapper):
    class KeptSquare(Base):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, x[:])

        def backward(self, grad, residuals):
            return 2 * grad * residuals

    x = wrapper(torch.ones(2)).requires_grad_()
    result = KeptSquare.apply(argument := x * 1)
    argument.mul_(5)
    assert torch.autograd.grad(result.sum(), x)[0].inner.tolist() == [2, 2]


def test_an_object_that_holds_a_subclass():
    class KeptSquare(Base):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Opaque[tuple]]:
            return WithResiduals(x * x, (x,))

        def backward(self, grad, residuals):
            return 2 * grad * residuals[0]

    x = Boxed(torch.ones(2)).requires_grad_()
    result = KeptSquare.apply(argument := x * 1).sum()
    assert torch.autograd.grad(result, x, retain_graph=True)[0].inner.tolist() == [2, 2]
    argument.mul_(5)
    with pytest.raises(ContractError, match="overwritten after the call"):
        result.backward()
    with pytest.raises(MissingRuleError, match="cannot wrap an Opaque residual"):
        KeptSquare.apply(Generic(torch.ones(2)))


def test_under_torch_func():
    x = large()
    with allocations() as made:
        func.vjp(FirstSquared(), x)
    assert made == [] and func.grad(loss)(x, "view", False)[0, 0] == 2 * x[0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        func.grad(loss)(x, "view", True)
    batch = torch.rand(4, 2, 3)
    assert torch.equal(func.vmap(func.grad(FirstSquared()))(batch)[:, 0, 0], 2 * batch[:, 0, 0])


@every_path
def test_hooks_hide_later_writes_so_they_get_a_copy(path):
    x = torch.rand(2, 3, requires_grad=True)
    with path(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        result = loss(x, "view", write=True)
    assert torch.autograd.grad(result, x)[0][0, 0] == 2 * x[0, 0]


@every_path
def test_a_rule_that_overwrites_it_gets_a_copy(path):
    class Consuming(Base):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x.square(), x)

        def backward(self, grad, residuals: Mut[Tensor]):
            return residuals.mul_(2 * grad)

    x = torch.full((2,), 3.0, requires_grad=True)
    with path():
        Consuming.apply(x).sum().backward()
    assert x.tolist() == [3, 3] and x.grad.tolist() == [6, 6]


@every_path
def test_a_caller_of_torch_ops_gets_what_the_schema_promises(path):
    x = torch.rand(2, 3, requires_grad=True)
    with path():
        residual = FirstSquared._declop.overload(x)[1]
    assert residual.data_ptr() != x.data_ptr() and torch.equal(residual, x.t())


def test_vmap_keeps_a_residual_that_all_samples_share_once():
    class Weighted(Base):
        def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * weight[0], weight)

        def backward(self, grad, residuals):
            return grad * residuals[0], None

    x, weight = torch.rand(8, 100, requires_grad=True), large()
    with allocations() as made, past_first_calls():
        y = torch.vmap(Weighted.apply, (0, None))(x, weight)
    assert sum(made) <= weight.nbytes
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], weight[0].expand(8, 100))
