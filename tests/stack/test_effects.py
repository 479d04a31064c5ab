import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from declop import DefinitionError, Mut, Op

from .support import compiled, exported

LOG = []


class Effect(Op, namespace="stack_effects", effects=True):
    pass


class Log(Effect):
    def forward(self, x: Tensor, label: str) -> None:
        LOG.append((label, (x.sum().item(), x.stride())))


class Say(Effect):
    def forward(self, label: str) -> None:
        LOG.append((label, None))


class Tap(Effect, inline=True):
    def forward(self, x: Tensor) -> Tensor:
        LOG.append(("tap", x.sum().item()))
        return x

    def fake(self, x):
        return torch.empty_like(x)

    def backward(self, grad):
        Log.apply(grad, "back")
        return grad


class Count(Effect):
    def forward(self, counter: Mut[Tensor], label: str) -> None:
        LOG.append((label, counter.add_(1).sum().item()))


def mixed(x):
    counter = torch.zeros(2)
    Log.apply(x * 3, "first")
    Log.apply((x.expand(2, 3) * torch.arange(2.0)[:, None]).T.contiguous(), "laid out")
    Say.apply("again")
    Count.apply(counter, "count")
    Say.apply("again")
    Tap.apply(x + 1)
    Count.apply(counter, "count")
    Log.apply(torch.tensor(7.0), "constant")
    Count.apply(torch.tensor(7.0), "written constant")
    Log.apply(x * 3, "first")
    return Tap.apply(x * 2) * 5


def logged(function, x):
    LOG.clear()
    for _ in range(2):
        y = function(x)
        if y.requires_grad:
            y.sum().backward()
    return LOG.copy()


@pytest.mark.parametrize("trains", [False, True])
def test_effects_come_as_often_and_in_the_same_order_when_compiled(trains):
    x = torch.ones(3, requires_grad=trains)
    expected = logged(mixed, x)
    assert len(expected) == 2 * (11 + trains)
    assert logged(compiled(mixed), x) == expected


def test_inductor_keeps_the_order_and_the_strides():
    x = torch.ones(3, requires_grad=True)
    assert logged(torch.compile(mixed, fullgraph=True), x) == logged(mixed, x)


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_keeps_the_order(decomposed):
    x = torch.ones(3)
    expected = logged(mixed, x)
    program = exported(mixed, x)
    program = program.run_decompositions() if decomposed else program
    assert logged(program.module(), x) == expected


def test_a_graph_with_nothing_but_effects_runs():
    LOG.clear()
    compiled(lambda x: Log.apply(x, "alone"))(torch.ones(3))
    assert LOG == [("alone", (3.0, (1,)))]


def test_a_compiled_checkpoint_does_not_repeat_an_effect():
    def step(x):
        return checkpoint(lambda x: Tap.apply(x * 2).sin(), x, use_reentrant=False)

    x = torch.ones(3, requires_grad=True)
    assert [label for label, _ in logged(compiled(step), x)] == ["tap", "back"] * 2
    torch.testing.assert_close(x.grad, 4 * (2 * x).cos())


def test_an_op_that_could_do_nothing_is_refused():
    with pytest.raises(DefinitionError, match="effects=True"):

        class Silent(Op):
            def forward(self, x: Tensor) -> None:
                LOG.append(x)
