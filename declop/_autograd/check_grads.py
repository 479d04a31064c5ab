"""The shapes in which rules get and give gradients and tangents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._errors import ContractError, suggest
from .._lower.signature import Binding, Flat, Signature
from .._read.definition import Rule
from .._types import tree
from .._types.kind import Kind, describe
from .._types.records import Tuple
from .call_record import Record, TensorMeta


def result_shaped(signature: Signature, returns: Flat, new: Flat, width: int | None = None) -> Any:
    """The result with None for all but differentiable tensors. In a plain tuple, a NoGrad tensor has no place."""
    packing, kind = signature.result, signature.result.kind
    slots = packing.slots(returns[: len(packing.columns)], [new[index] for index in signature.mutable])
    value = kind.rebuild(slots, gradient=True)
    places = gradient_places(kind, width)
    if places is None:
        return value
    return value[places] if isinstance(places, int) else tuple(value[place] for place in places)


def gradient_places(kind: Kind, width: int | None) -> int | list[int] | None:
    """The members of a plain tuple that its gradient has, or the one that stands alone. None for all other results."""
    if not (kind.differentiable and isinstance(kind, Tuple) and kind.cls is tuple) or width == len(kind.members):
        return None
    places = [index for index, member in enumerate(kind.members) if member.differentiable or not member.holds_tensors]
    return places[0] if len(places) == 1 < len(kind.members) and width != 1 else places


class Matcher:
    """Holds what a rule returned against a skeleton, a value with `TensorMeta`s for tensors."""

    def __init__(self, title: str, rule: Rule, noun: str, wanted: Sequence[TensorMeta]) -> None:
        self.title, self.rule, self.noun = title, rule, noun
        self.found: dict[TensorMeta, Tensor | None] = dict.fromkeys(wanted)

    def refuse(self, problem: str, remedy: str) -> ContractError:
        return ContractError(f"{self.title}.{self.rule.name} ({self.rule.place}) {problem}.\n{remedy}.")

    def wants(self, skeleton: object) -> bool:
        if isinstance(skeleton, TensorMeta):
            return skeleton in self.found
        return any(isinstance(leaf, TensorMeta) and leaf in self.found for leaf in tree.leaves(skeleton))

    def match(self, path: str, skeleton: object, value: object) -> None:
        if value is None or not self.wants(skeleton):
            return
        if isinstance(skeleton, TensorMeta):
            self._match_tensor(path, skeleton, value)
            return
        if type(skeleton) is list and type(value) is list and len(value) == len(skeleton):
            for index, part in enumerate(skeleton):
                self.match(f"{path}[{index}]", part, value[index])
            return
        expected, actual = _parts(skeleton, value), _parts(value, skeleton)
        by_position = isinstance(skeleton, list | tuple) and isinstance(value, list | tuple)
        if expected is None or actual is None or (by_position and len(actual) != len(expected)):
            raise self.refuse(
                f"returned {describe(value)} as the {self.noun} of {path}, which is {describe(skeleton)}",
                f"Return the same structure, with a {self.noun} or None for each tensor",
            )
        for key in actual.keys() - expected.keys():
            raise self.refuse(f"returned a {self.noun} for {path}[{key!r}], which does not exist", "Remove it")
        for key, part in expected.items():
            if key not in actual and self.wants(part):
                raise self.refuse(f"left out the {self.noun} of {path}[{key!r}]", "Return it; None means zero")
            self.match(f"{path}[{key!r}]", part, actual.get(key))

    def _match_tensor(self, path: str, ref: TensorMeta, value: object) -> None:
        if not isinstance(value, Tensor):
            raise self.refuse(f"returned {describe(value)} as the {self.noun} of {path}", "Return a Tensor, or None")
        if ref.shape is not None and value.shape != ref.shape:
            raise self.refuse(
                f"returned a {self.noun} of shape {tuple(value.shape)} for {path}, whose shape is {tuple(ref.shape)}",
                f"Check the order of the {self.noun}s, and sum over the dimensions that were broadcast",
            )
        if value.dtype is not ref.dtype and value.is_complex() and not ref.dtype.is_complex:
            raise self.refuse(f"returned a complex {self.noun} for {path}, which is real", "Return its real part")
        self.found[ref] = value


def _parts(node: Any, other: object) -> dict[Any, Any] | None:
    """A NamedTuple goes by name, unless the other side has only positions."""
    if hasattr(node, "_fields") and (hasattr(other, "_fields") or not isinstance(other, list | tuple)):
        return dict(zip(node._fields, node))
    return tree.children(node)


def _by_name(value: Any, arguments: Sequence[Binding], skeletons: Sequence[object]) -> Mapping[str, object] | None:
    named = value if isinstance(value, dict) else value._asdict() if hasattr(value, "_fields") else None
    if named is None or len(arguments) > 1 or isinstance(skeletons[0], TensorMeta):
        return named
    # The only argument is a structure, and so this may be its gradient, alone.
    name = arguments[0].parameter.name
    return named if list(named) == [name] and name not in (_parts(skeletons[0], named) or ()) else None


def match_gradients(record: Record, rule: Rule, value: Any, wanted: Sequence[TensorMeta]) -> list[Tensor | None]:
    """What `backward` returned, as a gradient for each of `wanted`."""
    matcher = Matcher(record.operator.title, rule, "gradient", wanted)
    arguments = [argument for argument in record.operator.signature.arguments if argument.parameter.kind.differentiable]
    names = [argument.parameter.name for argument in arguments]
    skeletons = [argument.rebuild(record.flat, gradient=True) for argument in arguments]
    named = _by_name(value, arguments, skeletons)
    if named is not None:
        for name in named.keys() - set(names):
            raise matcher.refuse(
                f"returned a gradient for {name!r}, but the differentiable arguments are: {', '.join(names)}",
                (suggest(str(name), names).strip() or "Remove it").rstrip("."),
            )
        for name, skeleton in zip(names, skeletons):
            if name not in named and matcher.wants(skeleton):
                raise matcher.refuse(f"left out {name}, which needs a gradient", "Return it; None means zero")
        values: Sequence[object] = [named.get(name) for name in names]
    elif len(names) == 1 and not (isinstance(value, tuple) and _wraps(value, skeletons[0])):
        values = [value]
    elif isinstance(value, tuple | list) and len(value) == len(names):
        values = value
    else:
        count = f"{len(value)} gradients" if isinstance(value, tuple | list) else describe(value)
        raise matcher.refuse(
            f"returned {count}, but must return {len(names)}: ({', '.join(names)})",
            "Return one for each argument that holds tensors and is not NoGrad; None means zero",
        )
    for name, skeleton, gradient in zip(names, skeletons, values):
        matcher.match(name, skeleton, gradient)
    return list(matcher.found.values())


def _wraps(value: tuple[Any, ...], skeleton: object) -> bool:
    """Whether a tuple is one gradient for each argument, and not the gradient of the only one."""
    if isinstance(skeleton, TensorMeta):
        return True
    parts = list((tree.children(skeleton) or {}).values())
    return (
        len(value) == 1 and all(isinstance(part, TensorMeta) for part in parts) and tree.children(value[0]) is not None
    )
