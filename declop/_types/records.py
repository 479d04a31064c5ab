"""Types with a fixed set of members: tuples, NamedTuples, dataclasses, attrs classes and TypedDicts."""

from __future__ import annotations

import abc
import dis
from collections.abc import Mapping, Sequence
from typing import Any

from .collections import is_mapping
from .kind import Columns, Inline, Kind, Namer, Shortcut, a, all_of, call_source, has_type, nest, tupled


class Record(Kind):
    is_frozen = False
    """A kernel cannot change it, and so may get the caller's own object."""

    def __init__(self, path: str, label: str, names: Sequence[str], members: Sequence[Kind]) -> None:
        self.path, self.label, self.names, self.members = path, label, tuple(names), tuple(members)
        self.columns, self.offsets = nest(members, [f"_{name}" for name in names])
        starts = zip(self.offsets, members)
        counting = (at + member.count_column for at, member in starts if member.count_column is not None)
        self.count_column = next(counting, None)

    @abc.abstractmethod
    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        """The values of the members, or None if the value is of another type."""

    @abc.abstractmethod
    def join(self, parts: list[Any], gradient: bool = False) -> Any: ...

    @abc.abstractmethod
    def sources(self, source: str, name: Namer) -> tuple[str, list[str]]:
        """`split` as code: a test for the type, and an expression for each member."""

    def accepts(self, value: Any, strictly: bool) -> bool:
        parts = self.split(value, strictly)
        return parts is not None and all(member.accepts(part, strictly) for member, part in zip(self.members, parts))

    def _parts(self, value: Any) -> Sequence[Any]:
        parts = self.split(value, False)
        return self.refuse(value) if parts is None else parts

    def put(self, value: Any, columns: Columns, at: int) -> None:
        for member, offset, part in zip(self.members, self.offsets, self._parts(value)):
            member.put(part, columns, at + offset)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        parts = [member.take(columns, at + offset, gradient) for member, offset in zip(self.members, self.offsets)]
        return None if gradient and not self.differentiable else self.join(parts, gradient)

    def normalise(self, value: Any) -> Any:
        return self.join([member.normalise(part) for member, part in zip(self.members, self._parts(value))])

    def inline(self, source: str, name: Namer) -> Inline | None:
        test, sources = self.sources(source, name)
        parts = [part for member, source in zip(self.members, sources) if (part := member.inline(source, name))]
        if len(parts) < len(self.members):
            return None
        return Inline(all_of(test, *(part.test for part in parts)), tuple(s for part in parts for s in part.slots))

    def rebuilding_members(self, slots: Sequence[str], name: Namer, gradient: bool) -> list[str]:
        pairs = zip(self.members, self.offsets)
        return [member.rebuilding(slots[at : at + len(member.columns)], name, gradient) for member, at in pairs]

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        parts = self.rebuilding_members(slots, name, gradient)
        return call_source(name(self.join), parts, gradient)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        if not writes_all_or_none(self):
            return None
        test, sources = self.sources(source, name)
        parts = [part for member, source in zip(self.members, sources) if (part := member.shortcut(source, name))]
        if len(parts) < len(self.members):
            return None
        value = ""
        if not self.is_frozen or any(part.value for part in parts):
            value = f"{name(self.join)}([{', '.join(part.value or source for part, source in zip(parts, sources))}])"
        tensors = tuple(tensor for part in parts for tensor in part.tensors)
        return Shortcut(all_of(test, *(part.test for part in parts)), value, tensors)


def writes_all_or_none(kind: Kind) -> bool:
    """A shortcut lists its tensors without saying which of them are written."""
    return len({column.mutable for column in kind.columns if column.is_tensor}) < 2


class Tuple(Record):
    """A tuple of fixed length, or a NamedTuple."""

    is_frozen = True

    def __init__(self, path: str, members: Sequence[Kind], cls: Any = tuple) -> None:
        names = getattr(cls, "_fields", None) or [str(index) for index in range(len(members))]
        super().__init__(path, f"{a(cls.__name__)} of length {len(members)}", names, members)
        self.cls = cls

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        fits = type(value) is self.cls if strictly else isinstance(value, (tuple, list))
        if fits and self.cls is not tuple and tuple(getattr(value, "_fields", self.names)) != self.names:
            return None
        return value if fits and len(value) == len(self.members) else None

    def join(self, parts: list[Any], gradient: bool = False) -> Any:
        return tuple(parts) if self.cls is tuple else self.cls(*parts)

    def sources(self, source: str, name: Namer) -> tuple[str, list[str]]:
        test = f"{has_type(source, self.cls, name)} and {name(len)}({source}) == {len(self.members)}"
        return test, [f"{source}[{index}]" for index in range(len(self.members))]

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        return ("" if self.cls is tuple else name(self.cls)) + tupled(self.rebuilding_members(slots, name, gradient))


