"""`recompute=False` past an op's first calls: one run of `forward`, the graph of plain code, and the same checks."""

import pytest
import torch
from torch import Tensor

from declop import ContractError, MissingRuleError, Op

from ..support import every_path


def leaf():
    return torch.randn(2, 3, requires_grad=True)


def nodes(tensor):
    found, node = [], tensor.grad_fn
    while node.next_functions:
        found, node = [*found, node.name()], node.next_functions[0][0]
    return found


@every_path
@pytest.mark.parametrize("body", [lambda x: x.sin() * 2, lambda x: x.sin().reshape(-1)], ids=["plain", "view"])
def test_the_graph_is_that_of_plain_code(path, body):
    runs = []

    class Once(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            runs.append(None)
            return body(x)

    x = leaf()
    with path():
        for _ in range(4):
            Once.apply(x)
        runs.clear()
        result = Once.apply(x)
    assert nodes(result) == nodes(body(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.add_(1).sum(), x) for y in (result, body(x))))
    assert len(runs) == 1


@every_path
def test_results_are_still_checked(path):
    weight, bodies = leaf(), [torch.sin]

    class Once(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return bodies[-1](x)

    x = 2 * leaf()

    def call(body):
        bodies.append(body)
        return Once.apply(x)

    with path():
        for _ in range(8):
            Once.apply(x)
        assert call(lambda x: x).data_ptr() != x.data_ptr() != call(lambda x: x[0]).data_ptr()
        assert call(lambda x: weight.t()).data_ptr() != weight.data_ptr()
        assert call(lambda x: x.sin().unbind()[0]).zero_().sum() == 0
        with pytest.raises(MissingRuleError, match="no result of forward depends"):
            call(lambda x: x.detach() * 2).sum().backward()
        with pytest.raises(ContractError, match="did not return what"):
            call(lambda x: (x, x))
        torch.testing.assert_close(call(lambda x: torch.from_numpy(x.numpy() * 2)), 2 * x)


@every_path
def test_later_calls_are_checked_now_and_then(path):
    through_numpy = []

    class Once(Op, recompute=False):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * (torch.from_numpy(y.detach().numpy()) if through_numpy else y)

    x, y = leaf(), leaf()
    with path():
        for _ in range(7):
            Once.apply(x, y)
        through_numpy.append(True)
        with pytest.raises(MissingRuleError, match="autograd does not see"):
            Once.apply(x, y).sum().backward()
