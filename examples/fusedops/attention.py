"""A random op with structured fields, an optional result and a backward kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import declop
from declop import Op, WithResiduals

from . import backends
from ._common import bad_shapes, wide


class Attended(NamedTuple):
    output: Tensor
    lse: Tensor | None
    """The log-sum-exp of each query's scores, if `return_lse` asks for it. It is differentiable."""


class Memo(NamedTuple):
    lse: Tensor
    seed: Tensor | None


_REACH = attrs.validators.optional(attrs.validators.ge(0))


def _is_decoding(op: "Attention", q: Tensor, k: Tensor, v: Tensor) -> bool | declop.Unsupported:
    if q.shape[2:3] != (1,) or op.dropout:
        return declop.Unsupported("it takes one query, and no dropout")
    return backends.cpp_serves(op, q, k, v)


class Attention(Op, random=True, autocast="lower"):
    """softmax(q @ k.T * scale) @ v, with no more than `block` by `block` scores of a head in memory at a time.

    q is [batch, heads, queries, width]. k and v are [batch, groups, keys, width], and heads share a group in order.
    The queries stand at the last positions of the keys.
    """

    window: tuple[int | None, int | None] = attrs.field(
        default=(None, None), validator=attrs.validators.deep_iterable(_REACH)
    )
    """How far a query sees to its left and to its right. None is no limit, so (None, 0) is causal."""
    scale: float | None = None
    dropout: float = attrs.field(default=0.0, validator=[attrs.validators.ge(0), attrs.validators.lt(1)])
    return_lse: bool = False
    block: int = attrs.field(default=128, validator=attrs.validators.gt(0))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> WithResiduals[Attended, Memo]:
        call = self.start(q, k, v)
        rows, columns = slice(0, q.shape[2]), slice(0, k.shape[2])
        scores = call.scores(rows, columns)
        output = _times(call.dropped(scores.softmax(-1), rows, columns), call.v)
        return self.finish(output.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1, 2), call.seed)

    @declop.kernel("cpu")
    @declop.kernel("cuda")
    def blockwise(self, q: Tensor, k: Tensor, v: Tensor) -> WithResiduals[Attended, Memo]:
        call = self.start(q, k, v)
        output, lse = call.q.new_empty(call.q.shape), call.q.new_empty(call.q.shape[:-1])
        # A finite start keeps a query that sees nothing of a block from subtracting infinity from itself.
        lowest, zero = lse.new_full((), torch.finfo(lse.dtype).min), lse.new_zeros(())
        for rows, blocks in call.blocks():
            top, total, mixed = lowest, zero, zero
            for columns in blocks:
                scores = call.scores(rows, columns)
                before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                weights, fade = scores.sub_(top).exp_(), (before - top).exp_()
                total = weights.sum(-1, keepdim=True).addcmul_(total, fade)
                mixed = _times(call.dropped(weights, rows, columns), call.v[:, :, columns]).addcmul_(mixed, fade)
            output[:, :, :, rows], lse[:, :, :, rows] = mixed / total, (top + total.log())[..., 0]
        return self.finish(output.flatten(1, 2).to(q.dtype), lse.flatten(1, 2), call.seed)

    @declop.kernel("cpu", dtypes=backends.cpp.TYPES, when=_is_decoding, priority=1)
    def decode(self, q: Tensor, k: Tensor, v: Tensor) -> WithResiduals[Attended, Memo]:
        """With one query there is so little to compute that `blockwise` spends its time in Python."""
        self.validate(q, k, v)
        if q.shape[2] != 1 or self.dropout:
            raise ValueError("Attention.decode takes one query, and no dropout.")
        if self.window[0] is not None:
            k, v = k[:, :, -1 - self.window[0] :], v[:, :, -1 - self.window[0] :]
        return self.finish(*backends.cpp.decode(q, k, v, self.scale_for(q)), None)

    def fake(self, q: Tensor, k: Tensor, v: Tensor) -> WithResiduals[Attended, Memo]:
        """Written out, because tracing `forward` would put the guards of its reshapes on a dynamic length."""
        call = self.start(q, k, v)
        return self.finish(q.new_empty(q.shape), call.q.new_empty(q.shape[:3]), call.seed)

    def backward_cpu(
        self, grad: Attended, q: Tensor, k: Tensor, v: Tensor, result: Attended, residuals: Memo
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's weights are computed again, from the log-sum-exp and the seed."""
        call = _Call(self, q, k, v, residuals.seed)
        incoming, lse = call.grouped(grad.output), call.grouped(residuals.lse)
        baseline = (incoming * call.grouped(result.output)).sum(-1, keepdim=True)
        if grad.lse is not None:
            baseline -= call.grouped(grad.lse)[..., None]
        grad_q, grad_k, grad_v = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
        for rows, blocks in call.blocks():
            arriving = incoming[:, :, :, rows].contiguous()
            for columns in blocks:
                weights = call.scores(rows, columns).sub_(lse[:, :, :, rows, None]).exp_()
                kept = call.dropped(weights, rows, columns)
                slope = _times(arriving, call.v[:, :, columns].mT).mul_(kept)
                slope.addcmul_(weights, baseline[:, :, :, rows], value=-1)
                grad_q[:, :, :, rows] += _times(slope, call.k[:, :, columns])
                grad_k[:, :, columns] += slope.flatten(2, 3).mT @ call.q[:, :, :, rows].flatten(2, 3)
                grad_v[:, :, columns] += kept.flatten(2, 3).mT @ arriving.flatten(2, 3)
        return grad_q.mul_(self.scale_for(q)).flatten(1, 2), grad_k, grad_v

    backward_cuda = backward_cpu

    def validate(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        fits = q.dim() == k.dim() == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
        if not (fits and k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0 and q.shape[2] <= k.shape[2]):
            expected = "q as [batch, n * groups, queries, width], k and v as [batch, groups, keys >= queries, width]"
            raise bad_shapes(self, expected, q, k, v)

    def scale_for(self, q: Tensor) -> float:
        return q.shape[3] ** -0.5 if self.scale is None else self.scale

    def start(self, q: Tensor, k: Tensor, v: Tensor) -> "_Call":
        self.validate(q, k, v)
        return _Call(self, q, k, v, torch.randint(2**31, (), device=q.device) if self.dropout else None)

    def finish(self, output: Tensor, lse: Tensor, seed: Tensor | None) -> WithResiduals[Attended, Memo]:
        return WithResiduals(Attended(output, lse if self.return_lse else None), Memo(lse, seed))

    def samples(self, device: torch.device) -> Iterator[object]:
        q, k, v = (torch.randn(2, *shape, 3, device=device) for shape in [(4, 3), (2, 4), (2, 4)])
        yield q[:, :, :1].clone(), k, v
        yield declop.testing.Sample(q, k, v, window=(2, 0), dropout=0.3, return_lse=True, block=2)


class _Call:
    """The arguments of one call, in float32 at least, with q scaled and as [batch, groups, heads, queries, width]."""

    def __init__(self, op: Attention, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None) -> None:
        self.op, self.k, self.v, self.seed = op, wide(k), wide(v), seed
        self.q = self.grouped(q) * op.scale_for(q)
        self.offset = k.shape[2] - q.shape[2]

    def grouped(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(wide(tensor), 1, (self.k.shape[1], tensor.shape[1] // self.k.shape[1]))

    def blocks(self) -> Iterator[tuple[slice, list[slice]]]:
        """Each block of queries, with the blocks of keys that its window touches."""
        (left, right), size, queries, keys = self.op.window, self.op.block, self.q.shape[3], self.k.shape[2]
        for start in range(0, queries, size):
            stop = min(start + size, queries)
            first = 0 if left is None else max(start + self.offset - left, 0)
            last = keys if right is None else min(stop + self.offset + right, keys)
            yield slice(start, stop), [slice(at, min(at + size, last)) for at in range(first, last, size)]

    def scores(self, rows: slice, columns: slice) -> Tensor:
        scores, (left, right) = _times(self.q[:, :, :, rows], self.k[:, :, columns].mT), self.op.window
        if left is not None:
            scores.masked_fill_(self._distances(rows, columns) < -left, -math.inf)
        if right is not None:
            scores.masked_fill_(self._distances(rows, columns) > right, -math.inf)
        return scores

    def dropped(self, weights: Tensor, rows: slice, columns: slice) -> Tensor:
        """Dropout hashes the seed with each weight's place, so every kernel and every block size drops the same."""
        if self.seed is None:
            return weights
        heads = self._indices(slice(0, math.prod(weights.shape[:3]))).view(*weights.shape[:3], 1, 1)
        bits = self.seed
        for place in (heads, self._indices(rows)[:, None], self._indices(columns)):
            bits = _scrambled(_scrambled(bits) ^ place)
        return weights * (bits >= int(self.op.dropout * 2**32)) / (1 - self.op.dropout)

    def _indices(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self.q.device)

    def _distances(self, rows: slice, columns: slice) -> Tensor:
        return self._indices(columns) - self._indices(slice(rows.start + self.offset, rows.stop + self.offset))[:, None]


def _times(grouped: Tensor, shared: Tensor) -> Tensor:
    """A product in which the heads of a group share the right-hand matrix, without copying it."""
    return torch.unflatten(grouped.flatten(2, 3) @ shared, 2, grouped.shape[2:4])


def _scrambled(bits: Tensor) -> Tensor:
    """A permutation of the 32-bit numbers. The factors are odd, and small enough for int64 not to overflow."""
    for factor in (0x2C9277B5, 0x5F356495):
        bits = (bits ^ (bits >> 16)) * factor & 0xFFFFFFFF
    return bits
