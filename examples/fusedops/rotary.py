"""An op that only writes to its arguments, and is differentiable all the same."""

from collections.abc import Iterator

import torch
from torch import Tensor

from declop import Mut, NoGrad, Op

from . import backends
from ._common import bad_shapes, wide


class Rotary(Op):
    """Rotary position embedding, in place: element i of each head turns with element i + width / 2."""

    def forward(self, q: Mut[Tensor], k: Mut[Tensor], cos: NoGrad[Tensor], sin: NoGrad[Tensor]) -> None:
        self.validate(q, k, cos, sin)
        q.copy_(_turned(q, cos, sin))
        k.copy_(_turned(k, cos, sin))

    @backends.cpp_kernel()
    def cpp(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.validate(q, k, cos, sin)
        backends.cpp.rotate(q, cos, sin)
        backends.cpp.rotate(k, cos, sin)

    @backends.triton_kernel()
    def triton(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.validate(q, k, cos, sin)
        backends.load_triton().rotate(q, cos, sin)
        backends.load_triton().rotate(k, cos, sin)

    def backward(self, grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The transpose of a rotation turns the other way, so the op is its own backward kernel."""
        grad_q, grad_k = grad_q.clone(), grad_k.clone()
        self(grad_q, grad_k, cos, -sin)
        return grad_q, grad_k

    def validate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        fits = q.dim() == k.dim() == 4 and cos.dim() == 2 and cos.shape == sin.shape
        if not (fits and q.shape[1::2] == k.shape[1::2] == (cos.shape[0], 2 * cos.shape[1])):
            expected = "q and k as [batch, length, heads, width], and cos and sin as [length, width / 2]"
            raise bad_shapes(self, expected, q, k, cos, sin)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        q, k, angles = (torch.randn(shape, device=device) for shape in [(2, 3, 4, 6), (2, 3, 2, 6), (3, 3)])
        yield q, k, angles.cos(), angles.sin()


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second = wide(x[..., :half]), wide(x[..., half:])
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
