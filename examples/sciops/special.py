"""A special function. Its derivative is written with the op itself, so that one rule gives every order."""

import scipy.special
import torch
from torch import Tensor

import declop
from declop import NoGrad, Op


class BesselJ(Op, gufunc="(),()->()"):
    """The Bessel function of the first kind. `order` and `x` broadcast against each other."""

    def forward(self, order: NoGrad[Tensor], x: Tensor) -> Tensor: ...

    @declop.kernel("cpu", numpy=True)
    def cpu(self, order, x):
        return scipy.special.jv(order, x)

    def backward(self, grad, order, x):
        slope = (self(order - 1, x) - self(order + 1, x)) / 2
        return grad * slope.conj()

    def samples(self, device):
        yield torch.arange(3, device=device)[:, None], 1 + torch.rand(4, device=device)
