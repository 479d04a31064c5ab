"""Broken ops, with one realistic fault each, and the checks that must name it.

`python -m tests.checking.score` gives the score of `check` and of `torch.library.opcheck` on them.
"""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import declop
from declop import Mut, Needs, Op, WithResiduals

from .raw import floats, longs

ZOO = {}


def fails(*checks):
    def record(cls):
        ZOO[cls] = list(checks)
        return cls

    return record


class Broken(Op, namespace="zoo"):
    def samples(self, device):
        yield (torch.randn(5, 12, device=device),)


class Binary(Broken):
    def samples(self, device):
        yield torch.randn(5, 12, device=device), torch.randn(5, 12, device=device)


def only_float32(*tensors):
    if any(tensor.dtype is not torch.float32 for tensor in tensors):
        raise TypeError("float32 only")


# kernels


@fails("kernels")
class BiasedVariance(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.var(-1)

    def cpu(self, x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)


@fails("kernels")
class ApproximateGelu(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def cpu(self, x):
        return F.gelu(x, approximate="tanh")


@fails("kernels")
class SkipsLastBlock(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    def cpu(self, x):
        out = torch.zeros_like(x)
        for block in range(x.shape[1] // 8):
            out[:, 8 * block : 8 * block + 8] = x[:, 8 * block : 8 * block + 8].exp()
        return out


@fails("kernels")
class UnstableSoftmax(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def cpu(self, x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    def samples(self, device):
        yield (100 * torch.randn(5, 12, device=device),)


@fails("kernels")
class Bfloat16OffByOne(Broken):
    """It divides by 31 and not by 32: 3%, or four units in the last place."""

    def forward(self, x: Tensor) -> Tensor:
        return x.square().mean(-1)

    def cpu(self, x):
        return x.square().sum(-1) / (x.shape[-1] - 1)

    def samples(self, device):
        yield (torch.randn(32, 32, dtype=torch.bfloat16, device=device),)


@fails("kernels")
class AccumulatesInBfloat16(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def cpu(self, x):
        return sum(x.unbind(-1))

    def samples(self, device):
        yield (torch.rand(2, 600, dtype=torch.bfloat16, device=device),)


@fails("kernels")
class SilentDowncast(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def cpu(self, x):
        return x.float().sin().to(x.dtype)

    def samples(self, device):
        yield (torch.randn(5, 12, dtype=torch.float64, device=device),)


@fails("kernels")
class IgnoresField(Broken):
    slope: float = 0.2

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.slope)

    def cpu(self, x):
        return F.leaky_relu(x)


@fails("kernels")
class OtherResidual(Broken):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        inverse = x.norm(dim=-1, keepdim=True).reciprocal()
        return WithResiduals(x * inverse, inverse)

    def cpu(self, x):
        norm = x.norm(dim=-1, keepdim=True)
        return WithResiduals(x / norm, norm)

    def backward(self, grad, x, result, residuals):
        return (grad - result * (grad * result).sum(-1, keepdim=True)) * residuals


@fails("kernels")
class ForgetsToUpdate(Binary):
    def forward(self, x: Tensor, residual: Mut[Tensor]) -> Tensor:
        return residual.add_(x).relu()

    def cpu(self, x, residual):
        residual = residual + x
        return residual.relu()


@fails("kernels")
class SecondKernelIsWrong(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    @declop.kernel("cpu", priority=1, when=lambda op, x: x.shape[-1] <= 64)
    def short(self, x):
        return x.cumsum(-1)

    def cpu(self, x):
        return x.cumsum(-1) - x


@fails("kernels")
class UnscaledDropout(Broken, random=True):
    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, 0.5)

    def cpu(self, x):
        return x * (torch.rand_like(x) < 0.5)


# mutation


@fails("mutation")
class InPlaceOnContiguous(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu() + 1

    def cpu(self, x):
        return x.contiguous().relu_() + 1


@fails("mutation")
class WritesThroughNumPy(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sort(-1).values

    def cpu(self, x):
        array = x.numpy()
        array.sort(-1)
        return torch.from_numpy(array.copy())


@fails("mutation")
class WritesThroughPointer(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.square().sum()

    def cpu(self, x):
        only_float32(x)
        x = x.contiguous()
        floats(x)[:] **= 2
        return x.sum()


@fails("mutation")
class ClampsItsInput(Broken):
    """On the sample the write changes nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(min=1e-6).log()

    def cpu(self, x):
        np.maximum(x.numpy(), 1e-6, out=x.numpy())
        return x.log()

    def samples(self, device):
        yield (torch.rand(5, 12, device=device) + 0.1,)


@fails("mutation")
class WritesPastTheEnd(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1

    def cpu(self, x):
        only_float32(x)
        x, out, count = x.contiguous(), x.new_empty(x.shape), -(-x.numel() // 8) * 8
        floats(out, count)[:] = floats(x, count) + 1
        return out

    def samples(self, device):
        yield (torch.randn(31, device=device),)  # the 4 stray bytes stay inside the allocator's own block


@fails("mutation")
class OverwritesGradient(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def backward_cpu(self, grad, x):
        return grad.mul_(x.cos())


@fails("mutation")
class OverwritesSaved(Broken):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x.sin(), x.cos())

    def backward_cpu(self, grad, residuals):
        np.multiply(residuals.numpy(), grad.numpy(), out=residuals.numpy())
        return residuals


# fake


@fails("fake")
class FakeKeepsDim(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def fake(self, x):
        return x.new_empty(x.shape[0], 1)


@fails("fake")
class FakeDtype(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.argmax(-1)

    def fake(self, x):
        return x.new_empty(x.shape[:-1])


@fails("fake")
class FakeStrides(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return (x * 2).t()

    def fake(self, x):
        return x.new_empty(x.shape[::-1])


@fails("fake")
class FakeStridesWhenTransposed(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous() * 2

    def fake(self, x):
        return torch.empty_like(x)


@fails("fake")
class FakeRoundsDown(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, ::2].contiguous()

    def fake(self, x):
        return x.new_empty(x.shape[0], x.shape[1] // 2)


@fails("fake")
class FakeIgnoresData(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.unique()

    def fake(self, x):
        return x.new_empty(x.numel())


@fails("fake")
class FakePinsSize(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def fake(self, x):
        return x.new_empty(int(x.shape[0]))


@fails("fake")
class FakeForgetsDevice(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def fake(self, x):
        return torch.empty(x.shape[:-1], dtype=x.dtype)


# backward and jvp


@fails("backward")
class MissingFactor(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.square()

    def backward(self, grad, x):
        return grad * x


@fails("backward")
class SwappedGradients(Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def backward(self, grad, x, y):
        return grad * x, grad * y


@fails("backward")
class DroppedGradient(Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def backward(self, grad, y):
        return grad * y, None


@fails("backward")
class AssumesSumLoss(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.square().sum()

    def backward(self, grad, x):
        return 2 * x


@fails("backward")
class WrongNeeds(Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def backward(self, grad, x, y, needs):
        return grad * y if needs.x else None, grad * x if needs.x else None


@fails("backward")
class ResidualsOnlyForOne(Binary):
    def forward(self, x: Tensor, y: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals((x - y).square().sum(), 2 * (x - y) if needs.x else torch.zeros_like(x))

    def backward(self, grad, residuals):
        return grad * residuals, -grad * residuals


@fails("backward")
class RepeatedIndex(Broken):
    def forward(self, table: Tensor, index: Tensor) -> Tensor:
        return table[index]

    def backward(self, grad, table, index):
        return torch.zeros_like(table).index_put((index,), grad), None

    def samples(self, device):
        yield torch.randn(5, 3, device=device), torch.tensor([4, 0, 4, 1], device=device)


@fails("backward")
class TiesCountTwice(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def backward(self, grad, x, result):
        return grad * (x == result)

    def samples(self, device):
        yield (torch.tensor([[1.0, 3.5, 3.5], [0.5, -1.0, 0.25]], device=device),)


@fails("backward")
class DividesByZero(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.prod(-1, keepdim=True)

    def backward(self, grad, x, result):
        return grad * result / x

    def samples(self, device):
        yield (torch.tensor([[1.5, 0.0, 3.0], [0.5, -1.0, 0.25]], device=device),)


@fails("backward")
class WrongBackwardKernel(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def backward(self, grad, result):
        return result * (grad - (grad * result).sum(-1, keepdim=True))

    def backward_cpu(self, grad, result):
        return grad * result * (1 - result)


@fails("backward")
class DetachedBackward(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x**3

    def backward(self, grad, x):
        return grad * 3 * x.detach() ** 2


@fails("backward")
class NoReferenceToGoBy(Broken):
    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def cpu(self, x):
        only_float32(x)
        return torch.from_numpy(np.tanh(x.contiguous().numpy()))

    def fake(self, x):
        return x.new_empty(x.shape)

    def backward(self, grad, result):
        return grad * (1 - result)


@fails("backward")
class UndeclaredSurrogate(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def backward(self, grad):
        return grad


@fails("backward")
class DrawsAnotherMask(Broken, random=True):
    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, 0.5)

    def backward(self, grad):
        return F.dropout(grad, 0.5)


@fails("backward", "jvp")
class DetachesTheNorm(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True).detach()


@fails("backward")
class NanInUnusedBranch(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x.sqrt(), 0)


@fails("jvp")
class ZeroTangent(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def jvp(self, tangents):
        return torch.zeros_like(tangents.x)


@fails("jvp")
class HalfAProductRule(Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def jvp(self, tangents, y):
        return tangents.x * y


# vmap


@fails("vmap")
class DimNotShifted(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(0)

    def vmap(self, dims, x):
        return x.cumsum(0)


@fails("vmap")
class AssumesBothBatched(Binary):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y.t()

    def vmap(self, dims, x, y):
        return x @ y.transpose(1, 2)


# layouts


@fails("layouts")
class AssumesContiguous(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def cpu(self, x):
        only_float32(x)
        out = x.new_empty(x.shape)
        floats(out)[:] = floats(x).reshape(x.shape).cumsum(-1).ravel()
        return out


@fails("layouts")
class ViewsItsInput(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten().cumsum(0)

    def cpu(self, x):
        return x.view(-1).cumsum(0)


@fails("layouts")
class IgnoresOffset(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        return x.as_strided(x.shape, x.stride(), 0) * 2


@fails("layouts")
class ContiguousIndices(Broken):
    def forward(self, table: Tensor, index: Tensor) -> Tensor:
        return table[index]

    def cpu(self, table, index):
        return table[torch.from_numpy(longs(index).copy())]

    def samples(self, device):
        yield torch.randn(5, 3, device=device), torch.tensor([4, 0, 2, 1], device=device)


@fails("layouts")
class WritesToACopy(Broken):
    def forward(self, x: Mut[Tensor]) -> None:
        x.mul_(2)

    def cpu(self, x):
        x.contiguous().mul_(2)


@fails("layouts")
class AssumesFloat32(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        x, out = x.contiguous(), x.new_empty(x.shape)
        with np.errstate(all="ignore"):
            floats(out)[:] = floats(x) * 2
        return out


@fails("layouts")
class FailsWhenEmpty(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def cpu(self, x):
        return (x - x.max()).softmax(-1)


@fails("layouts")
class ContiguousGradient(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def backward_cpu(self, grad):
        only_float32(grad)
        return torch.from_numpy(2 * floats(grad)).view(grad.shape)


# determinism


@fails("determinism")
class UndeclaredRandom(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, 0.1)


@fails("determinism")
class PythonsGenerator(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x * random.uniform(0.5, 1.5)


STATE = {"steps": 0}


@fails("determinism")
class CountsSteps(Broken):
    def forward(self, x: Tensor) -> Tensor:
        STATE["steps"] += 1
        return x / STATE["steps"]


@fails("determinism")
class AccumulatesIntoEmpty(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(0)

    def cpu(self, x):
        out = x.new_empty(x.shape[1])
        for row in x:
            out += row
        return out


@fails("determinism")
class ReturnsItsWorkspace(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        return torch.mul(x, 2, out=STATE.setdefault(("workspace", x.shape, x.dtype), torch.zeros_like(x)))


@fails("determinism")
class CachesByShape(Binary):
    def forward(self, x: Tensor, angle: Tensor) -> Tensor:
        return x * angle.cos()

    def cpu(self, x, angle):
        return x * STATE.setdefault(("cosines", angle.shape, angle.dtype), angle.cos())


@fails("determinism")
class GradientFromEmpty(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, :4].clone()

    def backward_cpu(self, grad, x):
        out = torch.empty_like(x)
        out[:, :4] = grad
        return out


# compile


@fails("compile")
class WrongOnlyWhenTraced(Broken):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def backward(self, grad, x):
        return grad * (x.sin() if torch._subclasses.fake_tensor.is_fake(x) else x.cos())
