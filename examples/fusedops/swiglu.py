"""The plainest case: an elementwise op with a kernel for each device and each direction."""

from collections.abc import Iterator

import torch
from torch import Tensor

from declop import Op

from . import backends
from ._common import bad_shapes


class SwiGLU(Op, name="swiglu"):
    """silu(gate) * up. It saves its two arguments; plain PyTorch saves silu(gate) as well."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.shape != up.shape:
            raise bad_shapes(self, "gate and up in one shape", gate, up)
        return torch.nn.functional.silu(gate) * up

    @backends.cpp_kernel()
    def cpp(self, gate: Tensor, up: Tensor, *, out: Tensor) -> None:
        """The shape of `out` comes from `forward`, which has therefore checked the arguments."""
        backends.cpp.swiglu(gate, up, out)

    @backends.triton_kernel()
    def triton(self, gate: Tensor, up: Tensor, *, out: Tensor) -> None:
        backends.load_triton().swiglu(gate, up, out)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        opening = gate.sigmoid()
        return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening

    @backends.cpp_kernel(backward=True)
    def cpp_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return backends.cpp.swiglu_backward(grad, gate, up)

    @backends.triton_kernel(backward=True)
    def triton_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> object:
        return backends.load_triton().swiglu_backward(grad, gate, up)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        yield 3 * torch.randn(3, 7, device=device), torch.randn(3, 7, device=device)
