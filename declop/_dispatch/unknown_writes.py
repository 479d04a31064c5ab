"""Telling which arguments an op with `mutates="unknown"` has really written to."""

from __future__ import annotations

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, pick
from .._torch import memory, tracing, transforms
from . import synchronization
from .operator import Operator

_COUNTED_BY_DISPATCHER = 1
"""The version of a new copy after a kernel that has not written to it."""


def has_changed(operator: Operator, flat: Flat, tensor: Tensor, copy: Tensor) -> bool:
    """Whether the copy of an argument on which the kernel has run differs from that argument.

    On an accelerator, the version counter shows the writes of torch code. Other code is expected to write to the same
    arguments whenever it is given the same flags.
    """
    old, new = transforms.innermost(tensor), transforms.innermost(copy)
    is_parameter = tensor.is_leaf and tensor.requires_grad  # A write to it is an error, so only its values may tell.
    if not (is_parameter or synchronization.is_free([new])) and memory.version(new) > _COUNTED_BY_DISPATCHER:
        return True
    with tracing.real_tensors():
        changed = ~torch.isclose(old, new, 0, 0, equal_nan=True).all()
    index = [each is tensor for each in pick(flat, operator.signature.mutable)].index(True)
    error = ContractError(
        f"{operator.title} has written to a tensor that its first call only read.\n"
        'Mark what it may write as Mut[Tensor], in place of mutates="unknown".'
    )
    return synchronization.ask(operator, changed, error, (index, *(slot for slot in flat if type(slot) is bool)))
