"""`vmap`: the written rule, `forward` batched, or a loop."""

import pytest
import torch
from torch import Tensor, func

from declop import ContractError, Mut, Op, WithResiduals

from .kinds import KINDS
from .tools import gradient, numbers, through_numpy


def test_the_rule_gets_batches_in_front():
    seen = []

    class Add(Op):
        def forward(self, x: Tensor, others: list[Tensor], w: Tensor) -> Tensor:
            raise NotImplementedError

        def vmap(self, dims, x, others, w):
            seen.append((dims.x, dims.others, dims.w, x.shape, others[1].shape, w.shape))
            return x + sum(others) + w

    x, w = torch.rand(3, 2), torch.rand(3)
    torch.testing.assert_close(func.vmap(lambda x: Add.apply(x, [x, w], w), 1)(x), 2 * (x.T + w))
    assert seen == [(True, True, False, (2, 3), (2, 3), (3,))]


def test_a_rule_must_batch_its_results():
    class Sums(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum()

        def vmap(self, dims, x):
            return x.sum()

    with pytest.raises(ContractError, match="for a batch of 2"):
        func.vmap(Sums.apply)(torch.ones(2, 3))


@pytest.mark.parametrize("rule", [None, lambda x: x * 2, lambda x: through_numpy(lambda x: x * 2, x)])
def test_a_written_derivative_is_never_bypassed(rule):
    class Off(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def backward(self, grad):
            return grad * 7

        def jvp(self, tangents):
            return tangents.x * 5

        if rule:

            def vmap(self, dims, x):
                return rule(x)

    f, x = func.vmap(Off.apply), numbers(False)
    assert gradient(f, numbers()).tolist() == func.grad(lambda x: f(x).sum())(x).tolist() == [7, 7, 7]
    assert func.vmap(func.grad(Off.apply))(x).tolist() == [7, 7, 7]
    assert [part.tolist() for part in func.jvp(f, (x,), (x,))] == [[2, 4, 6], [5, 10, 15]]


def test_a_rule_that_calls_the_op_runs_one_kernel_and_may_leave_out_residuals():
    shapes = []

    class Square(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            shapes.append(tuple(x.shape))
            return WithResiduals(x * x, 2 * x)

        def backward(self, grad, residuals):
            return grad * residuals

        def vmap(self, dims, x):
            return self(x)

    assert func.vmap(Square.apply)(numbers(False)).tolist() == [1, 4, 9]
    assert gradient(func.vmap(Square.apply), numbers()).tolist() == [2, 4, 6]
    assert shapes == [(3,), (3,)]
    assert func.vmap(func.grad(Square.apply))(numbers(False)).tolist() == [2, 4, 6]


def test_a_write_is_not_repeated():
    class Count(Op):
        def forward(self, count: Mut[Tensor], x: Tensor) -> Tensor:
            count.add_(1)
            return through_numpy(lambda x: x * 2, x)

    counts = torch.zeros(3)
    assert func.vmap(Count.apply)(counts, numbers(False)).tolist() == [2, 4, 6]
    assert counts.tolist() == [1, 1, 1]
    with pytest.raises(ContractError, match="writes to count, which is not batched"):
        func.vmap(Count.apply, (None, 0))(counts, numbers(False))
    assert counts.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["reference", "backward", "lists", "several"])
def test_an_empty_batch(kind):
    x = torch.ones(0, 3, requires_grad=True)
    assert gradient(lambda x: func.vmap(KINDS[kind])(x, x), x).shape == (0, 3)


def test_samples_of_different_sizes_are_refused():
    class Positive(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x[x > 0]

    assert func.vmap(Positive.apply)(torch.eye(2)).tolist() == [[1], [1]]
    with pytest.raises(ContractError, match="differ in shape"):
        func.vmap(Positive.apply)(torch.ones(2, 2).tril())


def test_a_loop_under_functionalize_writes_complex_values_with_gradients():
    class Squares(Op, namespace="gradient_vmap"):
        def forward(self, x: Mut[Tensor]) -> None:
            x.mul_(x.clone())

    def norm(x):
        Squares.apply(y := x * 1)
        return y.abs().sum()

    x = torch.rand(3, 2, dtype=torch.complex128)
    torch.testing.assert_close(func.grad(lambda x: func.functionalize(func.vmap(norm))(x).sum())(x), 2 * x)
