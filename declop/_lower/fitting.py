"""Adapting a Python type to a given schema that carries it in another form than an inferred schema would."""

from __future__ import annotations

import copy
import enum
from collections.abc import Sequence
from typing import Any

import attrs

from .._types.kind import Arity, Column, Columns, Kind, Mismatch, describe
from .._types.leaves import Choice, Nothing
from .._types.records import Tuple
from .._types.results import Packing


class Fitted(Kind):
    """A type in one slot: a tuple of fixed length as a list, an Enum by value, or a float as a Scalar."""

    def __init__(self, kind: Kind, column: Column, by_name: dict[str, object], is_gathered: bool) -> None:
        self.kind, self.members, self.columns = kind, (kind,), (column,)
        self.path, self.label = kind.path, kind.label
        self.by_name, self.is_gathered = by_name, is_gathered

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self.kind.accepts(value, strictly)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        raise NotImplementedError("only a whole argument is fitted")

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        raise NotImplementedError("only a whole argument is fitted")

    def flatten(self, value: object) -> list[Any]:
        slots = self.kind.flatten(value)
        slot = slots if self.is_gathered and slots[0] is not None else slots[0]
        if not self.by_name or slot is None:
            return [slot]
        return [[self.by_name[name] for name in slot] if isinstance(slot, list) else self.by_name[slot]]

    def rebuild(self, slots: Sequence[Any], gradient: bool = False) -> Any:
        slot, count = slots[0], len(self.kind.columns)
        if gradient:
            return None
        if self.by_name and slot is not None:
            slot = [self._name(entry) for entry in slot] if isinstance(slot, (list, tuple)) else self._name(slot)
        if self.is_gathered and slot is not None and len(slot) != count:
            self.refuse(slot)
        parts = [slot] * count if slot is None or not self.is_gathered else slot
        return self.kind.normalise(self.kind.rebuild(parts))

    def _name(self, entry: object) -> str:
        for name, value in self.by_name.items():
            if entry == value:
                return name
        values = ", ".join(map(repr, self.by_name.values()))
        raise Mismatch(f"{self.path} must be one of {values}, but is {describe(entry)}")


def _values(kind: Kind, base: str) -> dict[str, object]:
    """For Enum members whose values have the schema's type: the value of each name."""
    leaves = [part for part in kind.walk() if part.columns and not part.members]
    if not all(isinstance(leaf, Choice) for leaf in leaves):
        return {}
    pairs = [pair for leaf in leaves if isinstance(leaf, Choice) for pair in zip(leaf.slots, leaf.values)]
    wanted = {"SymInt": int, "str": str, "float": float, "bool": bool}.get(base)
    if not all(isinstance(member, enum.Enum) and type(member.value) is wanted for _, member in pairs):
        return {}
    values = {str(name): member.value for name, member in pairs if isinstance(member, enum.Enum)}
    return values if len(set(pairs)) == len(values) else {}


def fit(kind: Kind, wanted: str) -> Kind:
    """The kind, adapted to the wanted schema type if it can be, and otherwise unchanged."""
    if kind.holds_tensors or not kind.columns:
        return kind
    base, column = wanted.rstrip("[]?"), kind.columns[0]
    is_optional = len(kind.members) == 2 and isinstance(kind.members[1], Nothing)
    inner = kind.members[0] if is_optional else kind
    is_flat = isinstance(inner, Tuple) and all(len(each.columns) == 1 and not each.members for each in inner.members)
    is_gathered = "[]" in wanted and is_flat and len({column.type for column in kind.columns}) == 1
    if len(kind.columns) > 1 and not is_gathered:
        return kind
    by_name, own = _values(kind, base), column.base.removesuffix("[]")
    is_widened = base == "Scalar" and own in ("float", "SymInt", "bool")
    if not (by_name or is_widened or (is_gathered and own == base)):
        return kind
    if is_gathered:
        column = Column("", base + "[]", Arity.MAYBE) if is_optional else Column("", base, Arity.MANY)
    else:
        column = attrs.evolve(column, suffix="", base=base + column.base.removeprefix(own))
    return Fitted(kind, column, by_name, is_gathered)


def without_encoding(packing: Packing) -> Packing:
    """A packing in which every value is a return of its own, as in a schema that was written by hand."""
    plain = copy.copy(packing)
    plain.returned, plain.encoded = tuple(sorted(packing.returned + packing.encoded)), ()
    plain.columns = tuple(packing.kind.columns[index] for index in plain.returned)
    return plain
