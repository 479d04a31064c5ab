"""The copies that `explain` names for a call are those that the call makes."""

import pytest
import torch
from torch import Tensor

import declop
from declop import Mut, View, WithResiduals
from declop._explain.copies import copies_in

from ..support import past_first_calls
from .counting import Base, allocations, large
from .test_residuals import FirstSquared
from .test_writes import Exp, Square


class WithoutBackward(Base):
    def forward(self, x: Mut[Tensor]) -> None:
        x.mul_(2)


class Unknown(Base, mutates="unknown"):
    def forward(self, x: Tensor) -> None:
        x[0] = 1

    def backward(self, grad_x):
        return grad_x


class Unmarked(Base):
    def forward(self, x: Tensor) -> tuple[Tensor, View[Tensor]]:
        return x.t(), x


class Overwriting(Base):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x.sum(), x)

    def backward(self, grad, residuals: Mut[Tensor]):
        return residuals.fill_(grad)


@pytest.mark.parametrize(
    ("op", "remedy"),
    [
        (Exp, None),
        (FirstSquared, None),
        (Square, "Name its new value"),
        (WithoutBackward, "Write a `backward`"),
        (Unknown, "Annotate the written"),
        (Unmarked, "Annotate it View"),
        (Overwriting, "Name the argument in backward"),
    ],
)
def test_what_is_named_is_what_is_copied(op, remedy):
    x, operator = large(requires_grad=True).clone(), op._declop
    flat = operator.signature.flatten(op(), [x])
    named = copies_in(operator, flat)
    with allocations() as made, past_first_calls():
        op.apply(x)
    assert bool(made) == bool(remedy) and len(named) == bool(remedy)
    assert all(told.startswith(remedy) for _, told in named)
    with torch.no_grad():
        assert len(copies_in(operator, flat)) == (op is Unmarked)


def test_a_residual_that_is_the_result_is_not_taken_for_an_argument():
    class KeepsResult(Base):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            result = x.exp()
            return WithResiduals(result, result)

        def backward(self, grad, residuals: Mut[Tensor]):
            return residuals.mul_(grad)

    flat = KeepsResult._declop.signature.flatten(KeepsResult(), [torch.ones(2, requires_grad=True)])
    assert [remedy for _, remedy in copies_in(KeepsResult._declop, flat)] == ["Name `result` in backward"]


class Packed(Base):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum()

    @declop.kernel("cpu", contiguous=True)
    def packed(self, x):
        return x.view(-1).sum()


@pytest.mark.parametrize(
    ("op", "view", "reason"),
    [
        (Packed, Tensor.detach, None),
        (Packed, Tensor.t, "packed has contiguous=True"),
        (Packed, torch._neg_view, "it is a conjugate or negative view"),
    ],
)
def test_a_copy_for_the_kernel_is_named(op, view, reason):
    x = view(large())
    named = copies_in(op._declop, op._declop.signature.flatten(op(), [x]))
    with allocations() as made, past_first_calls():
        op.apply(x)
    assert len(made) == bool(reason) and [what for what, _ in named] == [f"x is copied, since {reason}"] * len(made)


def test_a_copy_for_a_backward_kernel_is_named():
    class PackedBackward(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x.square().sum()

        @declop.kernel("cpu", backward=True, contiguous=True)
        def packed(self, grad, x):
            return 2 * grad * x

    x = torch.ones(2, 2, requires_grad=True)
    assert "x is copied, since packed has contiguous=True" in declop.explain(PackedBackward, x.t())
    assert "is copied" not in declop.explain(PackedBackward, x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_single_run_copies_only_a_written_argument_that_has_a_gradient(requires_grad):
    class Jitter(Base, random=True):
        def forward(self, x: Mut[Tensor], row: Tensor) -> None:
            x[0] += row * torch.rand_like(row)

    x, row = large(requires_grad).clone(), torch.ones(100, requires_grad=True)
    named = copies_in(Jitter._declop, Jitter._declop.signature.flatten(Jitter(), [x, row]))
    with allocations() as made, past_first_calls():
        Jitter.apply(x, row)
    assert bool(made) == bool(named) == requires_grad
