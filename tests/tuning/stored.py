"""The op that `stored_calls.pt` and `stored_tuning.json` are for.

Those files stand for what users have stored, so never write them again with newer code. The calls were recorded on
torch 2.11, from `make_calls`. The tuning is typed in, to hold every form that an entry can have.
"""

import torch
from torch import Tensor

import declop
from declop import Op

ran = []


class Affine(Op, namespace="stored_calls"):
    shift: float = 0.0

    def forward(self, x: Tensor, weights: list[Tensor], generator: torch.Generator | None = None) -> Tensor:
        ran.append("forward")
        return x * sum(weights) + self.shift

    @declop.kernel("cpu", priority=2)
    def wide(self, x, weights, generator=None):
        ran.append("wide")
        return x * sum(weights) + self.shift

    @declop.kernel("cpu", priority=1)
    def narrow(self, x, weights, generator=None):
        ran.append("narrow")
        return x * sum(weights) + self.shift

    def backward(self, grad, x, weights):
        ran.append("backward")
        return grad * sum(weights), [grad * x for _ in weights]

    @declop.kernel("cpu", backward=True, contiguous=True)
    def wide_backward(self, grad, x, weights):
        ran.append("wide_backward")
        return grad * sum(weights), [grad * x for _ in weights]


def make_calls():
    grid, weight = torch.arange(12.0).reshape(3, 4), torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    for _ in range(3):
        Affine(shift=0.5)(grid.t(), [weight, weight, grid[:, 1]])
    Affine()(torch.eye(2).bfloat16(), [torch.ones(2)], torch.Generator().manual_seed(7))
