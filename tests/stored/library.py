"""The ops that the stored files refer to, and the code that was stored, each beside the same in plain PyTorch.

Commit 03e7aa8 ran this module to write the files, so it uses only the API of that commit.
"""

import dataclasses
import enum
from typing import NamedTuple

import torch
from torch import Tensor

from declop import HigherOrderOp, Mut, Op, WithResiduals
from declop.ops import aten


class Base(Op, namespace="stored"):
    pass


class Mode(enum.Enum):
    TANH = 1
    RELU = 2


@dataclasses.dataclass(frozen=True)
class Limits:
    low: float
    high: float | None = None


class Halves(NamedTuple):
    parts: list[Tensor]
    label: str


class Activate(Base):
    mode: Mode = Mode.RELU
    limits: Limits = Limits(0.0)
    dims: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    scale: int | float = 1

    def forward(self, x: Tensor, biases: dict[str, Tensor]) -> Halves:
        x = (x + biases["first"] - biases["second"]).to(self.dtype)
        x = x.tanh() if self.mode is Mode.TANH else x.relu()
        x = x.clamp(self.limits.low, self.limits.high).flip(self.dims) * self.scale
        return Halves([part.clone() for part in x.chunk(2, -1)], "halves")


class Decay(Base):
    """It returns a list as well as writing to one, so functionalization needs a `declop_functional::` op."""

    def forward(self, xs: Mut[list[Tensor]], rate: float) -> list[Tensor]:
        return [x.mul_(rate).sum() for x in xs]


class Repeat(HigherOrderOp, namespace="stored"):
    times: int = 2

    def forward(self, fn, x: Tensor) -> Tensor:
        for _ in range(self.times):
            x = fn(x, shift=0.5)
        return x


class WithScale(Base):
    """A compiled graph cannot take a float from an op, so it calls this one through `declop::carried`."""

    dtype: torch.dtype = torch.float32

    def forward(self, x: Tensor, rows: int) -> tuple[Tensor, float]:
        return x.to(self.dtype) + rows, 0.25


class Bodiless(Base):
    """It has no derivative, so its backward graph holds `declop::missing_rule`."""

    def forward(self, x: Tensor) -> Tensor: ...

    def fake(self, x):
        return torch.empty_like(x)

    def cpu(self, x):
        return x * 2


class Branch(Base):
    """Its forward reads data, so its backward graph holds `declop::derived_backward`."""

    power: int = 2

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x**self.power * weight if x.sum() > 0 else -x

    def fake(self, x, weight):
        return torch.empty_like(x)


LOG = []


class Logged(Base, effects=True):
    """Its forward may run only once, so graphs hold `declop::taped` and `declop::taped_backward`."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        LOG.append(x.shape)
        return x.sin() * weight

    def fake(self, x, weight):
        return torch.empty_like(x)


class Scaled(Base):
    """It has a backward kernel, so its backward graph holds `stored::scaled_backward`."""

    factor: float = 1.0
    dtype: torch.dtype = torch.float32

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> WithResiduals[Tensor, Tensor]:
        exp = x.exp()
        return WithResiduals((exp * weight * self.factor).to(self.dtype), exp)

    def backward_cpu(self, grad: Tensor, weight: Tensor, residuals: Tensor):
        grad = grad.to(weight.dtype) * residuals * self.factor
        return grad * weight, grad.sum(0), None


ACTIVATE = Activate(mode=Mode.TANH, limits=Limits(-0.5, 0.75), dims=(0, 1), dtype=torch.float64, scale=3)
INSTANCES = {"activate": ACTIVATE, "repeat": Repeat(times=3), "imported": aten.Add()}
"""What the pickles hold."""


def forward(x, weight):
    first, second = ACTIVATE(x, {"first": weight, "second": x}).parts
    repeated = Repeat(times=3)(lambda t, shift: (t * weight + shift).sin(), x)
    decayed = x.clone()
    (total,) = Decay.apply([decayed], 0.5)
    return first, second, repeated, decayed, total


def plain_forward(x, weight):
    first, second = ((x + weight - x).double().tanh().clamp(-0.5, 0.75).flip(0, 1) * 3).chunk(2, -1)
    repeated = x
    for _ in range(3):
        repeated = (repeated * weight + 0.5).sin()
    return first, second, repeated, x * 0.5, (x * 0.5).sum()


def with_float_result(x):
    shifted, scale = WithScale(dtype=torch.float64)(x, x.shape[0])
    return shifted * scale


DIFFERENTIATED = {
    "missing_rule": (lambda x, weight: Bodiless.apply(x * weight), lambda x, weight: x * weight * 2),
    "derived_backward": (Branch(power=3), lambda x, weight: x**3 * weight if x.sum() > 0 else -x),
    "taped": (Logged(), lambda x, weight: x.sin() * weight),
    "backward_kernel": (Scaled(factor=1.5), lambda x, weight: x.exp() * weight * 1.5),
}
"""Functions that were stored together with their backward passes."""


def with_gradients(function):
    def joint(x, weight, grad):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        result = function(x, weight)
        return result.detach(), *torch.autograd.grad(result, [x, weight], grad, materialize_grads=True)

    return joint
