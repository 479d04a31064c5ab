"""`check` tests the promise of `gufunc=`, forward and backward."""

import pytest
import torch
from torch import Tensor

from declop import Mut, Op
from declop.testing import check


class Normalise(Op, abstract=True, gufunc="(n),(n),()->(n)"):
    def forward(self, x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        result = (x - x.mean(-1, keepdim=True)) * weight
        return result if shift is None else result + shift[..., None]

    def backward_cpu(self, grad, x, weight):
        scaled = grad * weight
        return scaled - scaled.mean(-1, keepdim=True), grad * (x - x.mean(-1, keepdim=True)), grad.sum(-1)

    def samples(self, device):
        yield torch.randn(3), torch.randn(3)


def test_ops_that_broadcast_pass():
    class Sound(Normalise):
        def samples(self, device):
            yield torch.randn(3), torch.randn(3)
            yield torch.randn(2, 3), torch.randn(3), torch.randn(())

    class Scale(Op, gufunc="(n),()->"):
        def forward(self, x: Mut[Tensor], scale: Tensor) -> None:
            x.mul_(scale[..., None])

        def backward(self, grad_x, x, scale):
            return grad_x * scale[..., None], (grad_x * x).sum(-1)

        def samples(self, device):
            yield torch.randn(2, 3), torch.randn(())

    for op in (Sound, Scale):
        assert "passed  vmap\n" in str(check(op, only=["vmap"]))


def test_a_kernel_that_mixes_the_leading_dimensions_fails():
    class Mixes(Normalise):
        def cpu(self, x, weight, shift=None):
            return (x - x.mean()) * weight

    with pytest.raises(AssertionError, match=r"(?s)Mixes.cpu.*x of shape \(2, 3\).*gufunc= promises"):
        check(Mixes, only=["vmap"])


def test_a_kernel_that_takes_its_shape_from_one_argument_fails():
    class InPlace(Normalise):
        def cpu(self, x, weight, shift=None):
            return (x - x.mean(-1, keepdim=True)).mul_(weight)

        def vmap(self, dims, x, weight, shift=None):
            return self.forward(x, weight, shift)

    with pytest.raises(AssertionError, match=r"(?s)InPlace.cpu.*gufunc= promises"):
        check(InPlace, only=["vmap"])


@pytest.mark.parametrize("fault", ["mean", "sum"])
def test_a_backward_kernel_that_does_not_broadcast_fails(fault):
    class Backward(Normalise):
        def backward_cpu(self, grad, x, weight):
            scaled, d_weight = grad * weight, grad * (x - x.mean(-1, keepdim=True))
            if fault == "mean":
                return scaled - scaled.mean(), d_weight, None
            return scaled - scaled.mean(-1, keepdim=True), d_weight.reshape(-1, 3).sum(0), None

    check(Backward, only=["backward"])
    with pytest.raises(AssertionError, match=r"(?s)Backward.backward_cpu.*gufunc= promises"):
        check(Backward, only=["vmap"])
