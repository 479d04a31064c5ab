"""Correct ops of every sort. `check` must find no fault with any."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import declop
from declop import Mut, Needs, NoGrad, Op, Opaque, WithResiduals
from declop.testing import Sample

from .raw import floats, longs


class Sound(Op, namespace="sound"):
    def samples(self, device):
        yield (torch.randn(4, 6, device=device),)


class RMSNorm(Sound):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return WithResiduals((wide * rstd).to(x.dtype) * weight, rstd)

    def cpu(self, x, weight):
        rstd = 1 / (x.double().square().sum(-1, keepdim=True) / x.shape[-1] + self.eps).sqrt()
        return WithResiduals((x * rstd * weight).to(x.dtype), rstd.to(torch.promote_types(x.dtype, torch.float32)))

    def cuda(self, x, weight):
        return self.cpu(x, weight)

    def backward_cpu(self, grad, x, weight, residuals):
        unit, scaled = x * residuals, (grad * weight).to(residuals.dtype)
        dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * residuals
        return dx.to(x.dtype), (grad * unit).reshape(-1, x.shape[-1]).sum(0).to(weight.dtype)

    def samples(self, device):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            yield torch.randn(5, 64, dtype=dtype, device=device), torch.randn(64, dtype=dtype, device=device)


class RoundsEveryStep(Sound):
    """The kernel is in bfloat16 throughout, where forward rounds once."""

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh").softmax(-1)

    def cpu(self, x):
        y = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
        e = (y - y.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)

    def samples(self, device):
        yield (torch.randn(8, 32, dtype=torch.bfloat16, device=device),)


class LongSum(Sound):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum()

    def cpu(self, x, y):
        terms = (x * y).flatten().to(torch.promote_types(x.dtype, torch.float32)).numpy()
        return torch.tensor(np.cumsum(terms)[-1] if len(terms) else 0, dtype=x.dtype)

    def samples(self, device):
        yield torch.randn(5000, device=device), torch.randn(5000, device=device)


class OnlyFloat32(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def cpu(self, x):
        if x.dtype is not torch.float32:
            raise TypeError("float32 only")
        assert x.is_contiguous()
        out = torch.empty_like(x)
        floats(out)[:] = np.sin(floats(x))
        return out

    def backward_cpu(self, grad, x):
        torch._check(x.dtype is torch.float32)
        grad, out = grad.contiguous(), torch.empty_like(x)
        floats(out)[:] = floats(grad) * np.cos(floats(x))
        return out


class ChosenByWhen(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    @declop.kernel("cpu", when=lambda op, x: x.dtype is torch.float32 and x.is_contiguous())
    def fast(self, x):
        out = torch.empty_like(x)
        floats(out)[:] = np.exp(floats(x))
        return out

    def backward(self, grad, result):
        return grad * result


class SignatureOnly(Sound):
    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def cpu(self, x):
        if x.dtype is not torch.float32:
            raise TypeError("float32 only")
        return torch.from_numpy(np.tanh(x.contiguous().numpy()))

    def fake(self, x):
        return x.new_empty(x.shape)

    def backward(self, grad, result):
        return grad * (1 - result * result)

    def jvp(self, tangents, result):
        return tangents.x * (1 - result * result)


class NumPyForward(Sound):
    """It has no rules at all, and says so when one is needed."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.sin(x.numpy()))


class Relu(Sound):
    """At zero it takes the other slope than autograd does."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu() + x.abs()

    def backward(self, grad, x):
        return grad * torch.where(x >= 0, 2.0, -1.0).to(grad.dtype)

    def jvp(self, tangents, x):
        return self.backward(tangents.x, x)

    def samples(self, device):
        yield (torch.tensor([[0.0, 1.5, -2.0], [0.0, 0.0, 0.25]], device=device),)
        yield (torch.zeros(3, device=device),)


class Max(Sound):
    """Among ties it picks the first, where autograd shares the gradient out."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.amax(-1), x.argmax(-1)

    def cpu(self, x):
        return tuple(x.max(-1))

    def backward(self, grad, x, result):
        return torch.zeros_like(x).scatter(-1, result[1][..., None], grad[0][..., None])

    def samples(self, device):
        yield (torch.tensor([[1.0, 3.0, 3.0, 3.0], [2.0, 2.0, 0.5, -1.0]], device=device),)
        yield (torch.randn(16, 128, dtype=torch.bfloat16, device=device),)


class Quantise(Sound):
    def forward(self, x: Tensor) -> tuple[Tensor, NoGrad[Tensor]]:
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().clamp(-127, 127).to(torch.int8), scale

    def cpu(self, x):
        largest = x.abs().amax(-1, keepdim=True)
        return (x * (127 / largest)).round().clamp(-127, 127).to(torch.int8), largest / 127

    def samples(self, device):
        yield (torch.randn(16, 64, device=device),)


