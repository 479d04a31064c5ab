"""A `Scratch` workspace is never saved, copied, compared or batched."""

import pytest
import torch
from torch import Tensor, func

import declop
from declop import ContractError, DefinitionError, Mut, Scratch, View, WithResiduals
from declop._dispatch import fast_path

from ..support import past_first_calls
from .counting import SIZE, Base, allocations, every_path

POINTERS = []


class Derived(Base):
    def forward(self, x: Tensor, work: Scratch[Tensor]) -> Tensor:
        part = work[: x.numel()].view(x.shape)
        return part.copy_(x).sin()

    def cpu(self, x, work):
        POINTERS.append(work.data_ptr())
        work[:9] = len(POINTERS)  # Each run leaves something else behind.
        return x.sin().contiguous()


class Written(Derived):
    def backward(self, grad, x):
        return grad * x.cos()


OPS = pytest.mark.parametrize("op", [Derived, Written])


def workspace():
    POINTERS.clear()
    return torch.full((SIZE,), torch.nan)


@every_path
@OPS
@pytest.mark.parametrize("are_first_calls", [False, True])
def test_it_is_neither_saved_nor_copied(path, op, are_first_calls):
    x, work, saved = torch.rand(3, requires_grad=True), workspace(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with allocations() as made, path(), path() if are_first_calls else past_first_calls():
        with hooks:
            y = op.apply(x, work)
        z = op.apply(op.apply(y, work), work)
    assert made == [] and saved == [3] and set(POINTERS) == {work.data_ptr()} and not work.requires_grad
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (z, x.sin().sin().sin())))


@OPS
@pytest.mark.parametrize(
    "transform", [func.vmap, func.jacfwd, lambda f: func.vmap(func.jacrev(f)), func.hessian, func.functionalize]
)
def test_torch_func_takes_one_from_outside(op, transform):
    x, work = torch.rand(2, 3), workspace()
    torch.testing.assert_close(transform(lambda x: op.apply(x, work))(x), transform(torch.sin)(x))
    assert set(POINTERS) == {work.data_ptr()}


def twice(x, work):
    return Derived.apply(Derived.apply(x, work), work)


def test_training_when_compiled():
    x, compiled = torch.rand(3, requires_grad=True), torch.compile(twice, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled(x, workspace()), x.sin().sin())))


def test_inductor_hands_on_the_callers_own():
    x, work, compiled = torch.rand(3), workspace(), torch.compile(twice, fullgraph=True)
    compiled(x, work)
    with allocations() as made:
        y = compiled(x, work)
    assert made == [] and set(POINTERS) == {work.data_ptr()} and torch.equal(y, x.sin().sin())


def test_debug_mode_does_not_compare_it(monkeypatch):
    monkeypatch.setattr(fast_path, "DEBUG", True)

    class Debugged(Derived):
        pass

    x = torch.rand(3)
    assert torch.equal(Debugged.apply(x, workspace()), x.sin())


def test_check_does_not_compare_it():
    declop.testing.check(Written, torch.rand(3), torch.full((9,), torch.nan), skip=["compile", "layouts"])


@every_path
def test_a_returned_argument_is_the_next_mut_one(path):
    class Double(Base):
        def forward(self, work: Scratch[Tensor | None], x: Mut[Tensor]) -> Mut[Tensor]:
            return x.add_(x if work is None else work.copy_(x))

    x = torch.ones(2, requires_grad=True)
    y = x.clone()
    with path(), past_first_calls():
        assert Double.apply(torch.empty(2), y) is y and Double.apply(None, y) is y
        assert Double.apply(torch.empty(2), x.detach().clone()).tolist() == [2, 2]
    assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [4, 4]


@pytest.mark.parametrize("backward", [lambda self, grad, work: grad, lambda self, grad, new_work: grad])
def test_a_rule_cannot_name_it(backward):
    with pytest.raises(DefinitionError, match="never saved"):
        type(Derived)("Naming", (Derived,), {"backward": backward, "__module__": __name__})


@pytest.mark.parametrize("marker", [Scratch[Tensor], declop.Mut[declop.NoGrad[Tensor]]], ids=["Scratch", "NoGrad"])
def test_a_second_derivative_through_a_buffer_under_functionalize(marker):
    class Staged(declop.Op):
        def forward(self, x: Tensor, buffer: marker) -> Tensor:
            return (buffer.zero_().add_(x) * 1).sin()

    x = torch.tensor([1.0, 2.0])
    gradient = torch.func.functionalize(torch.func.grad(lambda x: Staged.apply(x, torch.zeros(2)).sum()))
    torch.testing.assert_close(torch.func.jvp(gradient, (x,), (torch.ones(2),))[1], -x.sin())


class KeepsArgument(Base):
    def forward(self, x: Tensor, work: Scratch[Tensor]) -> WithResiduals[Tensor, Tensor]:
        result = x * x
        work.fill_(7)
        return WithResiduals(result, x)

    def backward(self, grad, residuals):
        return 2 * residuals * grad


@every_path
def test_it_may_lie_beside_a_residual_but_not_on_it(path):
    x = torch.rand(6, requires_grad=True)
    for _ in range(4):
        arena = x.clone()
        with path():
            y = KeepsArgument.apply(arena[:3], arena.detach()[3:])
            with pytest.raises(ContractError, match="overlaps a workspace"):
                KeepsArgument.apply(arena[:4], arena.detach()[3:])
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][:3], 2 * x[:3])


def test_what_lies_in_it_gets_a_remedy_that_fits():
    class Viewed(Base):
        def forward(self, x: Tensor, work: Scratch[Tensor]) -> View[Tensor]:
            return work.copy_(x)

    class Kept(Base):
        def forward(self, x: Tensor, work: Scratch[Tensor]) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
            return WithResiduals(x.sin(), (work.copy_(x.cos()), work[:1]))

        def backward(self, grad, residuals):
            return grad * residuals[0]

    with pytest.raises(ContractError, match="View of a workspace"):
        Viewed.apply(torch.ones(2), torch.empty(2))
    told = declop.explain(Kept, torch.ones(2, requires_grad=True), torch.empty(2))
    assert told.count("a residual is copied, since it lies in a workspace") == 1
