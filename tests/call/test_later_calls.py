"""Shortcuts that an op takes once it has been called a few times must not drop what the general rules check."""

import contextlib

import pytest
import torch
from torch import Tensor

from declop import ContractError, Mut, Op, WithResiduals

from ..support import through_dispatcher


def test_a_backward_that_leaves_torch_only_later_still_has_a_second_derivative():
    class Cube(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3

        def backward(self, grad, x):
            square = x * x if len(x) < 3 else torch.from_numpy(x.detach().numpy() ** 2)
            return 3 * grad * square

    for size in (2, 2, 2, 2, 2, 3, 2, 3):
        x = torch.randn(size, requires_grad=True)
        [first] = torch.autograd.grad(Cube.apply(x).sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x)


@pytest.mark.parametrize("first_pass", [contextlib.nullcontext, through_dispatcher])
def test_overwritten_residuals_are_never_read_again(first_pass):
    class Square(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, 2 * x)

        def backward(self, grad, residuals: Mut[Tensor]):
            residuals.numpy()[:] *= grad.numpy()  # the version stays as it is
            return residuals

    x = torch.ones(2, requires_grad=True)
    for _ in range(4):
        loss = (3 * Square.apply(x)).sum()
        with first_pass():
            assert torch.autograd.grad(loss, x, retain_graph=True)[0].tolist() == [6, 6]
        with pytest.raises(ContractError, match="overwritten its residuals"):
            loss.backward()


def test_a_default_device_acts_as_it_does_through_the_dispatcher():
    class Where(Op):
        def forward(self, x: Tensor, fails: bool) -> Tensor:
            return x + torch.ones(3 if fails else 2)

    x = torch.ones(2)
    with torch.device("meta"):
        for path in (contextlib.nullcontext, contextlib.nullcontext, through_dispatcher):
            with path():
                assert Where.apply(x, False).tolist() == [2, 2]
                with pytest.raises(RuntimeError, match="must match"):
                    Where.apply(x, True)
            assert torch.ones(1).is_meta
