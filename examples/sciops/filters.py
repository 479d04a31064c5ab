"""A linear transform. The op and its adjoint are both opaque, and `linear=` makes every derivative out of the two."""

import scipy.signal
import torch
from torch import Tensor

import declop
from declop import Op


class LinearFilter(Op, linear="x", gufunc="(n)->(n)"):
    """A recursive filter along the last dimension, given by the coefficients of its transfer function."""

    numerator: tuple[float, ...]
    denominator: tuple[float, ...] = (1.0,)

    def forward(self, x: Tensor) -> Tensor: ...

    @declop.kernel("cpu", numpy=True)
    def cpu(self, x):
        return scipy.signal.lfilter(self.numerator, self.denominator, x)

    @declop.kernel("cpu", numpy=True, backward=True)
    def backward_cpu(self, grad):
        """The adjoint of a filter is the same filter, run backwards in time."""
        return self.cpu(grad[..., ::-1])[..., ::-1]

    def samples(self, device):
        yield declop.testing.Sample(torch.randn(2, 6, device=device), numerator=(0.3, 0.2), denominator=(1.0, -0.5))
