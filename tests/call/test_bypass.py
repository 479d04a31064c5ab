"""Calls to `torch.ops` that go straight to the kernel. To a caller, they are calls to the dispatcher like any other."""

import copy
import inspect
import math

import pytest
import torch
from torch import Tensor

import declop
from declop import Op, WithResiduals

from ..support import Module, generally, through_dispatcher


class Probe(Op, namespace="bypass"):
    """Tells whether the call went past the dispatcher."""

    def forward(self, x: Tensor, k: float = 0.0) -> Tensor:
        return torch.tensor(float(any(frame.function == "_d_overload_fast_path" for frame in inspect.stack(0))))

    def backward(self, grad):
        return None


class Echo(Op, namespace="bypass"):
    limit: float = math.inf

    def forward(self, x: Tensor, k: float = 0.0, sizes: list[int] | None = None) -> Tensor:
        if k == 13:
            raise TypeError("unlucky")
        return torch.tensor([math.copysign(1, k), k, self.limit, *(sizes or ())])


@pytest.mark.parametrize("op", [torch.ops.bypass.probe, torch.ops.bypass.probe.default], ids=["packet", "overload"])
def test_plain_calls_go_past_the_dispatcher(op):
    x = torch.ones(1)
    op(x)
    assert op(x) and op(x=x, k=1.0) and op(x.double().requires_grad_())
    assert not op(x, 1)  # the dispatcher makes that a float
    with through_dispatcher():
        assert not op(x)


@pytest.mark.parametrize("make", [torch.compile, lambda f: torch.export.export(f, (torch.ones(1),)).module()])
def test_graphs_go_past_the_dispatcher(make):
    run = make(Module(Probe()))
    assert [run(torch.ones(1)).item() for _ in range(3)][-1] == 1


def outcome(op, args, kwargs):
    try:
        return op(*args, **kwargs).tolist()
    except Exception as error:
        return type(error), str(error)


X = torch.ones(1)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((X,), {}),
        ((X, -0.0), {}),
        ((X, 2.0, (3, 4)), {"limit": 5.0}),
        ((X, 2.0, [3, 2**70]), {}),
        ((X, 13.0), {}),
        ((), {}),
        ((X, 1.0, None, 2.0), {}),
        ((X,), {"x": X}),
        ((X,), {"other": 1}),
        ((1.0,), {}),
        ((None,), {}),
        ((X, "2"), {}),
    ],
)
@pytest.mark.parametrize("op", [torch.ops.bypass.echo, torch.ops.bypass.echo.default], ids=["packet", "overload"])
def test_values_and_errors_are_the_dispatchers(op, args, kwargs):
    with generally():
        expected = outcome(op, args, kwargs)
    assert [outcome(op, args, kwargs) for _ in range(2)] == [expected] * 2


def test_a_list_that_the_caller_changes_later_does_not_reach_backward():
    class Weigh(Op, namespace="bypass"):
        def forward(self, pair: tuple[Tensor, list[float]]) -> Tensor:
            return pair[0] * pair[1][0]

        def backward(self, grad, pair):
            return grad * pair[1][0], None

    x = torch.ones((), requires_grad=True)
    for _ in range(3):
        weights = [2.0]
        result = torch.ops.bypass.weigh(x, weights)
        weights[0] = 5.0
        assert torch.autograd.grad(result, x)[0] == 2


def test_an_exported_graph_trains_with_the_strides_that_it_was_traced_with():
    class Turned(Op, namespace="bypass"):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x.exp(), x.exp())

        def cpu(self, x):
            return WithResiduals(x.exp().T.contiguous().T, x.exp())

        def backward(self, grad, residuals):
            return grad * residuals

    x = torch.randn(2, 3, requires_grad=True)
    run = torch.export.export(Module(lambda x: Turned.apply(x).view(-1)), (x,)).module()
    for _ in range(3):
        result = run(x)
        torch.testing.assert_close((result, *torch.autograd.grad(result.sum(), x)), (x.exp().view(-1), x.exp()))
    assert not torch.ops.bypass.turned(x)[1].requires_grad


def test_a_graph_that_goes_past_the_dispatcher_is_still_held_to_its_fake():
    class Count(Op, namespace="bypass"):
        def forward(self, x: Tensor) -> tuple[Tensor, int]:
            return x + 1, int((x > 0).sum())

        def fake(self, x):
            return torch.empty_like(x), 2

    run = torch.compile(lambda x: torch.mul(*Count.apply(x)), backend="aot_eager", fullgraph=True)
    assert [run(torch.ones(2)).tolist() for _ in range(3)] == [[4, 4]] * 3
    with pytest.raises(declop.ContractError, match="other than what traced code assumes"):
        run(torch.zeros(2))


def test_a_packet_chooses_among_overloads_that_come_later():
    class First(Op, namespace="bypass", name="several"):
        def forward(self, x: Tensor, k: float) -> Tensor:
            return x * k

    packet = torch.ops.bypass.several
    assert [packet(X, 2.0) for _ in range(3)] == [2] * 3

    class Second(Op, namespace="bypass", name="several", overload="text"):
        def forward(self, x: Tensor, k: str) -> Tensor:
            return x * len(k)

    assert packet(X, "abc") == 3 and packet(X, 2.0) == 2
    declop.unregister(First)
    with pytest.raises(RuntimeError):
        packet(X, 2.0)


def test_a_held_overload_follows_a_new_definition():
    def define(factor):
        class Again(Op, namespace="bypass"):
            def forward(self, x: Tensor) -> Tensor:
                return x * factor

    define(2)
    overload = torch.ops.bypass.again.default
    table = {overload: "found"}
    assert [overload(X) for _ in range(3)] == [2] * 3
    define(3)
    assert [overload(X) for _ in range(3)] == [3] * 3
    assert table[copy.deepcopy(torch.ops.bypass.again.default)] == "found"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_torchscript_still_knows_the_packet():
    def scripted(x):
        return torch.ops.bypass.echo(x, 2.0, limit=4.0)

    assert torch.jit.script(scripted)(X).tolist() == [1, 2, 4]
