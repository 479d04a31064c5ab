"""Kernels and gradients that are right on their samples, and wrong on other inputs."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import declop
from declop import Op, WithResiduals

SUBTLE = {}
CACHE = {}


def fails(*checks):
    def record(cls):
        SUBTLE[cls] = list(checks)
        return cls

    return record


class Subtle(Op, namespace="subtle"):
    def samples(self, device):
        yield (torch.randn(5, 7),)


class Softmax(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)


class RowSum(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)


class Lookup(Subtle):
    def forward(self, table: Tensor, index: Tensor) -> Tensor:
        return table[index]

    def samples(self, device):
        yield torch.randn(6, 3), torch.tensor([4, 0, 2, 1])


# values


@fails("values")
class ReluThatCopies(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()

    def cpu(self, x):
        return x.clone()

    def samples(self, device):
        yield (torch.rand(5, 7),)


@fails("values")
class KeepsTheMaximum(Softmax):
    def cpu(self, x):
        return x.exp() / x.exp().sum(-1, keepdim=True)


@fails("values")
class CachesByAddress(Softmax):
    def cpu(self, x):
        key = x.data_ptr(), x.shape, x.stride(), x.dtype
        if key not in CACHE:
            CACHE[key] = x.softmax(-1)
        return CACHE[key].clone()


@fails("values")
class EpsilonOutsideTheRoot(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def cpu(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)


@fails("values")
class VarianceFromMoments(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.var(-1, correction=0)

    def cpu(self, x):
        return (x.float().square().mean(-1) - x.float().mean(-1).square()).to(x.dtype)


@fails("values")
class LogarithmOfOnePlus(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs().log1p()

    def cpu(self, x):
        return (1 + x.abs()).log()


@fails("values")
class RoundsHalvesUp(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def cpu(self, x):
        return (x + 0.5).floor()


@fails("values")
class KeepsEveryTie(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter(-1, x.topk(2).indices, 1.0)

    def cpu(self, x):
        return (x >= x.topk(2).values[..., -1:]).to(x.dtype)


@fails("values")
class HasTheSlopeBuiltIn(Subtle):
    slope: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.slope)

    def cpu(self, x):
        return F.leaky_relu(x)


@fails("values")
class KeepsWhatItShouldDrop(Subtle, random=True):
    p: float = 0.5

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.p)

    def cpu(self, x):
        return x * (torch.rand_like(x) >= 1 - self.p)


@fails("values")
class AlwaysSums(Subtle):
    def forward(self, x: Tensor, reduction: Literal["sum", "mean"] = "sum") -> Tensor:
        return getattr(x, reduction)(-1)

    def cpu(self, x, reduction="sum"):
        return x.sum(-1)


@fails("values")
class IgnoresTheBias(Subtle):
    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return x.sin() if bias is None else x.sin() + bias

    def cpu(self, x, bias=None):
        return x.sin()


@fails("values")
class TakesTheMaskForALength(Subtle):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask).sum(-1)

    def cpu(self, x, mask):
        return (x * (torch.arange(x.shape[-1]) < mask.sum(-1, keepdim=True))).sum(-1)

    def samples(self, device):
        yield torch.randn(3, 5), torch.arange(5) < torch.tensor([[2], [5], [3]])


@fails("values")
class ClampsNegativeIndices(Lookup):
    def cpu(self, table, index):
        return table[index.clamp(min=0)]


@fails("values")
class OverwritesRepeatedRows(Lookup):
    def backward(self, grad, table, index):
        return torch.zeros_like(table).index_put((index,), grad), None


@fails("values")
class DividesTowardsZero(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x // 3

    def cpu(self, x):
        return x.div(3, rounding_mode="trunc")

    def samples(self, device):
        yield (torch.arange(10),)


@fails("values")
class GradientOfEveryMaximum(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def backward(self, grad, x, result):
        return grad * (x == result)


@fails("values")
class GradientOverflows(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def backward(self, grad, x):
        return grad * x.exp() / (1 + x.exp())


@fails("values")
class GradientForgetsTheBound(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(x)

    def backward(self, grad, x):
        return grad * (x > 0)


@fails("values")
class ClipsItsGradient(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def backward(self, grad):
        return (grad * 2).clamp(-100, 100)


@fails("values")
class CountsIgnoredTargets(Subtle):
    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(x, target)

    def cpu(self, x, target):
        return F.cross_entropy(x, target, reduction="none").mean()

    def samples(self, device):
        yield torch.randn(5, 7), torch.tensor([1, 2, 6, 0, 3])


# sizes


@fails("sizes")
class ReadsOneBlock(RowSum):
    def cpu(self, x):
        return x[..., :128].sum(-1)


@fails("sizes")
class DropsTheTail(RowSum):
    def cpu(self, x):
        return x[..., : x.shape[-1] // 8 * 8].sum(-1)

    def samples(self, device):
        yield (torch.randn(4, 16),)


@fails("sizes")
class PromisesTooMuch(RowSum):
    @declop.kernel("cpu", when=lambda op, x: x.shape[-1] >= 64)
    def long_rows(self, x):
        return x[..., : x.shape[-1] // 4 * 4].sum(-1)


@fails("sizes")
class SumsInItsOwnDtype(RowSum):
    def cpu(self, x):
        return sum(block.sum(-1) for block in x.split(4, -1))


@fails("sizes")
class Squeezes(RowSum):
    def cpu(self, x):
        return x.sum(-1, keepdim=True).squeeze()


@fails("sizes")
class PadsWithZeros(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(-1)

    def cpu(self, x):
        return F.pad(x, (0, -x.shape[-1] % 16)).amax(-1)

    def samples(self, device):
        yield (torch.randn(4, 16),)


@fails("sizes")
class ScalesByTheWrongSide(Subtle):
    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.mT / q.shape[-1] ** 0.5

    def cpu(self, q, k):
        return q @ k.mT / k.shape[-2] ** 0.5

    def samples(self, device):
        yield torch.randn(4, 4), torch.randn(4, 4)


@fails("sizes")
class GradientOfTheFirstRows(Subtle):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    def backward_cpu(self, grad, x, weight):
        return grad * weight, (grad * x)[:32].sum_to_size(weight.shape)

    def samples(self, device):
        yield torch.randn(5, 7), torch.randn(7)


@fails("sizes")
class BackwardKernelForLongRows(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    @declop.kernel("cpu", backward=True, when=lambda op, grad, x: x.shape[-1] >= 16)
    def long_rows(self, grad, x):
        return grad * x.cos() * (torch.arange(x.shape[-1]) < 64)


# Calls with gradients, and in other layouts


@fails("mutation")
class OverwritesWhenTransposed(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        return x.mul_(2).clone() if x.dim() == 2 and x.stride() == (1, len(x)) else x * 2


@fails("mutation")
class OverwritesIntermediates(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        return x * 2 if x.is_leaf else x.data.mul_(2).clone()


@fails("kernels")
class ResidualIfRequiresGrad(Subtle):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x.square().sum(), 2 * x if x.requires_grad else torch.zeros_like(x))

    def backward(self, grad, residuals):
        return grad * residuals


@fails("determinism")
class LeavesItsResultBehind(Subtle):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    def cpu(self, x):
        CACHE["last"] = x.exp()
        return CACHE["last"].clone()

    def backward_cpu(self, grad):
        return grad * CACHE["last"]
