"""Ops for the tests of the commands. None has `samples`."""

import torch
from torch import Tensor

import declop
from declop import Op


class Rectify(Op, namespace="commanded"):
    gain: float

    def forward(self, x: Tensor) -> Tensor:
        return x.relu() * self.gain

    @declop.kernel("cpu", priority=2)
    def clamping(self, x):
        return x.clamp(min=0) * self.gain

    @declop.kernel("cpu", priority=1)
    def copying(self, x):
        return x * self.gain


class Cube(Op, namespace="commanded"):
    def forward(self, x: Tensor) -> Tensor:
        return x**3

    def cpu(self, x):
        return x * x * x

    def backward(self, grad, x):
        return 2 * grad * x * x


class Negate(Op, namespace="commanded"):
    def forward(self, x: Tensor) -> Tensor:
        return -x

    def cpu(self, x):
        return x * -1


def save_calls(path):
    with declop.record() as calls:
        for rows in (2, 1, 1, 5):
            Rectify(gain=2.0)(torch.linspace(-1, 1, rows * 4).reshape(rows, 4))
        Cube.apply(torch.randn(3))
    calls.save(path)
    return str(path)
