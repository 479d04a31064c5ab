"""Many calls, many ops, many tensors and many redefinitions. Work is counted, never timed."""

import gc
import sys
import weakref

import pytest
import torch
from torch import Tensor

import declop
from declop import DeclopError, Mut, Op, WithResiduals

from ..support import every_path, generally, run_python, through_dispatcher


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


def uncollected_blocks():
    sys._clear_type_cache()  # It holds up to 4,096 of the names that torch makes anew for each look-up.
    return sys.getallocatedblocks()


def calls_made_by(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_memory_is_flat_over_200_000_forward_and_backward_calls():
    class Square(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, x + x)

        def backward(self, grad, residuals):
            return grad * residuals

    def train(calls):
        for _ in range(calls // 100):
            y = x
            for _ in range(100):
                y = Square.apply(y)
            y.backward()

    def mixed(calls):
        train(calls - calls // 10)
        for path in (through_dispatcher, generally):
            with path():
                train(calls // 20)

    x = torch.zeros((), requires_grad=True)
    gc.disable()
    try:
        mixed(2_000)
        for _ in range(2_500):  # Each pass adds a tuple to a free list of Python's, until that holds 2,000.
            x.clone().backward()
        before = uncollected_blocks()
        mixed(200_000)
        assert uncollected_blocks() - before < 1_000
    finally:
        gc.enable()


@every_path
def test_a_list_of_10_000_tensors_takes_linear_work(path):
    class Halve(Op):
        def forward(self, xs: list[Tensor], counts: Mut[list[Tensor]]) -> list[Tensor]:
            torch._foreach_add_(counts, 1)
            return list(torch._foreach_mul(xs, 0.5))

        def backward(self, grad):
            return list(torch._foreach_mul(grad, 0.5)), None

    def work(count):
        xs = [torch.ones((), requires_grad=True) for _ in range(count)]
        counts = list(torch.zeros(count).unbind())
        counts = [view.detach() for view in counts]  # one storage, so that any two might overlap
        with path():
            torch.stack(Halve.apply(xs, counts)).sum().backward()
        assert (xs[-1].grad, counts[-1]) == (0.5, 1)

    work(2)
    assert calls_made_by(lambda: work(400)) < 4.5 * calls_made_by(lambda: work(100))
    work(10_000)


def test_the_10_000th_op_takes_no_more_work_than_the_first():
    source = """
        import torch, declop
        from tests.hardening.test_endurance import calls_made_by

        def define(number):
            class Shift(declop.Op, name=f"shift_{number}"):
                def forward(self, x: torch.Tensor) -> torch.Tensor:
                    return x + number
            return Shift

        def use(number):
            assert define(number).apply(torch.zeros(1)) == number

        use(10_001)
        first = calls_made_by(lambda: use(0))
        for number in range(1, 10_000):
            define(number)
        print(calls_made_by(lambda: use(10_000)) <= 1.05 * first, torch.ops.main.shift_5000(torch.zeros(1)).item())
    """
    assert run_python(source=source).stdout == "True 5000.0\n"


TEXT = """
class Scale(Op, namespace="redefined"):
    def forward(self, x: Tensor{more}) -> Tensor:
        return x * {factor}

    def backward(self, grad):
        return grad * {factor}
"""


def redefine(factor, changes_schema):
    names = {"Op": Op, "Tensor": Tensor, "__name__": "notebook"}
    exec(TEXT.format(factor=factor, more=f", unused: int = {factor}" * changes_schema), names)
    return names["Scale"]


def lost_by_looking_up(times):
    """Some builds of torch lose a few bytes with each function that they make for an op, as a new schema needs."""
    before = blocks()
    for _ in range(times):
        torch._C._jit_get_operation("aten::alias"), torch._C._get_operation_overload("aten::alias", "")
    return blocks() - before


def value_and_gradient(call):
    x = torch.ones((), requires_grad=True)
    y = call(x)
    return y.item(), torch.autograd.grad(y, x)[0].item()


@pytest.mark.parametrize("changes_schema", [False, True])
def test_1_000_redefinitions_leave_nothing_behind_and_mix_nothing(changes_schema):
    oldest = redefine(1, changes_schema)()
    compiled = torch.compile(lambda x: oldest(x), backend="aot_eager")
    assert value_and_gradient(compiled) == (1, 1)
    x = torch.ones((), requires_grad=True)
    pending = oldest(x)

    def churn(factors):
        for factor in factors:
            cls = redefine(factor, changes_schema)
            assert value_and_gradient(cls.apply) == value_and_gradient(torch.ops.redefined.scale) == (factor, factor)
        return weakref.ref(cls)

    early = churn(range(2, 100))
    before = blocks()
    latest = churn(range(100, 1001))
    assert blocks() - before < 900 + changes_schema * lost_by_looking_up(900) and early() is None

    assert torch.autograd.grad(pending, x)[0] == 1
    for call in (oldest, compiled):
        if changes_schema:
            with pytest.raises(Exception, match="another schema"):
                call(x)
        else:
            assert value_and_gradient(call) == (1000, 1000)
    declop.unregister(latest())
    with pytest.raises(DeclopError):
        oldest(x)
