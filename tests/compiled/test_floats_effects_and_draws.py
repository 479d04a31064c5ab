"""What a compiler would take for constant, unused or equal, though it is not."""

import pytest
import torch
from torch import Tensor
from torch._higher_order_ops import while_loop

from declop import ContractError, Mut, Op

from ..stack.support import compiled, exported

LOG = []


class Base(Op, namespace="compiled_impure"):
    pass


class Cap(Base):
    low: float = 0.0

    def forward(self, x: Tensor, top: float, more: list[float] | None = None) -> Tensor:
        return x.clamp(self.low, top) + sum(more or ())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: Cap.apply(x * s, s + 0.5),
        lambda x, s: Cap.apply(x * s, 1.0, [s * 2, 1.0]),
        lambda x, s: Cap(low=s + 0.5)(-x * s, 100.0),
        lambda x, s: torch.ops.compiled_impure.cap(x * s, s + 0.5),
    ],
    ids=["argument", "list", "field", "torch.ops"],
)
def test_a_float_that_changes_is_not_stale(function):
    run, x, steps = torch.compile(function, fullgraph=True), torch.tensor(9.0), (1.0, 2.0, 3.0, 4.0)
    assert [run(x, s) for s in steps] == [function(x, s) for s in steps]


def test_an_int_that_changes_has_a_derived_gradient():
    class Power(Base):
        def forward(self, x: Tensor, p: int | float) -> Tensor:
            return x**p if isinstance(p, int) else (x + 1) ** p

    run, x = compiled(lambda x, p: Power.apply(x, p)), torch.tensor(2.0, requires_grad=True)
    assert [torch.autograd.grad(run(x, p), x)[0].item() for p in (2, 3, 4)] == [4, 12, 32]


def test_a_scalar_may_depend_on_data():
    class Add(Base):
        def forward(self, x: Tensor, y: torch.types.Number) -> Tensor:
            return x + y

    run = torch.compile(lambda x: Add.apply(x, x.max().item()), backend="eager", fullgraph=True)
    assert [run(torch.tensor([0.0, top])).tolist() for top in (1, 2)] == [[1, 2], [2, 4]]


class Log(Base, effects=True):
    def forward(self, x: Tensor, label: str) -> None:
        LOG.append((label, x.sum().item()))


class Count(Base, effects=True):
    def forward(self, x: Mut[Tensor]) -> None:
        LOG.append(("count", x.add_(1).sum().item()))


def branching(x, cond=torch.cond):
    def inner(x):
        Log.apply(x, "inner")
        return x * 5

    def loud(x):
        Log.apply(x * 7, "first")
        Count.apply(y := x.clone())
        Log.apply(x, "last")
        return cond(x.sum() > 2, inner, lambda x: x * 6, (y,))

    Log.apply(x * 2, "before")
    y = cond(x.sum() > 0, loud, lambda x: x - 1, (x,))
    Log.apply(x, "between")
    cond(x.sum() > 0, lambda x: x + 1, inner, (x,))  # Nothing uses this result.
    Log.apply(x * 3, "after")
    return y


def logged(function, *args):
    LOG.clear()
    return function(*args).tolist(), LOG.copy()


@pytest.mark.parametrize("how", ["traced", "inductor", "export"])
def test_effects_in_and_around_cond_run_in_order(how):
    if how == "export":
        run = exported(branching, torch.ones(2)).run_decompositions().module()
    else:
        run = compiled(branching) if how == "traced" else torch.compile(branching, fullgraph=True)
    for x in (torch.ones(2), torch.full((2,), 2.0), -torch.ones(2)):
        assert logged(run, x) == logged(branching, x, lambda test, yes, no, args: (yes if test else no)(*args))


@pytest.mark.parametrize("compiler", [compiled, torch.compile], ids=["traced", "inductor"])
def test_an_effect_in_a_loop_runs_on_each_turn(compiler):
    def body(x):
        Log.apply(x, "turn")
        return (x + 1,)

    run = compiler(lambda x: while_loop(lambda x: x.sum() < 3, body, (x,))[0], fullgraph=True)
    assert logged(run, torch.zeros(1)) == ([3], [("turn", 0), ("turn", 1), ("turn", 2)])


class Heard(Base):
    def forward(self, x: Tensor) -> Tensor:
        return x * x

    def backward(self, grad, x):
        Log.apply(grad, "backward")
        return 2 * x * grad


def loud(x):
    Log.apply(x, "forward")
    return Heard.apply(x)


def nested(x):
    return torch.cond(x.sum() > 1, loud, torch.neg, (x,)).square()


@pytest.mark.parametrize(("branch", "grad", "heard"), [(loud, 6, 2), (nested, 108, 36)])
def test_a_branch_that_trains_has_each_effect_once(branch, grad, heard):
    x = torch.full((2,), 3.0, requires_grad=True)
    run = compiled(lambda x: torch.cond(x.sum() > 0, branch, torch.neg, (x,)))
    found = logged(lambda: torch.autograd.grad(run(x).sum(), x)[0])
    assert found == ([grad, grad], [("forward", 6), ("backward", heard)])


class Read(Base, effects=True):
    def forward(self, x: Tensor) -> Tensor:
        return x + len(LOG)


class ReadWithRule(Read):
    def backward(self, grad):
        return grad


@pytest.mark.parametrize("op", [Read, ReadWithRule])
def test_a_branch_whose_gradient_needs_the_result_of_an_effect_is_refused(op):
    run = compiled(lambda x: torch.cond(x.sum() > 0, lambda x: op.apply(x).sin(), torch.neg, (x,)))
    with pytest.raises(Exception, match=rf"{ContractError.__name__}: compiled_impure::read\w* has effects=True"):
        run(torch.ones(2, requires_grad=True))


def test_equal_calls_of_a_random_backward_kernel_draw_apart():
    class Spike(Base, surrogate=True, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return (x > 0).float()

        def backward_cpu(self, grad):
            return grad * torch.rand_like(grad)

    x, y = torch.ones(8, requires_grad=True), torch.ones(8, requires_grad=True)
    compiled(lambda x, y: Spike.apply(x) + Spike.apply(y))(x, y).sum().backward()
    assert not torch.equal(x.grad, y.grad)


def test_equal_calls_of_a_backward_kernel_with_effects_both_run():
    class Tap(Base, effects=True):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        def backward_cpu(self, grad):
            LOG.append("back")
            return grad + 0

    LOG.clear()
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    compiled(lambda x, y: Tap.apply(x) + Tap.apply(y))(x, y).sum().backward()
    assert LOG == ["back", "back"]
