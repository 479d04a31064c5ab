"""Backward passes under compiled autograd.

Dynamo traces each node's `backward`, and cannot follow declop's. So it is shown one call that it puts into its graph
unread, with a number that stands for all backward passes that differ only in their tensors and sizes.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._types import tree
from .call_record import CallRecord, TensorMeta
from .saved_tensors import DISCRETE

Run: TypeAlias = Callable[[CallRecord, Sequence[Any], Sequence[Tensor | None]], Sequence[Tensor | None]]
"""From a record, the saved tensors and the gradients of the outputs to the gradients of the inputs."""

_numbers: dict[Hashable, int] = {}
_known: list[tuple[Run, CallRecord]] = []


def prepare(ctx: Any, run: Run, record: CallRecord) -> None:
    """Give a node the attributes that `traced` reads."""
    _allow()
    shapes: list[Any] = []
    record.map(lambda meta: shapes.append(meta.shape or ()))
    key = (
        run,
        record.plan,
        _describe([record.values, record.needs, record.saved, record.takes_untracked, record.anchors]),
    )
    if key not in _numbers:
        _known.append((run, record))
        _numbers[key] = len(_known) - 1
    ctx.sizes = [size for shape in shapes for size in shape]
    ctx.number = str(_numbers[key])  # Dynamo would come to treat an int as a size


def _describe(node: Any) -> tuple[Any, ...]:
    """A value that is equal for trees that differ only in the sizes of their tensors."""
    if isinstance(node, TensorMeta):
        rank = None if node.shape is None else len(node.shape)
        return rank, node.dtype, node.device, node.saved_index, node.output_index, node.requires_grad
    parts = tree.children(node)
    if parts is not None:
        return type(node), *((key, _describe(part)) for key, part in parts.items())
    return type(node), repr(node) if isinstance(node, (float, complex, *DISCRETE)) else id(node)


@functools.cache
def _allow() -> None:
    torch.compiler.allow_in_graph(_run_known)


def _run_known(
    number: str, sizes: Sequence[int], saved: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    (run, record), remaining = _known[int(number)], iter(sizes)

    def resized(meta: TensorMeta) -> TensorMeta:
        meta = copy.copy(meta)
        meta.shape = meta.shape and torch.Size([next(remaining) for _ in meta.shape])
        return meta

    return list(run(record.map(resized), saved, grads))


def traced(ctx: Any, grads: Sequence[Tensor | None]) -> Any:
    """What Dynamo traces in place of a node's `backward`. A node that has no record runs eagerly."""
    if ctx.number is None:
        return torch.compiler.disable(ctx.vjp)(ctx.saved_tensors, grads)
    return _run_known(ctx.number, ctx.sizes, ctx.saved_tensors, grads)
