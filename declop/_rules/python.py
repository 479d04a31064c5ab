"""Rules for dispatch modes, and for Tensor subclasses that have a `__torch_dispatch__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from .._lower.signature import Flat, tensors_in
from .._torch import autograd, keys
from .._types.leaves import TensorKind
from . import aliasing, kernels
from .operator import Operator

PythonRule: TypeAlias = Callable[[Operator, Any, Flat], Flat | None]
"""Takes the mode, or the subclass. Gives the returns, or None to leave the call to that mode or subclass."""


def _written(operator: Operator, owner: Any, flat: Flat) -> Flat | None:
    kind = owner if isinstance(owner, type) else type(owner)
    method = kernels.choose_for(operator, kind, flat)
    if method is None and _is_declared(operator, kind):
        method = kernels.choose_for(operator, keys.backend_of(tensors_in(flat)), flat)
        method = method or kernels.fallback(operator, keys.backend_of(tensors_in(flat)))
    if method is None:
        return None
    with autograd.modes(False, False), keys.without_autocast():
        returns = operator.run(method, flat, **({"mode": owner} if method.takes_mode else {}))
        return aliasing.unshared(returns, tensors_in(flat))


def _is_declared(operator: Operator, kind: type) -> bool:
    """Whether an annotation names this subclass, so that the kernels expect it."""
    parts = (part for parameter in operator.definition.parameters for part in parameter.kind.walk())
    return any(isinstance(part, TensorKind) and part.dispatches and issubclass(kind, part.cls) for part in parts)


def rules_for(operator: Operator, kind: type) -> list[PythonRule]:
    """What the op does under this mode, or with this subclass, in the order in which it is tried."""
    return [_written] if kernels.candidates(operator, kind) or _is_declared(operator, kind) else []
