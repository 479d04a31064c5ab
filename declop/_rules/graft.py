"""Values that come from one place, with derivatives that come from another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch import autograd, transforms
from .nodes import Gradients, Node, Pure, linearise


@functools.cache
def _node() -> Node:
    return Node("DeclopGraft")


def graft(values: Sequence[Tensor], function: Pure, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`values`, with every derivative of `function(*tensors)`, at every level.

    The function runs only when a derivative is really taken, so it may be one that raises.
    """
    if not transforms.active():
        live = [transforms.unwrap_if_dead(tensor) for tensor in tensors]
        return _tie([value.detach() for value in values], function, live)
    level = transforms.Level()
    if level.kind == "Vmap":
        return _batched(level, values, function, tensors)
    tensors = [level.lift(tensor) for tensor in tensors]
    inner_values, inner_tensors = ([level.unwrap(level.lift(t)) for t in group] for group in (values, tensors))
    with level.lowered():
        inner = graft(inner_values, function, inner_tensors)
    wrapped = [level.wrap(value) for value in inner]
    return wrapped if level.kind == "Functionalize" else _tie(wrapped, function, tensors)


def _batched(
    level: transforms.Level, values: Sequence[Tensor], function: Pure, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    inner, dims = zip(*map(level.unbatch, tensors))
    unbatched = [level.unbatch(value) for value in values]
    with level.lowered():
        if all(dim is None for dim in dims):
            return graft(values, function, inner)
        fronts = [to_front(value, dim, level.batch_size) for value, dim in unbatched]
        grafted = graft(fronts, torch.vmap(lambda *given: list(function(*given)), in_dims=dims), inner)
    return [level.batch(value) for value in grafted]


def to_front(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """The tensor with its batch dimension first. One that has none is repeated."""
    return tensor.expand(size, *tensor.shape).contiguous() if dim is None else tensor.movedim(dim, 0) if dim else tensor


def _tie(values: Sequence[Tensor], function: Pure, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    wanted = [tensor.requires_grad for tensor in tensors]

    def pull(kept: Sequence[Tensor], grads: Gradients) -> Gradients:
        if all(grad is None for grad in grads):
            return [None] * len(wanted)
        return linearise(function, kept, wanted)(grads)

    def push(tangents: Gradients) -> Gradients:
        return [autograd.unpack_dual(output)[1] for output in function(*tensors)]

    return _node().tie(tensors, values, tensors, pull, push)


def tripwire(values: Sequence[Tensor], error: Callable[[], Exception], anchors: Sequence[Tensor]) -> list[Tensor]:
    """`values`, which keep their derivatives, except that taking one with respect to an anchor raises."""
    if not anchors or not values:
        return list(values)
    (zero,) = graft([values[0].new_zeros(()).real], refusing(error), anchors)
    return [value + zero.to(value.device, value.dtype) for value in values]


def refusing(error: Callable[[], Exception]) -> Pure:
    def refuse(*tensors: Tensor) -> Sequence[Tensor]:
        raise error()

    return refuse
