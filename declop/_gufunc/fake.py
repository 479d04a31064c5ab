"""The fake that a signature gives. It has the promoted dtype, unless `forward` can be traced and shows another."""

from __future__ import annotations

from collections.abc import Callable

from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, map_distinct, pick
from .._torch import tracing
from .._types import kept_objects
from .._types.kind import Arity
from . import shapes, signature


def derived(operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat]) -> Flat:
    """`from_forward` is the fake that the op would have without a signature."""
    core, call = signature.of(operator), shapes.check(operator, flat)
    sizes = []
    for operand in core.results + core.residuals:
        shape = call.of_result(operand)
        if shape is None:
            return _unless_missing(operator, flat, from_forward, f"leaves out {operand.name}", "Give it an entry")
        if any(size is None for size in shape):
            gap = f"gives {operand.name} a dimension that no argument has"
            return _unless_missing(operator, flat, from_forward, gap, "Write a `fake` method")
        if operator.signature.returns[operand.position].arity is Arity.MAYBE:
            gap = f"does not say when {operand.name} is None"
            return _unless_missing(operator, flat, from_forward, gap, "Write a `fake` method")
        sizes.append(shape)

    tensors = pick(flat, operator.signature.with_values)
    is_static = all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
    example = None if operator.definition.options.effects else _example(operator, flat, from_forward, is_static)
    if example is not None and is_static:
        return example
    like = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    returns = [kept_objects.handle_for(None) if column.is_handle else None for column in operator.signature.returns]
    for operand, shape in zip(core.results + core.residuals, sizes):
        dtype = example[operand.position].dtype if example else shapes.promoted(tensors)
        returns[operand.position] = like.new_empty(shape, dtype=dtype)
    return returns


def _example(
    operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat], is_static: bool
) -> Flat | None:
    """On plain sizes, since a `forward` that loops over a dimension would fix the size of that."""
    if not is_static:
        flat = map_distinct(lambda tensor: tensor.new_empty([tracing.hint(n) or 1 for n in tensor.shape]), flat)
    try:
        return from_forward(operator, flat)
    except Exception:  # It is opaque. If it is wrong instead, the real call will say so.
        return None


def _unless_missing(
    operator: Operator, flat: Flat, from_forward: Callable[[Operator, Flat], Flat], gap: str, remedy: str
) -> Flat:
    try:
        return from_forward(operator, flat)
    except MissingRuleError as error:
        reason = f"it has no fake, forward cannot stand in for one, and gufunc= {gap}"
        raise operator.missing("cannot be traced", reason, remedy) from error
