"""`inline=True`: a compiler gets the ops inside `forward`.

This happens where the compiler functionalizes, which is beneath autograd. So a written `backward` still holds.
"""

from __future__ import annotations

from typing import Any

import torch

from .._errors import DeclopError
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import compilers, keys, tracing
from . import kernels, subclasses, watch
from .forcing import forced_name
from .operator import Operator


def is_allowed(operator: Operator) -> bool:
    """A graph would keep none of the effects that `forward` has in Python."""
    definition = operator.definition
    return definition.options.inline and definition.has_body and not definition.options.effects


def inline(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    if subclasses.among(flat) or not compilers.may_look_inside_ops():
        return None
    if not kernels_leave_forward(operator, flat):
        return None
    try:
        with mode, subclasses.as_kernel(), watch.watching():
            returns = operator.run(operator.definition.forward, flat)
            # The op promises results of their own. The compiler drops each copy that it can.
            values = [index for index, column in enumerate(operator.signature.returns) if not column.structural]
            return map_slots(torch.clone, returns, values)
    except Exception as error:
        if isinstance(error, DeclopError) or not (watch.leaves_torch(error) or tracing.is_data_dependent(error)):
            raise
        reason = f"forward needs data ({watch.summary(error)})"
        raise operator.missing("cannot be inlined", reason, "Remove inline=True") from error


def kernels_leave_forward(operator: Operator, flat: Flat) -> bool:
    """Whether `forward` serves every call on this backend. A `when` may look at data, so it is left for run time."""
    backend, forced = backend_for(operator, flat), forced_name(operator)
    if operator.is_foreign(backend, *keys.COMPOSITES) or operator.definition.identity.existing:
        return False
    return forced == "forward" if forced else not kernels.candidates(operator, backend)


def backend_for(operator: Operator, flat: Flat) -> str:
    tensors = tensors_in(flat)
    if tensors:
        return keys.backend_of(tensors)
    named = {slot.name: value for slot, value in zip(operator.signature.slots, flat) if isinstance(value, torch.device)}
    return keys.of_device(named.get("device") or next(iter(named.values()), None) or torch.get_default_device())
