"""A small library, for the command line and the plug-in."""

import torch
from torch import Tensor

from declop import Op


class Scale(Op, namespace="checked"):
    by: float

    def forward(self, x: Tensor) -> Tensor:
        return x * self.by

    def cpu(self, x):
        print("a kernel that prints")
        return self.by * x

    def samples(self, device):
        yield (torch.randn(3, 4, device=device),)


double = Scale(by=2.0)


class Square(Op, namespace="checked"):
    def forward(self, x: Tensor) -> Tensor:
        return x * x

    def backward(self, grad, x):
        return grad * x

    def samples(self, device):
        yield (torch.randn(3, 4, device=device),)


class Unsampled(Op, namespace="checked"):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1
