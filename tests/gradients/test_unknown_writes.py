"""Which arguments an op with `mutates="unknown"` counts as written, and a `Mut` list in a result."""

import pytest
import torch
from torch import Tensor

from declop import Mut, Op


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


either_way = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


class Product(Op, namespace="unknown_writes", mutates="unknown"):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return x * w


class ScaleFirst(Op, namespace="unknown_writes", mutates="unknown"):
    def forward(self, x: Tensor, w: Tensor) -> None:
        x.mul_(w)

    def backward(self, grad_x, x, w):
        return grad_x * w, grad_x * x


@either_way
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T], ids=["itself", "view"])
def test_a_parameter_that_other_ops_have_saved_is_not_written(wrap, view):
    x, w = torch.rand(3, 3, requires_grad=True), torch.nn.Parameter(torch.rand(3, 3))
    function = wrap(lambda y: Product.apply(y * w, view(w)))
    expected = torch.autograd.grad((x * w * w * view(w)).sum(), (x, w))
    for _ in range(4):
        torch.testing.assert_close(torch.autograd.grad(function(x * w).sum(), (x, w)), expected)


def test_a_graph_does_not_drop_a_write_to_a_parameter_silently():
    w = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="ScaleFirst has written to an argument that was a parameter"):
        compiled(lambda w: (ScaleFirst.apply(w, torch.full((3,), 2.0)), w + 1))(w)
    assert w.tolist() == [1, 1, 1]


def test_a_write_that_changes_no_value_keeps_its_derivative():
    for _ in range(4):
        x, w = torch.rand(3), torch.ones(3, requires_grad=True)
        y = x.clone()
        ScaleFirst.apply(y, w)
        torch.testing.assert_close(torch.autograd.grad((y + w).sum(), w)[0], x + 1)


@either_way
def test_a_written_list_can_be_returned(wrap):
    class DoubleAll(Op):
        def forward(self, xs: Mut[list[Tensor]]) -> Mut[list[Tensor]]:
            return [x.mul_(2) for x in xs]

    function = wrap(lambda x: sum(DoubleAll.apply([x * 1, x * 3])))
    for _ in range(4):
        x = torch.ones(2, requires_grad=True)
        total = function(x)
        assert total.tolist() == torch.autograd.grad(total.sum(), x)[0].tolist() == [8, 8]
