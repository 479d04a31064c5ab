"""Kinds that take one slot, or none: tensors, numbers, strings, dtypes, devices, enums and None."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._torch import library, tracing
from .kind import Arity, Column, Columns, Inline, Kind, Namer, Shortcut, a, has_type

_INT64 = "-0x8000000000000000 <= {0} <= 0x7FFFFFFFFFFFFFFF"


class Leaf(Kind):
    count_column = 0

    def __init__(self, path: str, label: str, column: Column) -> None:
        self.path, self.label, self.columns = path, label, (column,)

    def lower(self, value: Any) -> Any:
        return value

    def restore(self, slot: Any) -> Any:
        return slot

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if self.accepts(value, False):
            columns[at].append(self.lower(value))
        elif isinstance(value, Proxy):
            columns[at].append(value)
        else:
            self.refuse(value)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        slot = columns[at].pop()
        if gradient:
            return slot if self.columns[0].differentiable else None
        return self.restore(slot)

    def inline(self, source: str, name: Namer) -> Inline | None:
        return None if self.exact is None else Inline(has_type(source, self.exact, name), (source,))


class TensorKind(Leaf):
    """A tensor, or one of a subclass."""

    def __init__(self, path: str, column: Column, is_result: bool = False) -> None:
        cls: Any = column.cls or Tensor
        super().__init__(path, a(f"{cls.__name__} or None" if column.has_optional_items else cls.__name__), column)
        self.cls = cls
        self.dispatches = cls is not Tensor and tracing.overrides_dispatch(cls)
        self.is_python_only_subclass, self.is_result = column.is_python_only_subclass, is_result
        self.exact = Tensor if cls is Tensor else None

    def accepts(self, value: Any, strictly: bool) -> bool:
        if value is None:
            return self.columns[0].has_optional_items
        if isinstance(value, self.cls):
            return True
        if strictly or not isinstance(value, Tensor):
            return isinstance(value, Proxy)
        # A Python-only subclass becomes a plain tensor when it is traced, and may do so in a kernel's operations.
        if not self.is_python_only_subclass:
            return False
        return self.is_result or (not is_dynamo_compiling() and tracing.has_no_data([value]))

    def restore(self, slot: Any) -> Any:
        if slot is None and not self.columns[0].has_optional_items:
            self.refuse(slot)
        if not self.is_python_only_subclass or type(slot) not in (Tensor, torch.nn.Parameter):
            return slot
        return slot.as_subclass(self.cls)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        if self.cls is not Tensor:
            return None
        optional = f"*(() if {source} is None else ({source},))"
        return Shortcut(tensors=(optional if self.columns[0].has_optional_items else source,))

    def inline(self, source: str, name: Namer) -> Inline | None:
        plain = super().inline(source, name)
        if plain and self.columns[0].has_optional_items:
            return Inline(f"({source} is None or {plain.test})", (source,))
        return plain


class Atom(Leaf):
    """A value that the dispatcher carries as it is."""

    def __init__(self, path: str, arity: Arity, cls: type, base: str) -> None:
        super().__init__(path, a(cls.__name__), Column("", base, arity))
        self.cls = self.exact = cls

    def accepts(self, value: Any, strictly: bool) -> bool:
        return isinstance(value, self.cls)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut(has_type(source, self.cls, name))


class Text(Atom):
    def lower(self, value: Any) -> Any:
        if type(value) is str:
            return value
        return value.value if isinstance(value, enum.Enum) else str.__str__(value)


class Int(Atom):
    def accepts(self, value: Any, strictly: bool) -> bool:
        if type(value) is int or isinstance(value, torch.SymInt):
            return True
        return not strictly and (isinstance(value, int) or isinstance(value, numbers.Integral))  # noqa: SIM101

    def lower(self, value: Any) -> Any:
        if type(value) is int or isinstance(value, torch.SymInt):
            return value
        return int(value.value if isinstance(value, enum.Enum) else value)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut(f"{name(type)}({source}) is {name(int)} and {_INT64.format(source)}")


class LongInt(Int):
    """An int whose default does not fit in 64 bits. It travels as its digits."""

    def __init__(self, path: str, arity: Arity) -> None:
        super().__init__(path, arity, int, "str")
        self.exact = None

    def lower(self, value: Any) -> Any:
        return str(int(value))

    def restore(self, slot: Any) -> Any:
        return int(slot) if slot.removeprefix("-").isdecimal() else self.refuse(slot)


class Float(Atom):
    def accepts(self, value: Any, strictly: bool) -> bool:
        if isinstance(value, (float, torch.SymFloat)):
            return True
        return not strictly and isinstance(value, (int, torch.SymInt, numbers.Real))

    def lower(self, value: Any) -> Any:
        if type(value) is float:
            return value
        return torch.sym_float(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else float(value)


class Bool(Atom):
    def accepts(self, value: Any, strictly: bool) -> bool:
        if isinstance(value, (bool, torch.SymBool)):
            return True
        return not strictly and (_is_numpy_bool(value) or (type(value) is int and value in (0, 1)))

    def lower(self, value: Any) -> Any:
        return value if isinstance(value, (bool, torch.SymBool)) else bool(value)


def _is_numpy_bool(value: object) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")


class Scalar(Leaf):
    """A number that keeps its type."""

    def __init__(self, path: str, arity: Arity, allows_complex: bool = False) -> None:
        super().__init__(path, "a number", Column("", "Scalar", arity))
        self.allows_complex = allows_complex

    def accepts(self, value: Any, strictly: bool) -> bool:
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
            return True
        if isinstance(value, complex):
            return self.allows_complex or not strictly
        return not strictly and isinstance(value, numbers.Real)

    def lower(self, value: Any) -> Any:
        if type(value) in (int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool):
            return value
        return int(value) if isinstance(value, numbers.Integral) else float(value) if value.imag == 0 else value

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        kind = f"{name(type)}({source})"
        return Shortcut(f"({kind} is {name(float)} or {kind} is {name(int)} and {_INT64.format(source)})")

    def inline(self, source: str, name: Namer) -> Inline | None:
        return Inline(f"({has_type(source, float, name)} or {has_type(source, int, name)})", (source,))


class Numbered(Atom):
    """A dtype, layout or memory format. Lists of them hold names, since export stores no other form."""

    def __init__(self, path: str, arity: Arity, cls: type, base: str) -> None:
        self.by_name = arity is Arity.MANY
        super().__init__(path, arity, cls, "str" if self.by_name else base)
        self.base, self.exact = base, None if self.by_name else cls

    def lower(self, value: Any) -> Any:
        return str(value).removeprefix("torch.") if self.by_name else value

    def restore(self, slot: Any) -> Any:
        if type(slot) is int:
            return library.from_number(self.base, slot)
        value = getattr(torch, slot, None) if isinstance(slot, str) else slot
        return value if isinstance(value, self.cls) else self.refuse(slot)


class Device(Numbered):
    """As with dtypes, a list of devices holds their names."""

    def accepts(self, value: Any, strictly: bool) -> bool:
        return isinstance(value, torch.device) or (not strictly and isinstance(value, str))

    def lower(self, value: Any) -> Any:
        return str(value) if self.by_name else self.restore(value)

    def restore(self, slot: Any) -> Any:
        try:
            return torch.device(slot) if isinstance(slot, str) else slot
        except RuntimeError:
            self.refuse(slot)


class Choice(Leaf):
    """One of a few known values: an Enum, or a Literal. `slots` are their forms in the schema."""

    def __init__(self, path: str, arity: Arity, label: str, values: Sequence[object], slots: Sequence[object]) -> None:
        base = {str: "str", int: "SymInt", bool: "bool"}[type(slots[0])]
        super().__init__(path, label, Column("", base, arity))
        self.values, self.slots = tuple(values), tuple(slots)
        self.by_slot = dict(zip(slots, values))

    def _index(self, value: object) -> int | None:
        for index, known in enumerate(self.values):
            kind = int if isinstance(value, torch.SymInt) else type(value)
            if kind is type(known) and value == known:
                return index
        return None

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self._index(value) is not None

    def lower(self, value: Any) -> Any:
        return self.slots[self._index(value) or 0]

    def restore(self, slot: Any) -> Any:
        for known, value in zip(self.slots, self.values):
            if slot == known:
                return value
        self.refuse(slot)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        kinds = {type(value) for value in self.values}
        if len(kinds) > 1:
            return None
        kind = kinds.pop()
        whole = issubclass(kind, enum.Enum) and len(self.values) == len(kind)
        member = "" if whole else f" and {source} in {name(self.values)}"
        return Shortcut(f"{name(type)}({source}) is {name(kind)}{member}")

    def inline(self, source: str, name: Namer) -> Inline | None:
        quick = self.shortcut(source, name)
        if quick is not None and type(self.values[0]) is type(self.slots[0]):
            return Inline(quick.test, (source,))
        is_by_name = self.slots == tuple(getattr(value, "name", None) for value in self.values)
        return Inline(quick.test, (f"{source}.name",)) if quick is not None and is_by_name else None

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        return f"{name(self.by_slot, 'choices')}[{slots[0]}]"


def enumeration(path: str, arity: Arity, cls: Any) -> Choice:
    """Members travel by name, so that a stored program survives a change of their values or order."""
    members = {member.name: member for member in cls.__members__.values()}
    label = f"{a(cls.__name__)} ({', '.join(members)})"
    return Choice(path, arity, label, list(members.values()), list(members))


def literal(path: str, arity: Arity, values: Sequence[object]) -> Choice:
    # `Literal[1, 2]` equals `Literal[2, 1]`, so nothing but the label may depend on the order.
    label = f"one of {', '.join(map(repr, values))}"
    if {type(value) for value in values} in ({str}, {int}, {bool}):
        return Choice(path, arity, label, values, values)
    names = [f"{type(each).__name__}.{each.name}" if isinstance(each, enum.Enum) else repr(each) for each in values]
    return Choice(path, arity, label, values, names)


class Flags(Atom):
    def __init__(self, path: str, arity: Arity, cls: type[enum.Flag]) -> None:
        super().__init__(path, arity, cls, "SymInt")
        self.exact = None

    def lower(self, value: Any) -> Any:
        return value.value

    def restore(self, slot: Any) -> Any:
        try:
            return self.cls(int(slot))
        except ValueError:
            self.refuse(slot)


class Nothing(Kind):
    label = "None"

    def __init__(self, path: str) -> None:
        self.path = path

    def accepts(self, value: Any, strictly: bool) -> bool:
        return value is None

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if value is not None:
            self.refuse(value)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        return None

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut(f"{source} is None")

    def inline(self, source: str, name: Namer) -> Inline | None:
        return Inline(f"{source} is None", ())

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        return "None"