class Floor(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.floor()


class StraightThrough(Sound, surrogate=True):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def backward(self, grad):
        return grad

    def backward_cpu(self, grad):
        return grad.clone()


class StableSoftmax(Sound):
    """What it detaches cancels."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x.float().masked_fill(mask, -torch.inf)
        shifted = x - x.amax(-1, keepdim=True).detach()
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    def samples(self, device):
        yield torch.randn(4, 4, device=device), torch.ones(4, 4, dtype=torch.bool, device=device).triu(1)


class Entropy(Sound):
    def forward(self, p: Tensor) -> Tensor:
        return -(p * p.log()).sum(-1)

    def backward(self, grad, p):
        return -grad[..., None] * (p.log() + 1)

    def samples(self, device):
        yield ((8 * torch.randn(3, 7, device=device)).softmax(-1),)


class Cholesky(Sound):
    def forward(self, a: Tensor) -> Tensor:
        return torch.linalg.cholesky(a)

    def samples(self, device):
        a = torch.randn(4, 4, device=device)
        yield (a @ a.T + torch.eye(4, device=device),)


class Rotate(Sound):
    def forward(self, z: Tensor, angle: Tensor) -> Tensor:
        return z * torch.polar(torch.ones_like(angle), angle)

    def backward(self, grad, z, angle, result):
        return grad * torch.polar(torch.ones_like(angle), -angle), (grad * (1j * result).conj()).real

    def samples(self, device):
        yield torch.randn(5, dtype=torch.complex64, device=device), torch.randn(5, device=device)


class Gather(Sound):
    def forward(self, table: Tensor, index: Tensor) -> Tensor:
        return table[index]

    def cpu(self, table, index):
        index = index.contiguous()
        rows = longs(index)
        assert ((rows >= 0) & (rows < len(table))).all(), "an index was made invalid"
        return table[torch.from_numpy(rows.copy())].reshape(*index.shape, table.shape[1])

    def backward(self, grad, table, index):
        return torch.zeros_like(table).index_add(0, index.flatten(), grad.flatten(0, -2)), None

    def samples(self, device):
        yield torch.randn(5, 3, device=device), torch.tensor([[4, 0, 4], [1, 2, 3]], device=device)


class AddInto(Sound):
    def forward(self, out: Mut[Tensor], x: Tensor) -> Mut[Tensor]:
        return out.add_(x.sin())

    def cpu(self, out, x):
        return out.copy_(out + x.sin())

    def samples(self, device):
        yield torch.randn(4, 3, device=device), torch.randn(4, 3, device=device)
        both = torch.randn(4, 6, device=device)
        yield both[:, ::2], both[:, 1::2]


class FusedAdd(Sound):
    def forward(self, x: Tensor, residual: Mut[Tensor]) -> Tensor:
        residual.add_(x)
        return residual.sin()

    def backward(self, grad, grad_residual, new_residual):
        total = grad_residual + grad * new_residual.cos()
        return total, total

    def samples(self, device):
        yield torch.randn(4, 3, device=device), torch.randn(4, 3, device=device)


class RunningMean(Sound):
    """Its backward has no word on the argument that it writes."""

    def forward(self, x: Tensor, mean: Mut[NoGrad[Tensor]], counts: Mut[list[Tensor]]) -> Tensor:
        mean.lerp_(x.detach().mean(0), 0.1)
        for count in counts:
            count += 1
        return x * 2

    def backward(self, grad):
        return {"x": grad * 2}

    def samples(self, device):
        yield torch.randn(4, 3, device=device), torch.zeros(3, device=device), [torch.tensor(0, device=device)]


class ScaleInPlace(Sound):
    def forward(self, x: Mut[Tensor], by: float = 2.0) -> None:
        x.mul_(by)


class FusedLoss(Sound):
    def forward(self, x: Tensor, y: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor]:
        wanted = needs.x or needs.y
        return WithResiduals((x - y).square().sum(), 2 * (x - y) if wanted else x.new_empty(0))

    def cpu(self, x, y, *, needs):
        gap = x - y
        return WithResiduals((gap * gap).sum(), gap + gap if needs.x or needs.y else x.new_empty(0))

    def backward(self, grad, residuals: Mut[Tensor], needs):
        dx = residuals.mul_(grad)
        return dx if needs.x else None, -dx if needs.y else None

    def samples(self, device):
        yield torch.randn(4, 3, device=device), torch.randn(4, 3, device=device)


class Saves(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, 0.1)

    def save(self, x):
        return x > 0

    def backward(self, grad, saved):
        return torch.where(saved, grad, 0.1 * grad)


class Dropout(Sound, random=True):
    p: float = 0.25

    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        keep = torch.rand_like(x) >= self.p
        return WithResiduals(x * keep / (1 - self.p), keep)

    def cpu(self, x):
        keep = torch.rand(x.shape, dtype=torch.float64) < 1 - self.p
        return WithResiduals(x * keep / (1 - self.p), keep)

    def backward(self, grad, residuals):
        return grad * residuals / (1 - self.p)


class Jitter(Sound, random=True):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.randn_like(x)

    def cpu(self, x):
        return -x * torch.randn_like(x)


class OwnGenerator(Sound):
    def forward(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return x * torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)

    def samples(self, device):
        yield torch.randn(4, device=device), torch.Generator(device)


TICKS = []


class Log(Sound, effects=True):
    def forward(self, x: Tensor) -> None:
        TICKS.append(x.shape)


class Ticket(Sound, effects=True):
    def forward(self, x: Tensor) -> NoGrad[Tensor]:
        TICKS.append(None)
        return x + len(TICKS)

    def fake(self, x):
        return torch.empty_like(x)


class Positives(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x[x > 0]

    def fake(self, x):
        return x.new_empty(declop.dynamic_size())


class DerivedDynamicSize(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return (x > 0).nonzero()


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


@dataclasses.dataclass
class Layer:
    weight: Tensor
    bias: Tensor | None
    gain: float


class Summary(NamedTuple):
    value: Tensor
    rows: int
    parts: list[Tensor]


class Rich(Sound):
    reduction: Reduction = Reduction.SUM

    def forward(self, x: Tensor, layers: list[Layer], *, extra: dict[str, Tensor]) -> Summary:
        parts = [F.linear(x, layer.weight, layer.bias) * layer.gain + extra["shift"] for layer in layers]
        return Summary(getattr(torch.stack(parts), self.reduction.value)(0), x.shape[0], parts)

    def samples(self, device):
        x, first, second, bias = (torch.randn(shape, device=device) for shape in ((4, 3), (2, 3), (2, 3), (2,)))
        layers = [Layer(first, bias, 2.0), Layer(second, None, 0.5)]
        yield Sample(x, layers, extra={"shift": torch.randn((), device=device)}, reduction=Reduction.MEAN)


class Apply(Sound):
    def forward(self, x: Tensor, function: Opaque[Callable[[Tensor], Tensor]]) -> Tensor:
        return function(x)

    def samples(self, device):
        yield torch.randn(4, device=device), torch.sin


class Ramp(Sound):
    def forward(self, size: int, device: torch.device) -> Tensor:
        return torch.linspace(0, 1, size, device=device)

    def cpu(self, size, device):
        return torch.arange(size) / max(size - 1, 1)

    def samples(self, device):
        yield {"size": 7, "device": device}


class Power(Sound):
    exponent: int

    def forward(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def vmap(self, dims, x):
        return self(x)

    def samples(self, device):
        yield Sample(torch.randn(4, device=device), exponent=3)


class Broadcasts(Sound):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def backward(self, grad, x, y, needs):
        return (grad * y).sum_to_size(x.shape) if needs.x else None, (grad * x).sum_to_size(
            y.shape
        ) if needs.y else None

    def jvp(self, tangents, x, y):
        return tangents.x * y + x * tangents.y

    def samples(self, device):
        x = torch.randn(3, 3, dtype=torch.float64, device=device)
        yield x, torch.randn(3, dtype=torch.float64, device=device)
        yield x, x
        yield x[:0], x[0, 0]


class Identity(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.t()


class SparseProduct(Sound):
    def forward(self, a: NoGrad[Tensor], x: Tensor) -> Tensor:
        return a.to_dense() @ x

    def sparse_cpu(self, a, x):
        return torch.sparse.mm(a, x)

    def fake(self, a, x):
        return x.new_empty(a.shape[0], x.shape[1])

    def samples(self, device):
        yield torch.randn(3, 4, device=device).relu().to_sparse(), torch.randn(4, 2, device=device)


class Twice(declop.HigherOrderOp, namespace="sound"):
    def forward(self, fn, x: Tensor) -> Tensor:
        return fn(fn(x))

    def samples(self, device):
        yield torch.sin, torch.randn(4, device=device)


_library = torch.library.Library("sound_library", "FRAGMENT")
_library.define("cube(Tensor x) -> Tensor")
_library.impl("cube", lambda x: x * x * x, "CPU")


class Cube(Op, existing="sound_library::cube"):
    def forward(self, x: Tensor) -> Tensor:
        return x**3

    def backward(self, grad, x):
        return 3 * grad * x * x

    def samples(self, device):
        yield (torch.randn(4, 3),)


class BackwardBranchesOnData(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum()

    def backward(self, grad, x):
        return torch.ones_like(x) if grad == 1 else grad.expand_as(x)


class BackwardInNumPy(Sound):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()

    def backward(self, grad, x):
        return torch.from_numpy(grad.numpy() * np.cos(x.numpy(force=True)))


OPS = [*Sound.__subclasses__(), Twice, Cube]
