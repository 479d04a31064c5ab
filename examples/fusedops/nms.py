"""An op whose result has a size that depends on the data."""

from collections.abc import Iterator

import torch
from torch import Tensor

import declop
from declop import NoGrad, Op

from . import backends
from ._common import bad_shapes, wide


class NMS(Op):
    """Non-maximum suppression: the indices of the boxes that no better, kept box overlaps too much, best first."""

    threshold: float = 0.5
    """The intersection over union above which a box is dropped."""

    def forward(self, boxes: NoGrad[Tensor], scores: NoGrad[Tensor]) -> Tensor:
        order = self.ranked(boxes, scores)
        low, high = wide(boxes[order, :2]), wide(boxes[order, 2:])
        shared = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
        areas = (high - low).prod(-1)
        covers = (shared / (areas[:, None] + areas - shared) > self.threshold).triu(1)
        keep = torch.ones_like(order, dtype=torch.bool)
        for index in range(len(order)):
            keep = keep & ~(keep[index] & covers[index])
        return order[keep]

    @backends.cpp_kernel()
    def cpp(self, boxes: Tensor, scores: Tensor) -> Tensor:
        order = self.ranked(boxes, scores)
        return order[backends.cpp.suppress(boxes[order], self.threshold)]

    def fake(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return boxes.new_empty(declop.dynamic_size(max=boxes.shape[0]), dtype=torch.int64)

    def ranked(self, boxes: Tensor, scores: Tensor) -> Tensor:
        if scores.dim() != 1 or boxes.shape != (len(scores), 4):
            raise bad_shapes(self, "boxes as [count, 4], each x1, y1, x2, y2, and scores as [count]", boxes, scores)
        return scores.argsort(descending=True, stable=True)

    def samples(self, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
        corners = torch.rand(12, 2, device=device)
        yield torch.cat([corners, corners + 1], 1), torch.rand(12, device=device)
