"""Backward passes under compiled autograd.

Dynamo traces each node's `backward`, and would lose its way in declop's. So it sees one call that it puts into its
graph unread, with a number that stands for all backward passes that differ only in their tensors and sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Replayable(Protocol):
    def pattern(self) -> tuple[Hashable, Sequence[int]]:
        """All that tells it from other backward passes but for sizes; and the sizes."""

    def resized(self, sizes: Sequence[int]) -> Any:
        """A backward pass of this pattern."""


_numbers: dict[Hashable, int] = {}
_models: list[Replayable] = []


def prepare(ctx: Any, pull: object = None) -> None:
    """Give a node the attributes that `traced` reads. Its backward pass is `ctx.pull`, unless another is given."""
    _allow()
    ctx.number, pull = None, pull or ctx.pull
    if isinstance(pull, Replayable):
        pattern, ctx.sizes = pull.pattern()
        if pattern not in _numbers:
            _models.append(pull)
            _numbers[pattern] = len(_models) - 1
        ctx.number = str(_numbers[pattern])  # Dynamo would come to treat an int as a size


@functools.cache
def _allow() -> None:
    torch.compiler.allow_in_graph(_replay)


def _replay(
    number: str, sizes: Sequence[int], kept: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    return list(_models[int(number)].resized(sizes)(kept, grads))


def traced(ctx: Any, grads: Sequence[Tensor | None]) -> Any:
    """What Dynamo traces in place of a node's `backward`."""
    if ctx.number is None:
        return torch.compiler.disable(ctx.pull)(ctx.saved_tensors, grads)
    return _replay(ctx.number, ctx.sizes, ctx.saved_tensors, grads)
