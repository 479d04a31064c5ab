"""An op that writes to an argument, and leaves a residual for its backward kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from declop import Mut, Op, WithResiduals

from . import backends
from ._common import bad_shapes, wide


class AddRMSNorm(Op):
    """Add x to `residual` in place, and return the sum with each row scaled to unit root mean square, times weight."""

    eps: float = 1e-6

    def forward(self, x: Tensor, residual: Mut[Tensor], weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        if x.shape != residual.shape or weight.dim() != 1 or x.shape[-1:] != weight.shape:
            raise bad_shapes(self, "x and residual as [..., width] and weight as [width]", x, residual, weight)
        total = wide(residual.add_(x))
        rstd = torch.rsqrt(total.square().mean(-1) + self.eps)
        return WithResiduals((total * rstd[..., None] * weight).to(x.dtype), rstd)

    @backends.cpp_kernel()
    def cpp(self, x: Tensor, residual: Tensor, weight: Tensor, *, out: WithResiduals[Tensor, Tensor]) -> None:
        backends.cpp.add_rms_norm(x, residual, weight, self.eps, out.result, out.residuals)

    @backends.triton_kernel()
    def triton(self, x: Tensor, residual: Tensor, weight: Tensor, *, out: WithResiduals[Tensor, Tensor]) -> None:
        backends.load_triton().add_rms_norm(x, residual, weight, self.eps, out.result, out.residuals)

    def backward(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This computes rstd again, so it can be differentiated in turn although x was not saved."""
        total, grad = wide(new_residual), wide(grad)
        rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + self.eps)
        normed, scaled = total * rstd, grad * weight
        grad_x = grad_residual + rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, grad_x, (grad * normed).sum_to_size(weight.shape)

    @backends.cpp_kernel(backward=True)
    def cpp_backward(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor, *, residuals: Tensor
    ) -> object:
        return backends.cpp.add_rms_norm_backward(grad, grad_residual, new_residual, weight, residuals)

    @backends.triton_kernel(backward=True, deterministic=False)
    def triton_backward(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor, *, residuals: Tensor
    ) -> object:
        return backends.load_triton().add_rms_norm_backward(grad, grad_residual, new_residual, weight, residuals, True)

    @backends.triton_kernel(backward=True)
    def ordered_backward(
        self, grad: Tensor, grad_residual: Tensor, new_residual: Tensor, weight: Tensor, *, residuals: Tensor
    ) -> object:
        """It takes over under `torch.use_deterministic_algorithms(True)`."""
        return backends.load_triton().add_rms_norm_backward(grad, grad_residual, new_residual, weight, residuals, False)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        yield torch.randn(2, 3, 5, device=device), torch.randn(2, 3, 5, device=device), torch.randn(5, device=device)
