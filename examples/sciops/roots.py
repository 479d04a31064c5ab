"""A root finder. Its gradient comes from the equation that the root satisfies, and not from the solver's steps."""

import numpy as np
import torch
from scipy.optimize.elementwise import find_root
from torch import Tensor

import declop
from declop import Op


class Kepler(Op, gufunc="(),()->()"):
    """The eccentric anomaly of an orbit: the root E of `E - eccentricity * sin(E) = mean`, for |eccentricity| < 1."""

    def forward(self, mean: Tensor, eccentricity: Tensor) -> Tensor: ...

    @declop.kernel("cpu", numpy=True)
    def cpu(self, mean, eccentricity):
        args = mean.astype(np.float64), eccentricity.astype(np.float64)
        return find_root(lambda root, m, e: root - e * np.sin(root) - m, (args[0] - 1, args[0] + 1), args=args).x

    def backward(self, grad, eccentricity, result):
        """The implicit function theorem. Autograd follows `result`, so this can be differentiated in turn."""
        grad_mean = grad / (1 - eccentricity * result.cos())
        return grad_mean, grad_mean * result.sin()

    def samples(self, device):
        yield torch.randn(2, 3, device=device), 0.8 * torch.rand(3, device=device)
