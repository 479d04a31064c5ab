"""Ops with one subtly wrong kernel each, which a language model wrote before it had seen the checker.

Each `forward` is right, and each kernel is right on everyday inputs. `witness` gives arguments on which the kernel, or
its gradient, differs from plain PyTorch. The checker never sees the witness.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from declop import Mut, NoGrad, Op
from declop.testing import Sample


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class SoftplusWithoutThreshold(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def cpu(self, x):
        return torch.log1p(torch.exp(x))

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (torch.tensor([100.0]),)


class OnePassVariance(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.var(-1, correction=0)

    def cpu(self, x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (randn(4, 6) + 3000,)


class RoundHalfUp(Op, namespace="blind"):
    def forward(self, x: NoGrad[Tensor], scale: float) -> NoGrad[Tensor]:
        return torch.round(x / scale).clamp(-128, 127).to(torch.int8)

    def cpu(self, x, scale):
        return torch.floor(x / scale + 0.5).clamp(-128, 127).to(torch.int8)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), 0.25)

    def witness(self):
        return torch.tensor([0.125, 0.625]), 0.25


class PhaseByFmod(Op, namespace="blind"):
    def forward(self, time: Tensor, period: float) -> Tensor:
        return torch.remainder(time, period)

    def cpu(self, time, period):
        return torch.fmod(time, period)

    def samples(self, device):
        yield Sample(torch.rand(4, 6, device=device) * 10, 3.0)

    def witness(self):
        return torch.tensor([-1.0]), 3.0


class EmbeddingGradOverwrites(Op, namespace="blind"):
    def forward(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids]

    def backward_cpu(self, grad, table, ids):
        d_table = torch.zeros_like(table)
        d_table[ids] += grad
        return d_table, None

    def samples(self, device):
        yield Sample(torch.randn(10, 4, device=device), torch.tensor([1, 7, 3], device=device))

    def witness(self):
        return randn(10, 4), torch.tensor([2, 2])


class LossCountsIgnoredRows(Op, namespace="blind"):
    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target)

    def cpu(self, logits, target):
        picked = logits.log_softmax(-1).gather(1, target.clamp(min=0)[:, None])[:, 0]
        return -(picked * (target != -100)).mean()

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.tensor([0, 5, 2, 1], device=device))

    def witness(self):
        return randn(4, 6), torch.tensor([0, -100, 2, 1])


class CausalMaskFromTheWrongCorner(Op, namespace="blind"):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def cpu(self, q, k, v):
        n, m = q.shape[-2], k.shape[-2]
        keep = torch.ones(n, m, dtype=torch.bool).tril(m - n)
        return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~keep, -math.inf).softmax(-1) @ v

    def samples(self, device):
        yield Sample(*(torch.randn(2, 5, 4, device=device) for _ in range(3)))

    def witness(self):
        return randn(2, 2, 4), randn(2, 5, 4), randn(2, 5, 4)


class GroupedHeadsTiled(Op, namespace="blind"):
    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.repeat_interleave(q.shape[0] // k.shape[0], 0).mT

    def cpu(self, q, k):
        return q @ k.repeat(q.shape[0] // k.shape[0], 1, 1).mT

    def samples(self, device):
        yield Sample(torch.randn(4, 3, 5, device=device), torch.randn(1, 3, 5, device=device))

    def witness(self):
        return randn(4, 3, 5), randn(2, 3, 5)


class ScanForgetsOlderBlocks(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def cpu(self, x):
        blocks, carry = [], 0
        for block in x.split(256, -1):
            blocks.append(block.cumsum(-1) + carry)
            carry = block.sum(-1, keepdim=True)
        return torch.cat(blocks, -1)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (randn(2, 600),)


class MeanOfBlockMeans(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(-1)

    def cpu(self, x):
        return torch.stack([block.mean(-1) for block in x.split(64, -1)]).mean(0)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))
        yield Sample(torch.randn(2, 128, device=device))

    def witness(self):
        return (randn(2, 70),)


class NormalizeAddsEpsilon(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1, eps=1e-8)

    def cpu(self, x):
        return x / (x.norm(dim=-1, keepdim=True) + 1e-8)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (randn(4, 6) * 1e-7,)


class EntropyOfZero(Op, namespace="blind"):
    def forward(self, p: Tensor) -> Tensor:
        return -torch.xlogy(p, p).sum(-1)

    def cpu(self, p):
        return -(p * p.log()).sum(-1)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device).softmax(-1))

    def witness(self):
        return (torch.tensor([[0.0, 0.5, 0.5]]),)


class SegmentMaxFromZero(Op, namespace="blind"):
    def forward(self, x: Tensor, segment: Tensor, count: int) -> Tensor:
        return x.new_zeros(count).scatter_reduce(0, segment, x, "amax", include_self=False)

    def cpu(self, x, segment, count):
        return x.new_zeros(count).scatter_reduce(0, segment, x, "amax")

    def samples(self, device):
        yield Sample(torch.rand(6, device=device) + 0.1, torch.tensor([0, 0, 1, 1, 2, 2], device=device), 3)

    def witness(self):
        return torch.tensor([-1.0, -2.0]), torch.tensor([0, 0]), 1


class BucketsFromTheRight(Op, namespace="blind"):
    def forward(self, x: NoGrad[Tensor], edges: NoGrad[Tensor]) -> Tensor:
        return torch.bucketize(x, edges)

    def cpu(self, x, edges):
        return torch.bucketize(x.contiguous(), edges.contiguous(), right=True)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.tensor([-0.7, 0.3, 1.1], device=device))

    def witness(self):
        return torch.tensor([0.3]), torch.tensor([-0.7, 0.3, 1.1])


class UpperMedian(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.median(-1).values

    def cpu(self, x):
        return x.sort(-1).values[..., x.shape[-1] // 2].contiguous()

    def samples(self, device):
        yield Sample(torch.randn(3, 5, device=device))

    def witness(self):
        return (randn(3, 4),)


class ShiftByZero(Op, namespace="blind"):
    def forward(self, x: Tensor, steps: int) -> Tensor:
        return F.pad(x, (steps, 0))[..., : x.shape[-1]].contiguous()

    def cpu(self, x, steps):
        out = x.new_zeros(x.shape)
        kept = x[..., :-steps]
        out[..., steps : steps + kept.shape[-1]] = kept
        return out

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), 2)

    def witness(self):
        return randn(4, 6), 0


class ClampTakesZeroForNone(Op, namespace="blind"):
    def forward(self, x: Tensor, low: float | None, high: float) -> Tensor:
        return x.clamp(low, high)

    def cpu(self, x, low, high):
        return x.clamp(low or -math.inf, high)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), -0.5, 0.5)
        yield Sample(torch.randn(4, 6, device=device), None, 0.5)

    def witness(self):
        return randn(4, 6), 0.0, 0.5


class PoolCountsPadding(Op, namespace="blind"):
    padding: int = 0

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool1d(x, 3, 1, self.padding, count_include_pad=False)

    def cpu(self, x):
        return F.pad(x, (self.padding, self.padding)).unfold(-1, 3, 1).mean(-1)

    def samples(self, device):
        yield Sample(torch.randn(2, 3, 8, device=device))

    witness_fields = {"padding": 1}  # noqa: RUF012

    def witness(self):
        return (randn(2, 3, 8),)


class WidthFromTheSecondDimension(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def backward_cpu(self, grad):
        return grad - grad.sum(-1, keepdim=True) / grad.shape[1]

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (randn(2, 4, 6),)


class ProductGradDivides(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.prod(-1)

    def backward_cpu(self, grad, x, result):
        return torch.where(x == 0, 0, (grad * result)[..., None] / x)

    def samples(self, device):
        yield Sample(torch.randn(4, 3, device=device))

    def witness(self):
        return (torch.tensor([[0.0, 2.0, 3.0]]),)


class MaxGradToEveryTie(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(-1)

    def backward_cpu(self, grad, x, result):
        return grad[..., None] * (x == result[..., None])

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (torch.tensor([[1.0, 1.0, 0.0]]),)


class SoftcapGradIgnoresClamp(Op, namespace="blind"):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up.clamp(-7, 7)

    def backward_cpu(self, grad, gate, up):
        s = gate.sigmoid()
        return grad * up.clamp(-7, 7) * s * (1 + gate * (1 - s)), grad * gate * s

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.randn(4, 6, device=device))

    def witness(self):
        return torch.ones(2), torch.tensor([1.0, 9.0])


class SigmoidGradOverflows(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def backward_cpu(self, grad, x):
        e = torch.exp(-x)
        return grad * e / (1 + e) ** 2

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (torch.tensor([-100.0]),)


class TableCachedByLength(Op, namespace="blind"):
    tables = {}  # noqa: RUF012

    def forward(self, x: Tensor, base: float) -> Tensor:
        return x * base ** -torch.linspace(0, 1, x.shape[-1], dtype=x.dtype, device=x.device)

    def cpu(self, x, base):
        key = x.shape[-1], x.dtype
        if key not in self.tables:
            self.tables[key] = base ** -torch.linspace(0, 1, x.shape[-1], dtype=x.dtype)
        return x * self.tables[key]

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), 100.0)

    def witness(self):
        self(randn(2, 11), 100.0)
        return randn(2, 11), 5.0


class MaskByMultiplying(Op, namespace="blind"):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, x, 0).sum(-1)

    def cpu(self, x, mask):
        return (x * mask).sum(-1)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.rand(4, 6, device=device) > 0.4)

    def witness(self):
        return torch.tensor([[1.0, -math.inf]]), torch.tensor([[True, False]])


class PairKeyInInt32(Op, namespace="blind"):
    def forward(self, row: Tensor, column: Tensor) -> Tensor:
        return (row * 50021 + column) % 1009

    def cpu(self, row, column):
        key = row.numpy().astype(np.int32) * 50021 + column.numpy().astype(np.int32)
        return torch.as_tensor(key % 1009).to(row.dtype)

    def samples(self, device):
        yield Sample(torch.randint(100, (8,), device=device), torch.randint(100, (8,), device=device))

    def witness(self):
        return torch.tensor([50000]), torch.tensor([1])


class RunningMeanInACopy(Op, namespace="blind"):
    def forward(self, average: Mut[NoGrad[Tensor]], x: NoGrad[Tensor]) -> None:
        average.lerp_(x, 0.1)

    def cpu(self, average, x):
        average.reshape(-1).lerp_(x.expand_as(average).reshape(-1), 0.1)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.randn(4, 6, device=device))

    def witness(self):
        return randn(6, 4).T, randn(4, 6) + 1


class LengthsAssumedSorted(Op, namespace="blind"):
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return torch.where(torch.arange(x.shape[1], device=x.device) < lengths[:, None], x, 0).sum(1)

    def cpu(self, x, lengths):
        longest = min(max(int(lengths[0]), 0), x.shape[1]) if len(lengths) else 0
        return torch.where(torch.arange(longest) < lengths[:, None], x[:, :longest], 0).sum(1)

    def samples(self, device):
        yield Sample(torch.randn(3, 6, device=device), torch.tensor([6, 4, 2], device=device))

    def witness(self):
        return randn(3, 6), torch.tensor([2, 6, 4])


class SumInTheInputDtype(Op, namespace="blind"):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(0)

    def cpu(self, x):
        total = x.new_zeros(x.shape[1:])
        for row in x:
            total += row
        return total

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device))

    def witness(self):
        return (torch.ones(600, 2, dtype=torch.bfloat16),)


class NegativeDimNotWrapped(Op, namespace="blind"):
    def forward(self, x: Tensor, dim: int) -> Tensor:
        return x.logsumexp(dim)

    def cpu(self, x, dim):
        outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
        flat = x.reshape(outer, x.shape[dim], inner).logsumexp(1)
        return flat.reshape(x.shape[:dim] + x.shape[dim + 1 :])

    def samples(self, device):
        yield Sample(torch.randn(3, 4, 5, device=device), 1)

    def witness(self):
        return randn(1, 1, 1), -1


class AngleByArctangent(Op, namespace="blind"):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.atan2(a, b)

    def cpu(self, a, b):
        return torch.atan(a / b) + torch.where(b < 0, math.pi * torch.sign(a), 0)

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.randn(4, 6, device=device))

    def witness(self):
        return torch.tensor([0.0]), torch.tensor([-1.0])


class DistanceByExpansion(Op, namespace="blind"):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.vector_norm(a[:, None] - b[None], dim=-1)

    def cpu(self, a, b):
        return ((a * a).sum(1)[:, None] + (b * b).sum(1)[None] - 2 * a @ b.T).sqrt()

    def samples(self, device):
        yield Sample(torch.randn(4, 6, device=device), torch.randn(5, 6, device=device))

    def witness(self):
        return randn(40, 6) * 10, randn(40, 6) * 10


OPS = [
    value for value in list(globals().values()) if isinstance(value, type) and issubclass(value, Op) and value is not Op
]


def outcome(function, arguments, with_gradients):
    """The result of a call, its arguments afterwards, and their gradients."""
    arguments = [a.clone() if isinstance(a, Tensor) else a for a in arguments]
    if not with_gradients:
        return function(*arguments), [a for a in arguments if isinstance(a, Tensor)]
    leaves = [a.requires_grad_() for a in arguments if isinstance(a, Tensor) and a.is_floating_point()]
    return torch.autograd.grad(function(*arguments).sum(), leaves)


def differs(cls, op, arguments):
    """Whether the op plainly differs from its `forward`, run as ordinary PyTorch code."""
    with_gradients = "backward_cpu" in vars(cls)
    actual, expected = outcome(op, arguments, with_gradients), outcome(op.forward, arguments, with_gradients)
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
    except AssertionError:
        return True
    return False
