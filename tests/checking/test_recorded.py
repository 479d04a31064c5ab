"""`check(op, calls=...)`: the recorded calls are the samples, however large and many."""

import pytest
import torch
from torch import Tensor

import declop
from declop import Op
from declop.testing import CheckError, check


def test_large_calls_are_compared_whole_and_run_only_a_few_times():
    sizes = []

    class Scale(Op):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        @declop.kernel("cpu", when=lambda op, x, weight: x.shape[-1] % 16 == 0)
        def vectorised(self, x, weight):
            sizes.append(x.shape)
            return weight * x

        def backward(self, grad, x, weight):
            return grad * weight, (grad * x).sum_to_size(weight.shape)

    with declop.record() as calls:
        for rows in (300, 301):
            Scale.apply(torch.randn(rows, 64), torch.randn(64))
    names = ["kernels", "mutation", "backward", "layouts", "determinism"]
    assert check(Scale, calls=calls, only=names).passed == names
    assert 3 <= sizes.count((301, 64)) <= 8 and len(sizes) > 100


def test_a_fault_that_only_one_whole_call_shows_is_found():
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def cpu(self, x):
            return 2 * x + (len(x) == 3001)

        def backward(self, grad):
            return 2 * grad + (len(grad) == 3002)

    with declop.record() as calls:
        for size in (3000, 3001, 3002):
            Double.apply(torch.randn(size))
    with pytest.raises(CheckError) as caught:
        check(Double, calls=calls, only=["kernels", "backward"])
    assert [failure.reproduce for failure in caught.value.report.failures] == [
        "declop.testing.check(Double, sample=1, calls=calls, only='kernels')",
        "declop.testing.check(Double, sample=2, calls=calls, only='backward')",
    ]


def test_calls_that_are_of_no_use_are_an_error():
    class Unused(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    with declop.record() as calls:
        pass
    with pytest.raises(CheckError, match="no call of it was recorded"):
        check(Unused, calls=calls)
    with pytest.raises(declop.ArgumentError, match=r"declop\.Calls\.load"):
        check(Unused, calls="calls.pt")
    with pytest.raises(declop.ArgumentError, match="both"):
        check(Unused, torch.ones(2), calls=calls)