def members_with_grads(kind: Kind, width: int | None) -> int | list[int] | None:
    """The members of a plain tuple that its gradient has, or the one that stands alone. None for all other results."""
    if not (kind.differentiable and isinstance(kind, Tuple) and kind.cls is tuple) or width == len(kind.members):
        return None
    found = [index for index, member in enumerate(kind.members) if member.differentiable or not member.holds_tensors]
    return found[0] if len(found) == 1 < len(kind.members) and width != 1 else found


def assemble(cls: type, values: Mapping[str, object]) -> Any:
    """An instance with these attributes. Converters and `__post_init__` ran when the original was made."""
    instance: object = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


def _deriving_hook(cls: type, fields: Sequence[str]) -> Any:
    """`__post_init__`, if it sets attributes that are not fields. The schema lacks those, so it runs again."""
    hook = getattr(cls, "__post_init__", None) or getattr(cls, "__attrs_post_init__", None)
    code = getattr(hook, "__code__", None)
    if code is None or code.co_argcount != 1:
        return None
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    if "__setattr__" in code.co_names:
        stored |= {value for value in code.co_consts if isinstance(value, str) and value.isidentifier()}
    return hook if stored - set(fields) else None


class Object(Record):
    """A dataclass or an attrs class."""

    def __init__(self, path: str, cls: type, members: Mapping[str, Kind], frozen: bool) -> None:
        super().__init__(path, a(cls.__name__), list(members), list(members.values()))
        self.cls, self.is_frozen, self.derive = cls, frozen, _deriving_hook(cls, self.names)

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        # An instance of a subclass would come back without what the subclass adds.
        return [getattr(value, name) for name in self.names] if type(value) is self.cls else None

    def join(self, parts: list[Any], gradient: bool = False) -> Any:
        instance = assemble(self.cls, dict(zip(self.names, parts)))
        if self.derive is not None and not gradient:
            self.derive(instance)
            for name, part in zip(self.names, parts):
                object.__setattr__(instance, name, part)
        return instance

    def sources(self, source: str, name: Namer) -> tuple[str, list[str]]:
        return has_type(source, self.cls, name), [f"{source}.{member}" for member in self.names]


class _AbsentValue:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _AbsentValue()


def is_absent(value: object) -> bool:
    return isinstance(value, _AbsentValue)  # Not every Dynamo can trace `is` on two objects.


class AbsentKey(Kind):
    """An optional key of a TypedDict is a union of its type and this kind, which stands for a missing key."""

    label = "left out"

    def __init__(self, path: str) -> None:
        self.path = path

    def accepts(self, value: Any, strictly: bool) -> bool:
        return is_absent(value)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        pass

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        return ABSENT

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut(f"{source} is {name(ABSENT)}")


class Keys(Record):
    """A TypedDict."""

    def __init__(self, path: str, members: Mapping[str, Kind], required: Sequence[str]) -> None:
        keys = ", ".join(key if key in required else f"[{key}]" for key in members)
        super().__init__(path, f"a dict with the keys {keys}", list(members), list(members.values()))
        self.required = tuple(required)

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        if not is_mapping(value) or any(key not in self.names for key in value):
            return None
        if any(key not in value for key in self.required):
            return None
        return [value[name] if name in value else ABSENT for name in self.names]  # noqa: SIM401 (not all have `get`)

    def join(self, parts: list[Any], gradient: bool = False) -> Any:
        return {name: part for name, part in zip(self.names, parts) if not is_absent(part)}

    def sources(self, source: str, name: Namer) -> tuple[str, list[str]]:
        least, most = name(frozenset(self.required), "keys"), name(frozenset(self.names), "keys")
        test = f"{has_type(source, dict, name)} and {least} <= {source}.keys() <= {most}"
        return test, [f"{source}.get({key!r}, {name(ABSENT)})" for key in self.names]

    def inline(self, source: str, name: Namer) -> Inline | None:
        return None  # Dynamo does not compare the keys of a dict with a set.
