"""Written rules know nothing of the tensors that the function closes over. These wrappers see to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from .._autograd import check_grads, derived
from .._autograd.call_record import CallRecord, TensorMeta
from .._dispatch import numerics, synchronization
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, tensors_in
from .._read.definition import Definition, Method, Rule, RuleParameter, Source, Style
from .._torch import autograd
from .._types import tree
from .._types.kind import Arity
from .free_tensors import tensors_of

_NEEDS = RuleParameter("_declop_needs", Style.KEYWORD_ONLY, Source.NEEDS)
_REMEDY = "Pass those tensors as operands, or detach them"


def with_closed_tensors(definition: Definition, operator: Callable[[], Operator]) -> Definition:
    return attrs.evolve(
        definition,
        backward=definition.backward and _backward(definition, definition.backward, operator),
        backward_kernels={key: _backward(definition, r, operator) for key, r in definition.backward_kernels.items()},
        jvp=definition.jvp and _jvp(definition.parameters[0].name, definition.jvp, operator),
        vmap=definition.vmap and _vmap(definition.parameters[0].name, definition.vmap, operator),
    )


def _backward(definition: Definition, rule: Rule, operator: Callable[[], Operator]) -> Rule:
    """The rule gives the gradients of the operands. Those of the closed-over tensors are derived from `forward`."""
    first = definition.parameters[0].name
    extra = [
        RuleParameter(f"_declop_{i}", Style.KEYWORD_ONLY, Source.ARGUMENT, i) for i in range(len(definition.parameters))
    ]

    def function(
        op: object, call: tuple[list[bool], list[bool], CallRecord], grad: Any, /, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        closed, came, record = call  # which closed-over tensors need a gradient, and which results have one
        values, needs = [kwargs.pop(want.name) for want in extra], kwargs.pop(_NEEDS.name)
        signature = operator().signature
        flat = signature.flatten(op, values)
        found: dict[str, Any] = {first: _derive(record, flat, grad, closed, came) if any(closed) else None}
        operands = [argument for argument in signature.arguments[1:] if argument.parameter.kind.differentiable]
        if not any(getattr(needs, operand.parameter.name) for operand in operands):
            return found
        value = rule.function(op, grad, *args, **kwargs)
        if len(operands) > 1 or not operands[0].parameter.kind.members:  # else a dict may be the operand's own gradient
            named = check_grads.as_named(value)
            value = value if named is None else {name: each for name, each in named.items() if name != first}
        return {
            **found,
            **check_grads.by_argument(definition.title, rule, value, operands, map_slots(TensorMeta.of, flat)),
        }

    return attrs.evolve(rule, function=function, parameters=(*rule.parameters, *extra, _NEEDS), derived_slots=(1,))


def _derive(record: CallRecord, flat: Flat, grad: Any, closed: list[bool], came: list[bool]) -> list[Tensor | None]:
    operator = record.operator
    signature, name = operator.signature, operator.definition.parameters[0].name
    purpose = derived.Purpose(f"has no gradient for the tensors that {name} closes over", _REMEDY)
    lists = [column for column in signature.result.columns if column.differentiable and column.arity is Arity.MANY]
    if len(lists) > 1:  # the order of the gradients would not be that of the outputs
        raise purpose.error(operator, "its result holds tensors in several lists")
    tensors, count = tensors_in(flat), len(closed)
    wanted = closed + [False] * (len(tensors) - count)
    filled = [leaf for leaf in tree.leaves(grad) if isinstance(leaf, Tensor) and autograd.is_inexact(leaf)]
    # The zeros for an unused result would give NaN where its derivative is infinite. If all are unused, they stay.
    all_unused = not any(came[: len(filled)])
    grads = [each if is_used or all_unused else None for each, is_used in zip(filled, came)]
    metas = map_slots(TensorMeta.of, flat)
    function = derived.ForwardAsFunction(operator, metas, purpose, first_outputs=record.first_outputs)
    return list(function.vjp(tensors, wanted, grads)[:count])


def _jvp(name: str, rule: Rule, operator: Callable[[], Operator]) -> Rule:
    def function(op: object, tangents: Any, /, *args: Any, **kwargs: Any) -> Any:
        closed = tensors_of(getattr(tangents, name))
        if kwargs.pop(_NEEDS.name).__dict__[name]:
            reason = f"{name} closes over a tensor with a tangent, of which jvp knows nothing"
            error = operator().missing(derived.FORWARD.what, reason, _REMEDY)
            synchronization.raise_if(operator(), numerics.any_of([tangent.any() for tangent in closed]), error)
        return rule.function(op, tangents, *args, **kwargs)

    return attrs.evolve(rule, function=function, parameters=(*rule.parameters, _NEEDS))


def _vmap(name: str, method: Method, operator: Callable[[], Operator]) -> Method:
    def function(op: object, dims: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(dims, name):
            reason = f"{name} closes over a batched tensor, of which vmap knows nothing"
            raise operator().missing("cannot be batched", reason, "Pass that tensor as an operand")
        return method.function(op, dims, *args, **kwargs)

    return attrs.evolve(method, function=function)
