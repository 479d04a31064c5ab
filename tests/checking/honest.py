"""Kernels that are right, and compute in another way than `forward`. No derived input may be held against them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import declop
from declop import NoGrad, Op, WithResiduals
from declop.testing import Sample

from .raw import floats


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Honest(Op, namespace="honest"):
    dtype: torch.dtype = torch.float32

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def samples(self, device):
        yield (self.random(5, 7),)


class OnlineSoftmax(Honest):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def cpu(self, x):
        top, total = torch.tensor(-math.inf), 0
        for block in wide(x).split(64, -1):
            before, top = top, torch.maximum(top, block.amax(-1, keepdim=True))
            total = total * (before - top).exp() + (block - top).exp().sum(-1, keepdim=True)
        return ((x - top).exp() / total).to(x.dtype)

    def backward(self, grad, result):
        return result * (grad - (grad * result).sum(-1, keepdim=True))


class WelfordVariance(Honest):
    def forward(self, x: Tensor) -> Tensor:
        return x.var(-1)

    def cpu(self, x):
        mean = squares = np.zeros(x.shape[:-1], np.float32)
        for count, column in enumerate(np.moveaxis(wide(x).numpy(), -1, 0), 1):
            step = column - mean
            mean = mean + step / count
            squares = squares + step * (column - mean)
        return torch.as_tensor(squares / (x.shape[-1] - 1), dtype=x.dtype)


class SumTermByTerm(Honest):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def cpu(self, x):
        return torch.as_tensor(np.cumsum(F.pad(wide(x), (1, 0)).numpy(), -1)[..., -1], dtype=x.dtype).contiguous()


class TiledProduct(Honest):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b)

    def cpu(self, a, b):
        return sum(wide(left) @ wide(right) for left, right in zip(a.split(512, 1), b.split(512))).to(a.dtype)

    def samples(self, device):
        yield self.random(4, 4), self.random(4, 4)


class LayerNorm(Honest):
    eps: float = 1e-5

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)

    def normed(self, x):
        centred = wide(x) - wide(x).mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return centred * rstd, rstd

    def cpu(self, x, weight, bias=None):
        return (self.normed(x)[0] * weight + (0 if bias is None else bias)).to(x.dtype)

    def backward_cpu(self, grad, x, weight, bias):
        (unit, rstd), scaled = self.normed(x), wide(grad) * weight
        dx = rstd * (scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True))
        sums = [part.sum_to_size(weight.shape).to(x.dtype) for part in (grad * unit, wide(grad))]
        return dx.to(x.dtype), sums[0], None if bias is None else sums[1]

    def samples(self, device):
        yield self.random(5, 7), self.random(7)


class TanhFromSigmoid(Honest):
    """Near zero it keeps no digits of the result, and far out none of the gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()

    def cpu(self, x):
        return (2 * torch.sigmoid(2 * wide(x)) - 1).to(x.dtype)

    def backward(self, grad, x):
        return (grad * 4 * torch.sigmoid(2 * wide(x)) * (1 - torch.sigmoid(2 * wide(x)))).to(x.dtype)


class CrossEntropy(Honest):
    ignore_index: int = -100

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, ignore_index=self.ignore_index, reduction="none")

    def cpu(self, logits, target):
        counted = target != self.ignore_index
        chosen = wide(logits).gather(1, (target * counted)[:, None])[:, 0]
        return ((wide(logits).logsumexp(1) - chosen) * counted).to(logits.dtype)

    def backward(self, grad, logits, target):
        chances = (wide(logits) - wide(logits).logsumexp(1, keepdim=True)).exp()
        slope = chances - (target[:, None] == torch.arange(logits.shape[1])).float()
        return (slope * (grad * (target != self.ignore_index))[:, None]).to(logits.dtype), None

    def samples(self, device):
        yield self.random(5, 7), torch.tensor([3, 0, 6, 3, 1])


class FlashAttention(Honest):
    """Its backward pass has the weights from a rounded log-sum-exp, and subtracts two nearly equal numbers."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> WithResiduals[Tensor, Tensor]:
        scores = wide(q) @ wide(k).T / 2
        return WithResiduals((scores.softmax(-1) @ wide(v)).to(q.dtype), scores.logsumexp(-1, keepdim=True))

    def backward_cpu(self, grad, q, k, v, result, residuals):
        grad, q, k, v = map(wide, (grad, q, k, v))
        weights = ((q / 2) @ k.T - residuals).exp()
        slope = weights * (grad @ v.T - (grad * result).sum(-1, keepdim=True)) / 2
        return tuple(part.to(result.dtype) for part in (slope @ k, slope.T @ q, weights.T @ grad))

    def samples(self, device):
        yield self.random(3, 4), self.random(5, 4), self.random(5, 4)


class TopKFromTheEnd(Honest):
    """Among equal elements it takes the last, and `topk` does not say which it takes."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return tuple(x.topk(2))

    def cpu(self, x):
        index = x.argsort(dim=-1, stable=True).flip(-1)[..., :2].contiguous()
        return x.gather(-1, index), index

    def backward(self, grad, x, result):
        return torch.zeros_like(x).scatter(-1, result[1], grad[0])


