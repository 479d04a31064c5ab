"""The checks `values` and `sizes`: what they find, what they let pass, and what they report."""

import math
import re

import pytest
import torch
from torch import Tensor

import declop
from declop import Op
from declop.testing import CheckError, check

from . import honest, subtle, zoo


def failure_of(*args, **kwargs):
    with pytest.raises(CheckError) as caught:
        check(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize("op", subtle.SUBTLE, ids=lambda op: op.__name__)
def test_a_fault_that_the_sample_hides_is_found(op):
    assert failure_of(op, only=["kernels", "mutation", "determinism", *subtle.SUBTLE[op]]).failed == subtle.SUBTLE[op]


@pytest.mark.parametrize(
    "op", [subtle.KeepsTheMaximum, subtle.CachesByAddress, subtle.DropsTheTail, zoo.FailsWhenEmpty]
)
def test_one_fault_gets_one_name(op):
    assert (
        failure_of(op, only=["kernels", "layouts", "determinism", "values", "sizes"]).failed
        == (subtle.SUBTLE | zoo.ZOO)[op]
    )


@pytest.mark.parametrize("op", honest.IN_FLOAT32, ids=lambda op: op.__name__)
def test_an_honest_kernel_passes(op):
    assert check(op, only=["values", "sizes"]).passed == ["values", "sizes"]


@pytest.mark.parametrize(("op", "dtype"), honest.IN_SHORT_FLOATS)
def test_an_honest_kernel_passes_in_a_short_float(op, dtype):
    assert check(op(dtype=dtype), only=["values", "sizes"]).passed == ["values", "sizes"]


def test_a_failure_is_shrunk_and_can_be_run_again():
    error = failure_of(subtle.ReadsOneBlock, only="sizes")
    assert "\nReadsOneBlock()(torch.ones([1, 129]))\n" in error.report.failures[0].problem
    with pytest.raises(CheckError) as again:
        eval(error.report.failures[0].reproduce, {"declop": declop, **vars(subtle)})
    assert str(again.value) == str(error)
    line = re.search(r"ReluThatCopies\(\)\(torch.*", str(failure_of(subtle.ReluThatCopies, only="values")))[0]
    wrong = eval(line, vars(subtle))
    assert wrong.shape == (1, 1) and wrong < 0


def test_nan_and_infinity_are_tried_only_on_request():
    class Relu(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.relu()

        def cpu(self, x):
            return torch.where(x > 0, x, 0)

    assert check(Relu, torch.randn(4), only="values").passed == ["values"]
    error = failure_of(Relu, torch.randn(4), only="values", nonfinite=True)
    assert "float('nan')" in str(error) and "nonfinite=True" in str(error)


def test_a_kernel_gets_only_inputs_that_forward_takes():
    seen = []

    class Pick(Op):
        def forward(self, pairs: Tensor, index: Tensor) -> Tensor:
            first, second = pairs.unbind(1)
            return (first.log() + second).index_select(0, index)

        def cpu(self, pairs, index):
            seen.append((pairs.clone(), index.clone()))
            return self.forward(pairs, index)

    check(Pick, torch.rand(5, 2) + 0.1, torch.tensor([4, 0, 2]), only="sizes")
    large = [(pairs, index) for pairs, index in seen if pairs.shape != (5, 2) or index.shape != (3,)]
    assert {1, 129, 1025} <= {len(pairs) for pairs, _ in large} & {len(index) for _, index in large}
    for pairs, index in large:
        assert pairs.shape[1] == 2 and ((index >= 0) & (index < len(pairs))).all()
        assert pairs[index, 0].log().isfinite().all()


def test_a_loop_that_never_ends_on_some_values_is_given_up():
    class Halve(Op):
        def forward(self, x: Tensor) -> Tensor:
            while x.max() > 1e-3:
                x = x / 2 if x.max() < 1e5 else x + 0
            return x.clone()

        def cpu(self, x):
            return self.forward(x)

    assert check(Halve, torch.tensor([3.0, 0.7]), only="values").passed == ["values"]


def test_every_backward_kernel_is_checked():
    class Sine(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

        @declop.kernel("cpu", backward=True, priority=1)
        def right(self, grad, x):
            return grad * x.cos()

        @declop.kernel("cpu", backward=True)
        def wrong(self, grad, x):
            return -grad * x.cos()

        @declop.kernel("cpu", backward=True, priority=2, when=lambda op, grad, x: x.dim() == 3)
        def elsewhere(self, grad, x):
            return torch.full_like(x, math.nan)

    report = failure_of(Sine, torch.randn(4), only="backward").report
    assert [failure.method for failure in report.failures] == ["Sine.wrong"]
    assert "`when`" in report.skipped["backward: elsewhere"]


def test_finite_differences_decide_for_a_solver():
    class CubeRoot(Op):
        """Autograd follows the ends of the bracket, and not the root."""

        factor: float = 3.0

        def forward(self, x: Tensor) -> Tensor:
            low, high = torch.zeros_like(x), x + 1
            for _ in range(16):
                middle = (low + high) / 2
                low, high = middle.where(middle**3 < x, low), high.where(middle**3 < x, middle)
            return (low + high) / 2

        def backward(self, grad, result):
            return grad / (self.factor * result**2)

    x = torch.rand(4) + 1
    assert check(CubeRoot, x, only="backward").passed == ["backward"]
    assert check(CubeRoot, x, only=["jvp", "values", "sizes"]).passed == ["jvp", "sizes"]
    assert failure_of(CubeRoot(factor=3.3), x, only="backward").failed == ["backward"]
