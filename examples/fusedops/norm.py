"""An op that writes to an argument, and leaves a residual for its backward kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

import declop
from declop import Mut, Op, WithResiduals

from . import backends
from ._common import bad_shapes, wide


class AddRMSNorm(Op):
    """Add x to `residual` in place, and return the sum with each row scaled to unit root mean square, times weight."""

    eps: float = 1e-6

    def forward(self, x: Tensor, residual: Mut[Tensor], weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        self.validate(x, residual, weight)
        total = wide(residual.add_(x))
        rstd = torch.rsqrt(total.square().mean(-1) + self.eps)
        return WithResiduals((total * rstd[..., None] * weight).to(x.dtype), rstd)

    @declop.kernel("cpu", when=backends.cpp_serves)
    def cpp(self, x: Tensor, residual: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        self.validate(x, residual, weight)
        return WithResiduals(*backends.cpp.add_rms_norm(x, residual, weight, self.eps))

    @declop.kernel("cuda", when=backends.triton_serves)
    @declop.kernel("cpu", when=backends.triton_serves, priority=1)
    def triton(self, x: Tensor, residual: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        self.validate(x, residual, weight)
        return WithResiduals(*backends.load_triton().add_rms_norm(x, residual, weight, self.eps))

    def backward(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This computes rstd again, so it can be differentiated in turn although x was not saved."""
        total, grad = wide(new_residual), wide(grad)
        rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + self.eps)
        normed, scaled = total * rstd, grad * weight
        grad_x = grad_residual + rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, grad_x, (grad * normed).sum_to_size(weight.shape)

    def backward_cpu(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor, residuals: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend = backends.best(grad, new_residual, weight)
        if backend is None:
            return self.backward(grad, grad_residual, new_residual, weight)
        grad_x, grad_weight = backend.add_rms_norm_backward(grad, grad_residual, new_residual, weight, residuals)
        return grad_x, grad_x, grad_weight

    backward_cuda = backward_cpu

    def validate(self, x: Tensor, residual: Tensor, weight: Tensor) -> None:
        if x.shape != residual.shape or weight.dim() != 1 or x.shape[-1:] != weight.shape:
            raise bad_shapes(self, "x and residual as [..., width] and weight as [width]", x, residual, weight)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        yield torch.randn(2, 3, 5, device=device), torch.randn(2, 3, 5, device=device), torch.randn(5, device=device)
