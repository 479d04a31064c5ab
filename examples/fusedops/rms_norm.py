"""An op that `declop.Fuser` can put into a stock model, with a second spelling for models that round earlier."""

from collections.abc import Iterator

import torch
from torch import Tensor

import declop
from declop import Op, WithResiduals

from . import backends
from ._common import bad_shapes, wide


class RMSNorm(Op):
    """Scale each row of x to unit root mean square, times weight."""

    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        if weight.dim() != 1 or x.shape[-1:] != weight.shape:
            raise bad_shapes(self, "x as [..., width] and weight as [width]", x, weight)
        rows = wide(x)
        rstd = self._rstd(rows)
        return WithResiduals((rows * rstd * weight).to(x.dtype), rstd.squeeze(-1))

    @declop.spelling
    def rounding_first(self, x: Tensor, weight: Tensor) -> Tensor:
        """Llama and Qwen go back to half precision before they apply the weight."""
        rows = wide(x)
        return ((rows * self._rstd(rows)).to(x.dtype) * weight).to(x.dtype)

    def _rstd(self, rows: Tensor) -> Tensor:
        return torch.rsqrt(rows.square().mean(-1, keepdim=True) + self.eps)

    @backends.cpp_kernel()
    def cpp(self, x: Tensor, weight: Tensor, *, out: WithResiduals[Tensor, Tensor]) -> None:
        backends.cpp.rms_norm(x, weight, self.eps, out.result, out.residuals)

    @backends.triton_kernel()
    def triton(self, x: Tensor, weight: Tensor, *, out: WithResiduals[Tensor, Tensor]) -> None:
        backends.load_triton().add_rms_norm(None, x, weight, self.eps, out.result, out.residuals)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows, grad = wide(x), wide(grad)
        rstd = self._rstd(rows)
        normed, scaled = rows * rstd, grad * weight
        grad_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum_to_size(weight.shape)

    @backends.cpp_kernel(backward=True)
    def cpp_backward(self, grad: Tensor, x: Tensor, weight: Tensor, *, residuals: Tensor) -> tuple[Tensor, Tensor]:
        return backends.cpp.rms_norm_backward(grad, x, weight, residuals)

    @backends.triton_kernel(backward=True)
    def triton_backward(self, grad: Tensor, x: Tensor, weight: Tensor, *, residuals: Tensor) -> object:
        return backends.load_triton().add_rms_norm_backward(grad, None, x, weight, residuals, False)[1:]

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        yield torch.randn(2, 3, 5, device=device), torch.randn(5, device=device)
