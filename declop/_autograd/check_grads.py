"""What `backward` and `jvp` may return, and the structure in which `backward` gets the gradient of the result.

This module alone converts or refuses what a rule returns. A generated node accepts by itself only gradients that need
nothing done to them, and passes all others to `match_grads`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._dispatch.operator import Operator, cached_per_operator
from .._errors import ContractError, suggest
from .._lower.signature import Binding, Flat
from .._read.definition import Rule, Style
from .._types import tree
from .._types.kind import describe
from .._types.records import members_with_grads
from .call_record import CallRecord, TensorMeta


def in_result_structure(record: CallRecord, width: int | None) -> Any:
    """The result with None for all but differentiable tensors. In a plain tuple, a NoGrad tensor has no place."""
    packing = record.operator.signature.result
    slots = packing.slots(
        record.returns[: len(packing.columns)], [record.values[at] for at in record.plan.new.values()]
    )
    value = packing.kind.rebuild(slots, gradient=True)
    members = members_with_grads(packing.kind, width)
    if members is None:
        return value
    return value[members] if isinstance(members, int) else tuple(value[index] for index in members)


def _refuse(title: str, rule: Rule, problem: str, remedy: str) -> ContractError:
    return ContractError(f"{title}.{rule.name} ({rule.place}) {problem}.\n{remedy}.")


class Matcher:
    """Walks what a rule returned beside the structure that it should have, in which `TensorMeta`s are the leaves."""

    def __init__(self, title: str, rule: Rule, noun: str, wanted: Sequence[TensorMeta]) -> None:
        self.title, self.rule, self.noun = title, rule, noun
        self.found: dict[TensorMeta, Tensor | None] = dict.fromkeys(wanted)

    def refuse(self, problem: str, remedy: str) -> ContractError:
        return _refuse(self.title, self.rule, problem, remedy)

    def wants(self, expected: object) -> bool:
        if isinstance(expected, TensorMeta):
            return expected in self.found
        return any(isinstance(leaf, TensorMeta) and leaf in self.found for leaf in tree.leaves(expected))

    def match(self, path: str, expected: object, value: object) -> None:
        if value is None or not self.wants(expected):
            return
        if isinstance(expected, TensorMeta):
            self._match_tensor(path, expected, value)
            return
        if type(expected) is list and type(value) is list and len(value) == len(expected):
            for index, part in enumerate(expected):
                self.match(f"{path}[{index}]", part, value[index])
            return
        parts, actual = _parts(expected, value), _parts(value, expected)
        by_position = isinstance(expected, list | tuple) and isinstance(value, list | tuple)
        if parts is None or actual is None or (by_position and len(actual) != len(parts)):
            raise self.refuse(
                f"returned {describe(value)} as the {self.noun} of {path}, which is {describe(expected)}",
                f"Return the same structure, with a {self.noun} or None for each tensor",
            )
        for key in actual.keys() - parts.keys():
            raise self.refuse(f"returned a {self.noun} for {path}[{key!r}], which does not exist", "Remove it")
        for key, part in parts.items():
            if key not in actual and self.wants(part):
                raise self.refuse(f"left out the {self.noun} of {path}[{key!r}]", "Return it; None means zero")
            self.match(f"{path}[{key!r}]", part, actual.get(key))

    def _match_tensor(self, path: str, meta: TensorMeta, value: object) -> None:
        if not isinstance(value, Tensor):
            raise self.refuse(f"returned {describe(value)} as the {self.noun} of {path}", "Return a Tensor, or None")
        if self.noun == "gradient" and meta.shape is not None and _is_broadcast_from(meta.shape, value.shape):
            value = value.sum_to_size(meta.shape)
        if meta.shape is not None and value.shape != meta.shape:
            raise self.refuse(
                f"returned a {self.noun} of shape {tuple(value.shape)} for {path}, whose shape is {tuple(meta.shape)}",
                f"Check the order of the {self.noun}s",
            )
        if value.dtype is not meta.dtype and value.is_complex() and not meta.dtype.is_complex:
            raise self.refuse(f"returned a complex {self.noun} for {path}, which is real", "Return its real part")
        self.found[meta] = value


def _is_broadcast_from(own: Sequence[int], shape: Sequence[int]) -> bool:
    """Autograd sums such a gradient for a Function, too."""
    sizes = zip(reversed(own), reversed(shape))
    return own != shape and len(own) <= len(shape) and all(size == other or size == 1 for size, other in sizes)


def _parts(node: Any, other: object) -> dict[Any, Any] | None:
    """A NamedTuple goes by name, unless the other side has only positions."""
    if hasattr(node, "_fields") and (hasattr(other, "_fields") or not isinstance(other, list | tuple)):
        return dict(zip(node._fields, node))
    return tree.children(node)


def as_named(value: Any) -> Mapping[str, object] | None:
    return value if isinstance(value, dict) else value._asdict() if hasattr(value, "_fields") else None


def by_argument(title: str, rule: Rule, value: Any, arguments: Sequence[Binding], flat: Flat) -> Mapping[str, object]:
    """What `backward` returned for these differentiable arguments, by name. `flat` holds `TensorMeta`s."""
    names, named = [argument.parameter.name for argument in arguments], as_named(value)
    if len(names) == 1 and _stands_alone(value, named, names[0], arguments[0].rebuild(flat, gradient=True)):
        is_bare = arguments[0].parameter.style is Style.VAR_POSITIONAL and isinstance(value, Tensor)
        return {names[0]: (value,) if is_bare else value}
    if named is not None:
        for name in named.keys() - set(names):
            problem = f"returned a gradient for {name!r}, but the differentiable arguments are: {', '.join(names)}"
            raise _refuse(title, rule, problem, (suggest(str(name), names).strip() or "Remove it").rstrip("."))
        return named
    if isinstance(value, tuple | list) and len(value) == len(names):
        return dict(zip(names, value))
    count = f"{len(value)} gradients" if isinstance(value, tuple | list) else describe(value)
    problem = f"returned {count}, but must return {len(names)}: ({', '.join(names)})"
    raise _refuse(
        title, rule, problem, "Return one for each argument that holds tensors and is not NoGrad; None means zero"
    )


def _stands_alone(value: Any, named: Mapping[str, object] | None, name: str, expected: object) -> bool:
    """Whether a value is the gradient of the only argument, and not a tuple or dict with that gradient inside."""
    if isinstance(expected, TensorMeta):
        return named is None and not isinstance(value, tuple)
    if named is not None and list(named) == [name] and name not in (_parts(expected, named) or ()):
        return False
    is_flat = all(isinstance(part, TensorMeta) for part in (tree.children(expected) or {}).values())
    return not (isinstance(value, tuple) and len(value) == 1 and is_flat and tree.children(value[0]) is not None)


@cached_per_operator
def _plain_slots(operator: Operator) -> list[int] | None:
    """The slots of the differentiable arguments, if each of those is one tensor."""
    arguments = [argument for argument in operator.signature.arguments if argument.parameter.kind.differentiable]
    is_plain = all(argument.parameter.kind.exact is Tensor for argument in arguments)
    return [argument.slots[0] for argument in arguments] if is_plain else None


def _as_they_are(record: CallRecord, value: Any) -> list[Tensor | None] | None:
    """The usual case: a tuple of gradients that need nothing done to them."""
    slots, grads, found = _plain_slots(record.operator), value if type(value) is tuple else (value,), []
    if slots is None or len(slots) != len(grads):
        return None
    for slot, grad in zip(slots, grads):
        meta = record.values[slot]
        if grad is not None and type(grad) is not Tensor:
            return None
        if isinstance(meta, TensorMeta) and meta.requires_grad:
            if grad is not None and (grad.dtype is not meta.dtype or meta.shape is None or grad.shape != meta.shape):
                return None
            found.append(grad)
    return found


def match_grads(record: CallRecord, rule: Rule, value: Any) -> Sequence[Tensor | None]:
    """What `backward` returned, as a gradient for each input that wants one."""
    if (found := _as_they_are(record, value)) is not None:
        return found
    title, flat = record.operator.title, record.values
    arguments = [argument for argument in record.operator.signature.arguments if argument.parameter.kind.differentiable]
    matcher, named = Matcher(title, rule, "gradient", record.wanted()), by_argument(title, rule, value, arguments, flat)
    for argument in arguments:
        name, expected = argument.parameter.name, flat[argument.slots[0]]
        if argument.parameter.kind.exact is None:
            expected = argument.rebuild(flat, gradient=True)
        if name not in named and matcher.wants(expected):
            raise matcher.refuse(f"left out {name}, which needs a gradient", "Return it; None means zero")
        matcher.match(name, expected, named.get(name))
    return list(matcher.found.values())
