"""The plainest case: an elementwise op with a kernel for each device and each direction."""

from collections.abc import Iterator

import torch
from torch import Tensor

import declop
from declop import Op

from . import backends
from ._common import bad_shapes


class SwiGLU(Op, name="swiglu"):
    """silu(gate) * up. It saves its two arguments; plain PyTorch saves silu(gate) as well."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        self.validate(gate, up)
        return torch.nn.functional.silu(gate) * up

    @declop.kernel("cpu", when=backends.cpp_serves)
    def cpp(self, gate: Tensor, up: Tensor) -> Tensor:
        self.validate(gate, up)
        return backends.cpp.swiglu(gate, up)

    @declop.kernel("cuda", when=backends.triton_serves)
    @declop.kernel("cpu", when=backends.triton_serves, priority=1)
    def triton(self, gate: Tensor, up: Tensor) -> Tensor:
        self.validate(gate, up)
        out: Tensor = backends.load_triton().swiglu(gate, up)
        return out

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        opening = gate.sigmoid()
        return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening

    def backward_cpu(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        backend = backends.best(grad, gate, up)
        return backend.swiglu_backward(grad, gate, up) if backend else self.backward(grad, gate, up)

    backward_cuda = backward_cpu

    def validate(self, gate: Tensor, up: Tensor) -> None:
        if gate.shape != up.shape:
            raise bad_shapes(self, "gate and up in one shape", gate, up)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        yield 3 * torch.randn(3, 7, device=device), torch.randn(3, 7, device=device)
