"""Wraps the kernels of an existing op as methods, so that the rules which take a method can run them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from .._dispatch.operator import Operator, cached_per_operator
from .._lower.signature import Flat, tensors_in
from .._markers import WithResiduals
from .._read.definition import Kernel, Method, Style
from .._torch import keys, library
from .table import KeyRule

_ATTRIBUTE = "_declop_for_subclasses"


def _method(operator: Operator, name: str, run: Callable[[Flat], Flat]) -> Method:
    signature, parameters = operator.signature, operator.definition.parameters

    def function(op: object, /, *args: object, **kwargs: object) -> Any:
        given = iter(args)
        values = [
            kwargs[p.name] if p.by_keyword else tuple(given) if p.style is Style.VAR_POSITIONAL else next(given)
            for p in parameters
        ]
        flat = signature.flatten(op, values)
        returns = run(flat)
        result = signature.unpack(returns, flat)
        return WithResiduals(result, signature.unpack_residuals(returns)) if signature.residuals else result

    return Method(name, function, operator.definition.place)


@cached_per_operator
def with_composite(operator: Operator, composite: KeyRule) -> Operator:
    """The op with its own composite kernel for a `forward`, so that derivatives come from there as they did."""
    method = _method(operator, "forward", lambda flat: composite(operator, keys.of_call(tensors_in(flat)), flat))
    found = Operator(operator.cls, attrs.evolve(operator.definition, forward=method, has_body=True), operator.signature)
    found.overload, found.kernels, found.wrapped = operator.overload, operator.kernels, operator.wrapped
    found.backward_op, found.existing_keys = operator.backward_op, operator.existing_keys
    return found


def for_subclasses(operator: Operator) -> Kernel:
    """A subclass is a new op. It inherits the kernels and rules of the existing one by calling that."""
    if _ATTRIBUTE not in vars(operator.cls):
        setattr(operator.cls, _ATTRIBUTE, Kernel(_method(operator, "existing", operator.call), library.IMPLICIT))
    kernel: Kernel = vars(operator.cls)[_ATTRIBUTE]
    return kernel
