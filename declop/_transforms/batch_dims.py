"""Taking the batch dimension of one `vmap` off the tensors of a call, and putting it back.

Two arguments are one object afterwards only if they were before, since `forward` may ask whether `x is y`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._lower.signature import Flat, map_distinct, tensors_in


def in_front(flat: Sequence[Any], unbatch: Callable[[Tensor], tuple[Tensor, int | None]]) -> tuple[Flat, list[bool]]:
    """With each batch dimension first, and for each tensor whether it has one."""
    flags: dict[int, bool] = {}

    def inner(tensor: Tensor) -> Tensor:
        value, dim = unbatch(tensor)
        flags[id(tensor)] = dim is not None
        return value if dim is None else value.movedim(dim, 0)

    return map_distinct(inner, flat), [flags[id(tensor)] for tensor in tensors_in(flat)]


def as_samples(flat: Sequence[Any], batched: Sequence[bool], sample: Callable[[Tensor], Tensor]) -> Flat:
    """With `sample` applied to the tensors whose first dimension is the batch."""
    chosen = {id(tensor) for tensor, flag in zip(tensors_in(flat), batched) if flag}
    return map_distinct(lambda tensor: sample(tensor) if id(tensor) in chosen else tensor, flat)
