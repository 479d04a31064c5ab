"""Keeping the value of a `Mut` argument from before the write, for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch import compilers, inductor_writes, patches
from . import overlapping_arguments


def snapshot(tensor: Tensor) -> Tensor:
    """A clone that a compiler must make in the forward pass.

    It would drop a plain one, or put it off until the backward pass, and then read an input that has been overwritten.
    `declop::snapshot` claims to write to its argument, so the real write cannot come before it.
    """
    if not _may_be_read_again(tensor):
        return tensor.clone()
    tracked = tensor.clone() if tensor.requires_grad else None
    value: Tensor = _claim_write(torch.ops.declop.snapshot.default, tensor)
    with torch.no_grad():
        return value if tracked is None else tracked.copy_(value)


def hide_origin(tensor: Tensor) -> None:
    """Before traced code reads and then overwrites this tensor, make its value the result of an opaque node.

    The backward pass can then no longer take it from the graph's input. It is copied only if that pass needs it.
    """
    if _may_be_read_again(tensor):
        _claim_write(torch.ops.declop.hide_origin.default, tensor)


def _may_be_read_again(tensor: Tensor) -> bool:
    """Whether a compiler might make the backward pass read this tensor from the graph's input, after the write."""
    is_parameter = compilers.is_parameter(tensor)  # Nothing may write to one.
    return compilers.is_functional(tensor) and not is_parameter and compilers.may_look_inside_ops()


def _claim_write(overload: Any, tensor: Tensor) -> Any:
    patches.prepare_reinplacing(overload, overlapping_arguments.may_overlap)
    with torch.no_grad():
        # torch passes a conjugate or negative view only to those ops that return what they write.
        is_lazy = tensor.is_conj() or tensor.is_neg()
        source = tensor.clone() if is_lazy or inductor_writes.has_unusable_base(tensor) else tensor
        result = overload(source)
        if source is not tensor:
            tensor.copy_(source)
        return result
