"""Keeping the value of a `Mut` argument from before the write, for the backward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import compilers


def snapshot(tensor: Tensor) -> Tensor:
    """A clone that a compiler must make in the forward pass.

    It would drop a plain one, or put it off until the backward pass, and then read an input that has been overwritten.
    `declop::snapshot` claims to write to its argument, so the real write cannot come before it.
    """
    is_parameter = tensor.is_leaf and tensor.requires_grad  # Nothing may write to one.
    if not compilers.is_functional(tensor) or is_parameter or not compilers.may_look_inside_ops():
        return tensor.clone()
    tracked = tensor.clone() if tensor.requires_grad else None
    with torch.no_grad():
        value: Tensor = torch.ops.declop.snapshot.default(tensor)
        return value if tracked is None else tracked.copy_(value)
