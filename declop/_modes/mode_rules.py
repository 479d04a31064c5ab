"""Which rules serve an op under a dispatch mode, or with a Tensor subclass that has a `__torch_dispatch__`.

Every tracer is such a mode, so this is where the rules of `_compile` are chosen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from .._compile import caches, decompose, functional_variant, impure, inlining, nontensor_outputs, traced_views
from .._dispatch import kernels, shared_results, subclasses
from .._dispatch.operator import Operator, cached_per_operator
from .._dtensor import sharding
from .._lower.signature import Flat, tensors_in
from .._torch import compilers, keys
from .._types.leaves import TensorKind
from . import flops, selective_checkpoint

PythonRule: TypeAlias = Callable[[Operator, Any, Flat], Flat | None]
"""Takes the mode, or the subclass. Gives the returns, or None to leave the call to that mode or subclass."""


def _written(operator: Operator, owner: Any, flat: Flat) -> Flat | None:
    kind = owner if isinstance(owner, type) else type(owner)
    method = kernels.choose(operator, kind, flat)
    if method is None and _is_declared(operator, kind):
        method = kernels.choose(operator, keys.backend_of(tensors_in(flat)), flat)
        method = method or kernels.fallback(operator, keys.backend_of(tensors_in(flat)), flat)
    if method is None:
        return None
    with subclasses.as_kernel():
        returns = operator.run(method, flat, **({"mode": owner} if method.takes_mode else {}))
        return shared_results.as_promised(operator, returns, flat)


def _inlined_with_views(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    returns = inlining.inline(operator, mode, flat)
    with mode:
        return None if returns is None else traced_views.with_views(operator, flat, returns)


def _is_declared(operator: Operator, kind: type) -> bool:
    """Whether an annotation names this subclass, so that the kernels expect it."""
    parts = (part for parameter in operator.definition.parameters for part in parameter.kind.walk())
    return any(isinstance(part, TensorKind) and part.dispatches and issubclass(kind, part.cls) for part in parts)


def rules_for(operator: Operator, kind: type) -> list[PythonRule]:
    """What the op does under this mode, or with this subclass, in the order in which it is tried."""
    if issubclass(kind, Tensor) and sharding.is_registered(operator, kind) and not kernels.candidates(operator, kind):
        return []  # not remembered, since a strategy may be registered later
    return _rules_for(operator, kind)


@cached_per_operator
def _rules_for(operator: Operator, kind: type) -> list[PythonRule]:
    rules = _derived_rules(operator, kind)
    if kernels.candidates(operator, kind) or _is_declared(operator, kind):
        rules.insert(1 if caches.note in rules else 0, _written)
    return rules


def _derived_rules(operator: Operator, kind: type) -> list[PythonRule]:
    if issubclass(kind, Tensor):
        if sharding.serves(kind):
            return [caches.note, sharding.at_dtensor]
        return [] if issubclass(kind, compilers.TRACING_TENSORS) else [caches.note, subclasses.own_or_forward]
    functionalizes = issubclass(kind, compilers.FunctionalMode)
    is_impure = operator.definition.is_random or operator.definition.options.effects
    must_repeat, has_views = selective_checkpoint.concerns(operator), bool(operator.signature.views)
    wanted: list[tuple[PythonRule, bool]] = [
        (caches.note, issubclass(kind, compilers.FakeMode)),
        (decompose.at_functional, functionalizes),
        (_inlined_with_views if has_views else inlining.inline, functionalizes and inlining.is_allowed(operator)),
        (nontensor_outputs.with_overlap, functionalizes and bool(operator.signature.mutable) and not has_views),
        (functional_variant.at_functional, functionalizes and functional_variant.is_needed(operator)),
        (impure.trace, impure.concerns(operator.definition, kind)),
        (selective_checkpoint.in_first_pass, must_repeat and compilers.is_checkpoint_mode(kind)),
        (selective_checkpoint.in_recomputation, must_repeat and compilers.is_recomputation_mode(kind)),
        (impure.in_checkpoint, is_impure and (functionalizes or compilers.is_checkpoint_mode(kind))),
        (flops.count, compilers.is_flop_mode(kind)),
    ]
    return [rule for rule, applies in wanted if applies] + nontensor_outputs.rules_for(operator, kind)
