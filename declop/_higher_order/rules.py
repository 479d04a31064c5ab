"""Written rules know nothing of the tensors that the function closes over. These wrappers see to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from .._autograd import derived
from .._autograd.call_record import TensorMeta
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import map_slots, tensors_in
from .._read.definition import Definition, Method, Rule, RuleParameter, Source, Style
from .._torch import autograd
from .._types import tree
from .._types.kind import Arity, describe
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
    first, *others = definition.parameters
    names = [parameter.name for parameter in others if parameter.kind.differentiable]
    extra = [
        RuleParameter(f"_declop_{i}", Style.KEYWORD_ONLY, Source.ARGUMENT, i) for i in range(len(definition.parameters))
    ]

    def function(op: object, grad: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        values, needs = [kwargs.pop(want.name) for want in extra], kwargs.pop(_NEEDS.name)
        found = {first.name: _derive(operator(), op, values, grad) if getattr(needs, first.name) else None}
        if any(getattr(needs, name) for name in names):
            return found | _by_name(definition, rule, names, rule.function(op, grad, *args, **kwargs))
        return found

    return attrs.evolve(rule, function=function, parameters=(*rule.parameters, *extra, _NEEDS))


def _by_name(definition: Definition, rule: Rule, names: list[str], value: Any) -> dict[str, Any]:
    named = value if isinstance(value, dict) else value._asdict() if hasattr(value, "_fields") else None
    only = next(p for p in definition.parameters if p.name == names[0]) if len(names) == 1 else None
    is_tensor = only is not None and not only.kind.members
    if named is not None and (only is None or is_tensor or list(named) == names):
        return {name: each for name, each in named.items() if name != definition.parameters[0].name}
    if only is not None and only.style is Style.VAR_POSITIONAL and isinstance(value, Tensor):
        return {only.name: (value,)}
    if only is not None and not (is_tensor and isinstance(value, tuple)):
        return {only.name: value}
    if isinstance(value, tuple | list) and len(value) == len(names):
        return dict(zip(names, value))
    count = f"{len(value)} gradients" if isinstance(value, tuple | list) else describe(value)
    raise ContractError(
        f"{definition.title}.{rule.name} ({rule.place}) returned {count}, but must return {len(names)}: "
        f"({', '.join(names)}).\nReturn one for each operand that holds tensors, and none for the function."
    )


def _derive(operator: Operator, op: object, values: list[Any], grad: Any) -> list[Tensor | None]:
    signature, name = operator.signature, operator.definition.parameters[0].name
    purpose = f"has no gradient for the tensors that {name} closes over", _REMEDY
    lists = [column for column in signature.result.columns if column.differentiable and column.arity is Arity.MANY]
    if len(lists) > 1:  # the order of the gradients would not be that of the outputs
        raise operator.missing(purpose[0], "its result holds tensors in several lists", purpose[1])
    flat = signature.flatten(op, values)
    tensors, count = tensors_in(flat), len(values[0].tensors)
    wanted = [index < count and autograd.is_inexact(tensor) for index, tensor in enumerate(tensors)]
    grads = [leaf for leaf in tree.leaves(grad) if isinstance(leaf, Tensor) and autograd.is_inexact(leaf)]
    return list(
        derived.Reference(operator, map_slots(TensorMeta.to, flat), purpose).pull(tensors, wanted, grads)[:count]
    )


def _jvp(name: str, rule: Rule, operator: Callable[[], Operator]) -> Rule:
    def function(op: object, tangents: Any, /, *args: Any, **kwargs: Any) -> Any:
        closed = tensors_of(getattr(tangents, name))
        if kwargs.pop(_NEEDS.name).__dict__[name] and any(bool(tangent.any()) for tangent in closed):
            reason = f"{name} closes over a tensor with a tangent, of which jvp knows nothing"
            raise operator().missing(derived.FORWARD[0], reason, _REMEDY)
        return rule.function(op, tangents, *args, **kwargs)

    return attrs.evolve(rule, function=function, parameters=(*rule.parameters, _NEEDS))


def _vmap(name: str, method: Method, operator: Callable[[], Operator]) -> Method:
    def function(op: object, dims: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(dims, name):
            reason = f"{name} closes over a batched tensor, of which vmap knows nothing"
            raise operator().missing("cannot be batched", reason, "Pass that tensor as an operand")
        return method.function(op, dims, *args, **kwargs)

    return attrs.evolve(method, function=function)