class OtherSubgradients(Honest):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.maximum(x, y) + x.clamp(-1, 1).abs()

    def backward(self, grad, x, y):
        inner = torch.where(x >= 0, grad, -grad) * (x.abs() < 1)
        return (grad * (x >= y) + inner).sum_to_size(x.shape), (grad * (x < y)).sum_to_size(y.shape)

    def samples(self, device):
        yield self.random(3, 4), self.random(3, 4)


class QuantizeByReciprocal(Honest):
    def forward(self, x: NoGrad[Tensor]) -> Tensor:
        return (wide(x) / (wide(x).abs().amax(-1, keepdim=True) / 127).clamp(min=1e-8)).round().to(torch.int8)

    def cpu(self, x):
        return (wide(x) * (127 / wide(x).abs().amax(-1, keepdim=True).clamp(min=127e-8))).round().to(torch.int8)


class QuantizeInTheInputDtype(Honest):
    """In bfloat16, the largest element of a row may come out as 126."""

    def forward(self, x: NoGrad[Tensor]) -> Tensor:
        return (x / (x.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127)).round().to(torch.int8)

    def cpu(self, x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
        return (x * (1 / scale)).round().clamp(-127, 127).to(torch.int8)

    def samples(self, device):
        yield (self.random(4, 6),)


class InverseOfATriangle(Honest):
    """It takes a batch, and never reads above the diagonal."""

    def forward(self, a: Tensor) -> Tensor:
        return torch.linalg.inv(a).contiguous()

    def cpu(self, a):
        return torch.linalg.solve_triangular(a, torch.eye(a.shape[-1], dtype=a.dtype), upper=False).contiguous()

    def samples(self, device):
        yield (self.random(3, 3).tril() + 4 * torch.eye(3),)


class LogarithmInNumPy(Honest):
    """Only positive numbers are in its domain."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sqrt() * x.log()

    def cpu(self, x):
        half = np.log2(x.double().numpy()) / 2
        return torch.from_numpy(np.exp2(half) * half * math.log(4)).to(x.dtype)

    def samples(self, device):
        yield (self.random(5, 7).abs() + 0.1,)


class SolveByCholesky(Honest):
    """`forward` takes any matrix, and the sample says that it is positive definite."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve(a, b[:, None])[:, 0]

    def cpu(self, a, b):
        return torch.cholesky_solve(b[:, None], torch.linalg.cholesky(a))[:, 0]

    def samples(self, device):
        root = self.random(4, 4)
        yield root @ root.T + torch.eye(4), self.random(4)


class BucketsByCounting(Honest):
    """Nothing but the sample says that the edges are sorted."""

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return torch.bucketize(x, edges)

    def cpu(self, x, edges):
        return (x[..., None] > edges).sum(-1)

    def samples(self, device):
        yield self.random(9), self.random(5).sort().values


class SoftLabels(Honest):
    """Its gradient is right only for labels that sum to 1."""

    def forward(self, logits: Tensor, labels: NoGrad[Tensor]) -> Tensor:
        if logits.shape != labels.shape:
            raise ValueError("There must be one label for each logit.")
        return -(labels * logits.log_softmax(-1)).sum(-1)

    def backward(self, grad, logits, labels):
        return grad[..., None] * (logits.softmax(-1) - labels)

    def samples(self, device):
        yield self.random(3, 6), self.random(3, 6).softmax(-1)


class SegmentSums(Honest):
    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        segment = torch.bucketize(torch.arange(len(x)), offsets, right=True) - 1
        return wide(x).new_zeros(len(offsets) - 1).index_add(0, segment, wide(x)).to(x.dtype)

    def cpu(self, x, offsets):
        assert offsets[0] == 0 and offsets[-1] == len(x) and (offsets.diff() >= 0).all()
        return F.pad(x.double().cumsum(0), (1, 0))[offsets].diff().to(x.dtype)

    def samples(self, device):
        yield self.random(9), torch.tensor([0, 2, 3, 9])


class WholeBlocksOnly(Honest):
    """The kernel would read past the end of any row that its `when` turns down."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    @declop.kernel("cpu", when=lambda op, x: x.shape[-1] % 8 == 0 and x.dtype is torch.float32 and x.numel() > 0)
    def blocks(self, x):
        x = x.contiguous()
        return torch.from_numpy(floats(x).reshape(*x.shape[:-1], -1, 8).sum(-1).sum(-1))

    def samples(self, device):
        yield Sample(self.random(4, 16))


IN_FLOAT32 = Honest.__subclasses__()
IN_SHORT_FLOATS = [
    (OnlineSoftmax, torch.bfloat16),
    (WelfordVariance, torch.float16),
    (QuantizeByReciprocal, torch.bfloat16),
    (CrossEntropy, torch.float16),
]
