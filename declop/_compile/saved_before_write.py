"""Keeping the value of a `Mut` argument from before the write, for the backward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import compilers, inductor_writes, patches
from . import overlapping_arguments


def snapshot(tensor: Tensor) -> Tensor:
    """A clone that a compiler must make in the forward pass.

    It would drop a plain one, or put it off until the backward pass, and then read an input that has been overwritten.
    `declop::snapshot` claims to write to its argument, so the real write cannot come before it.
    """
    is_parameter = compilers.is_parameter(tensor)  # Nothing may write to one.
    if not compilers.is_functional(tensor) or is_parameter or not compilers.may_look_inside_ops():
        return tensor.clone()
    patches.prepare_reinplacing(torch.ops.declop.snapshot.default, overlapping_arguments.may_overlap)
    tracked = tensor.clone() if tensor.requires_grad else None
    with torch.no_grad():
        # torch passes a conjugate or negative view only to those ops that return what they write.
        is_lazy = tensor.is_conj() or tensor.is_neg()
        source = tensor.clone() if is_lazy or inductor_writes.is_view_of_offset_base(tensor) else tensor
        value: Tensor = torch.ops.declop.snapshot.default(source)
        if source is not tensor:
            tensor.copy_(source)
        return value if tracked is None else tracked.copy_(value)
