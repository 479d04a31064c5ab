"""`inline=True`: a compiler gets the ops inside `forward`, or inside a kernel that wraps its Triton launches.

This happens where the compiler functionalizes, which is beneath autograd. So a written `backward` still holds.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.library import wrap_triton

from .._dispatch import escape_detection, kernels, reached_state, subclasses
from .._dispatch.operator import Operator
from .._errors import DeclopError
from .._lower.signature import Flat, map_slots
from .._read.definition import Method
from .._torch import compilers, keys, tracing


def is_allowed(operator: Operator) -> bool:
    """A graph would keep none of the effects that `forward` has in Python."""
    definition = operator.definition
    return definition.options.inline and not definition.options.effects


def inline(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    if subclasses.among(flat) or not compilers.may_look_inside_ops():
        return None
    backend = kernels.backend_for(operator, flat)
    method, choice = kernels.certain(operator, backend), _choice(operator, backend)
    # A kernel that is added or forced later would be passed over where another is inlined.
    subject = f"the {backend} kernels of {operator.qualname}"
    compilers.recompile_unless(lambda: _choice(operator, backend) == choice, subject, subject)
    if method is None or not (method is operator.definition.forward or wraps_triton(operator, method)):
        return None
    try:
        with mode, subclasses.as_kernel(), escape_detection.watching():
            returns = operator.run(method, flat)
            # The op promises results of their own. The compiler drops each copy that it can.
            values = [index for index, column in enumerate(operator.signature.returns) if not column.structural]
            return map_slots(torch.clone, returns, values)
    except Exception as error:
        if isinstance(error, DeclopError) or not (
            escape_detection.leaves_torch(error) or tracing.is_data_dependent(error)
        ):
            raise
        reason = f"{method.name} needs data ({escape_detection.summary(error)})"
        raise operator.missing("cannot be inlined", reason, "Remove inline=True") from error


def _choice(operator: Operator, backend: str) -> object:
    return operator.kernels, operator.is_foreign(backend, *keys.COMPOSITES)


def wraps_triton(operator: Operator, method: Method) -> bool:
    """Calling `torch.library.wrap_triton`, directly or not, is how a kernel says that it can be traced."""
    reached = reached_state.ReachedState()
    reached.add_without_running(method.function, operator.cls)
    return "wrap_triton" in reached.names.loaded | reached.names.attributes or reached.has_seen(wrap_triton)
