"""An op that computes its gradients during the forward pass, but only those that are needed."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import declop
from declop import Mut, Needs, Op, WithResiduals

from ._common import bad_shapes, wide


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None


class LinearCrossEntropy(Op, autocast="lower"):
    """cross_entropy(hidden @ weight.T, target), with no more than `chunk` rows of logits in memory at a time."""

    chunk: int = attrs.field(default=128, validator=attrs.validators.gt(0))
    ignore_index: int = -100

    def forward(
        self, hidden: Tensor, weight: Tensor, target: Tensor, *, needs: Needs = Needs()
    ) -> WithResiduals[Tensor, Gradients]:
        self.validate(hidden, weight, target)
        logits, counted = wide(hidden @ weight.T), target != self.ignore_index
        loss = torch.nn.functional.cross_entropy(logits, target, ignore_index=self.ignore_index)
        wanted = target[:, None] == torch.arange(weight.shape[0], device=target.device)
        slope = (logits.softmax(-1) - wanted.to(logits.dtype)) * counted[:, None] / counted.sum().clamp(min=1)
        grad_hidden = slope.to(weight.dtype) @ weight if needs.hidden else None
        grad_weight = slope.T @ wide(hidden) if needs.weight else None
        return WithResiduals(loss, Gradients(grad_hidden, grad_weight))

    @declop.kernel("cpu")
    @declop.kernel("cuda")
    def chunked(
        self, hidden: Tensor, weight: Tensor, target: Tensor, *, needs: Needs = Needs()
    ) -> WithResiduals[Tensor, Gradients]:
        self.validate(hidden, weight, target)
        counted = target != self.ignore_index
        total, count = wide(hidden.new_zeros(())), counted.sum()
        grad_hidden = hidden.new_empty(hidden.shape) if needs.hidden else None
        grad_weight = total.new_zeros(weight.shape) if needs.weight else None
        for start in range(0, len(hidden), self.chunk):
            rows = slice(start, start + self.chunk)
            index, live = target[rows].where(counted[rows], 0)[:, None], counted[rows, None]
            logits = wide(hidden[rows] @ weight.T)
            logits -= logits.amax(-1, keepdim=True)
            chosen = logits.gather(1, index)
            sums = logits.exp_().sum(-1, keepdim=True)
            total += (sums.log() - chosen).where(live, 0).sum()
            if needs.hidden or needs.weight:  # The logits turn into their own gradient.
                slope = logits.scatter_add_(1, index, -sums).mul_(live / (sums * count.clamp(min=1)))
                if grad_hidden is not None:
                    grad_hidden[rows] = slope.to(weight.dtype) @ weight
                if grad_weight is not None:
                    grad_weight.addmm_(slope.T, wide(hidden[rows]))
        return WithResiduals(total / count, Gradients(grad_hidden, grad_weight))

    def backward(self, grad: Tensor, residuals: Mut[Gradients]) -> Gradients:
        """Scaling in place saves a second tensor of the size of `weight`."""
        return Gradients(*(None if part is None else part.mul_(grad) for part in residuals))

    def validate(self, hidden: Tensor, weight: Tensor, target: Tensor) -> None:
        if hidden.dim() != 2 or hidden.shape[1:] != weight.shape[1:] or target.shape != hidden.shape[:1]:
            expected = "hidden as [rows, width], weight as [classes, width] and target as [rows]"
            raise bad_shapes(self, expected, hidden, weight, target)

    def samples(self, device: torch.device) -> Iterator[object]:
        target = torch.tensor([3, 0, self.ignore_index, 6, 3], device=device)
        yield declop.testing.Sample(torch.randn(5, 4, device=device), torch.randn(7, 4, device=device), target, chunk=2)
