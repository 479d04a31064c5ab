"""A library of ops, and a model that uses each sort."""

import dataclasses
import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from declop import HigherOrderOp, Mut, Op, WithResiduals


class Base(Op, namespace="shipped"):
    pass


class Norm(Base):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        rstd = x.square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return WithResiduals(x * rstd * weight, rstd)

    def cpu(self, x, weight):
        rstd = torch.from_numpy(((x.detach().numpy() ** 2).mean(-1, keepdims=True) + self.eps) ** -0.5)
        return WithResiduals(x * rstd * weight, rstd)


class Mode(enum.Enum):
    TANH = 1
    RELU = 2


@dataclasses.dataclass
class Config:
    mode: Mode
    bias: Tensor | None = None


class Split(NamedTuple):
    parts: list[Tensor]
    label: str


class Activate(Base):
    def forward(self, x: Tensor, config: Config) -> Split:
        x = x if config.bias is None else x + config.bias
        return Split(list((x.tanh() if config.mode is Mode.TANH else x.relu()).chunk(2, -1)), "halves")


class ScaleByNumber(Base, name="scale", overload="number"):
    def forward(self, x: Tensor, by: float) -> Tensor:
        return x * by


class ScaleByTensor(Base, name="scale", overload="tensor"):
    def forward(self, x: Tensor, by: Tensor) -> Tensor:
        return x * by


class Accumulate(Base):
    def forward(self, total: Mut[Tensor], x: Tensor) -> None:
        total[1:].add_(x.sum(0)[1:])


class Decay(Base):
    def forward(self, xs: Mut[list[Tensor]]) -> list[Tensor]:
        return [x.mul_(0.5).sum() for x in xs]


class Twice(HigherOrderOp, namespace="shipped"):
    def forward(self, fn, x: Tensor) -> Tensor:
        return fn(fn(x))


class Block(Base):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        x = ScaleByNumber.apply(Norm(eps=0.5)(x, weight), 3)
        Accumulate.apply(x[0], x.clone())
        return Twice.apply(lambda t: ScaleByTensor.apply(t, weight).sin(), x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = Block.apply(Norm.apply(x, self.weight), self.weight)
        x = Twice.apply(lambda t: ScaleByTensor.apply(t, self.weight), x)
        first, second = Activate.apply(x, Config(Mode.TANH, self.weight)).parts
        Accumulate.apply(x[1], x.clone())
        return ScaleByTensor.apply(first, second) + Decay.apply([x])[0] + x.sum()


USED = (Block, Norm, Twice, Activate, Accumulate, ScaleByTensor, Decay)
"""What the model calls itself."""
