"""Rules for dispatch modes, and for Tensor subclasses that have a `__torch_dispatch__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from .._lower.signature import Flat, tensors_in
from .._torch import compilers, keys
from .._types.leaves import TensorKind
from . import aliasing, flops, kernels, subclasses
from .compiling import caches, carried, expansion, functional, impure, inlining
from .dtensor import sharding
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
    with subclasses.as_kernel():
        returns = operator.run(method, flat, **({"mode": owner} if method.takes_mode else {}))
        return aliasing.unshared(returns, tensors_in(flat))


def _is_declared(operator: Operator, kind: type) -> bool:
    """Whether an annotation names this subclass, so that the kernels expect it."""
    parts = (part for parameter in operator.definition.parameters for part in parameter.kind.walk())
    return any(isinstance(part, TensorKind) and part.dispatches and issubclass(kind, part.cls) for part in parts)


def rules_for(operator: Operator, kind: type) -> list[PythonRule]:
    """What the op does under this mode, or with this subclass, in the order in which it is tried."""
    if sharding.is_registered(operator, kind) and not kernels.candidates(operator, kind):
        return []  # not remembered, since a strategy may be registered later
    cache = operator.cache
    rules: list[PythonRule] | None = cache.get(("python", kind))
    if rules is None:
        rules = _derived_rules(operator, kind)
        if kernels.candidates(operator, kind) or _is_declared(operator, kind):
            rules.insert(caches.note in rules, _written)
        cache["python", kind] = rules
    return rules


def _derived_rules(operator: Operator, kind: type) -> list[PythonRule]:
    if issubclass(kind, Tensor):
        if sharding.serves(kind):
            return [caches.note, sharding.at_dtensor]
        return [] if issubclass(kind, compilers.TRACING_TENSORS) else [caches.note, subclasses.own_or_forward]
    functionalizes = issubclass(kind, compilers.FunctionalMode)
    is_impure = operator.definition.draws or operator.definition.options.effects
    wanted: list[tuple[PythonRule, bool]] = [
        (caches.note, issubclass(kind, compilers.FakeMode)),
        (expansion.at_functional, functionalizes),
        (inlining.inline, functionalizes and inlining.is_allowed(operator)),
        (functional.through_twin, functionalizes and functional.needs_twin(operator)),
        (impure.trace, impure.concerns(operator.definition, kind)),
        (impure.in_checkpoint, is_impure and (functionalizes or compilers.is_checkpoint_mode(kind))),
        (flops.count, compilers.is_flop_mode(kind)),
    ]
    return [rule for rule, applies in wanted if applies] + carried.rules_for(operator, kind)
