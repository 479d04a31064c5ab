"""Telling which arguments an op with `mutates="unknown"` has really written to.

While gradients are recorded, its kernel runs on copies. To bring all of them back would be an error for a parameter,
and would ask a written `backward` for the gradients of writes that never happen.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, pick
from .._read.definition import Source
from .._torch import accelerators, compilers, memory, tracing, transforms
from .._types.leaves import Nothing
from . import synchronization
from .operator import Operator

_COUNTED_BY_DISPATCHER = 1
"""The version of a new copy after a kernel that has not written to it."""


def really_written(operator: Operator, flat: Flat, new: Flat, copied: Sequence[bool]) -> list[bool]:
    """For each tensor that may be written, whether it has a copy that must be brought back."""
    slots = operator.signature.updated
    found = [(slot, *pair) for slot in slots for pair in zip(pick(flat, [slot]), pick(new, [slot]))]
    return [flag and _is_written(operator, flat, *each) for each, flag in zip(found, copied)]


def _is_written(operator: Operator, flat: Flat, slot: int, tensor: Tensor, copy: Tensor) -> bool:
    is_parameter = compilers.is_parameter(tensor)
    if tracing.has_no_data([tensor]):
        if is_parameter and compilers.is_functional(tensor):
            # The graph leaves the write out, and may be run again on a tensor that is no parameter.
            problem = f"{operator.title} has written to an argument that was a parameter when the call was compiled."
            accelerators.assert_async(_are_equal(tensor.detach(), copy.detach()), problem)
        return not is_parameter
    # A write may leave the values as they were and still have a derivative, as that of `x.mul_(ones)` has.
    if not is_parameter and _may_differentiate_write(operator, slot):
        return True
    return has_changed(operator, flat, tensor, copy)


def _may_differentiate_write(operator: Operator, slot: int) -> bool:
    definition, signature = operator.definition, operator.signature
    if not definition.has_written_derivative or slot in signature.updated[: len(signature.result.aliases)]:
        return True
    rules = [rule for rule in (definition.backward, *definition.backward_kernels.values()) if rule]
    if not rules:  # The `jvp` of an op that returns None gives the tangents of its writes.
        return isinstance(definition.result, Nothing)
    index = next(index for index, argument in enumerate(signature.arguments) if slot in argument.slots)
    return any(rule.takes(Source.GRAD, index) for rule in rules)


def _are_equal(old: Tensor, new: Tensor) -> Tensor:
    return torch.isclose(old, new, 0, 0, equal_nan=True).all()


def has_changed(operator: Operator, flat: Flat, tensor: Tensor, copy: Tensor) -> bool:
    """Whether the copy of an argument on which the kernel has run differs from that argument.

    On an accelerator, the version counter shows the writes of torch code. Other code is expected to write to the same
    arguments whenever it is given the same flags.
    """
    old, new = transforms.innermost(tensor), transforms.innermost(copy)
    is_parameter = compilers.is_parameter(tensor)  # A write to it is an error, so only its values may tell.
    if not (is_parameter or synchronization.is_free([new])) and memory.version(new) > _COUNTED_BY_DISPATCHER:
        return True
    with tracing.real_tensors():
        changed = ~_are_equal(old, new)
    index = [each is tensor for each in pick(flat, operator.signature.mutable)].index(True)
    error = ContractError(
        f"{operator.title} has written to a tensor that its first call only read.\n"
        'Mark what it may write as Mut[Tensor], in place of mutates="unknown".'
    )
    return synchronization.ask(operator, changed, error, (index, *(slot for slot in flat if type(slot) is bool)))
