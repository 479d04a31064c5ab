"""Types with a fixed set of members: tuples, NamedTuples, dataclasses, attrs classes and TypedDicts."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from .kind import Columns, Kind, Namer, Shortcut, all_of, nest


class Record(Kind):
    def __init__(self, path: str, label: str, names: Sequence[str], members: Sequence[Kind]) -> None:
        self.path, self.label, self.names, self.members = path, label, tuple(names), tuple(members)
        self.columns, self.offsets = nest(members, [f"_{name}" for name in names])
        witnesses = (at + member.witness for at, member in zip(self.offsets, members) if member.witness is not None)
        self.witness = next(witnesses, None)

    @abc.abstractmethod
    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        """The values of the members, or None if the value is of another type."""

    @abc.abstractmethod
    def join(self, parts: list[Any]) -> Any: ...

    def accepts(self, value: Any, strictly: bool) -> bool:
        parts = self.split(value, strictly)
        return parts is not None and all(member.accepts(part, strictly) for member, part in zip(self.members, parts))

    def put(self, value: Any, columns: Columns, at: int) -> None:
        parts = self.split(value, False)
        if parts is None:
            self.refuse(value)
        for member, offset, part in zip(self.members, self.offsets, parts):
            member.put(part, columns, at + offset)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        parts = [member.take(columns, at + offset, gradient) for member, offset in zip(self.members, self.offsets)]
        return None if gradient and not self.differentiable else self.join(parts)

    def _shortcut(self, test: str, sources: Sequence[str], name: Namer, copy: bool = False) -> Shortcut | None:
        found = [member.shortcut(source, name) for member, source in zip(self.members, sources)]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            return None
        value = ""
        if copy or any(part.value for part in parts):
            value = f"{name(self.join)}([{', '.join(part.value or source for part, source in zip(parts, sources))}])"
        tensors = tuple(tensor for part in parts for tensor in part.tensors)
        return Shortcut(all_of(test, *(part.test for part in parts)), value, tensors)


class Tuple(Record):
    """A tuple of fixed length, or a NamedTuple."""

    def __init__(self, path: str, members: Sequence[Kind], cls: Any = tuple) -> None:
        names = getattr(cls, "_fields", None) or [str(index) for index in range(len(members))]
        super().__init__(path, f"a {cls.__name__} of length {len(members)}", names, members)
        self.cls = cls

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        fits = type(value) is self.cls if strictly else isinstance(value, (tuple, list))
        if fits and self.cls is not tuple and tuple(getattr(value, "_fields", self.names)) != self.names:
            return None
        return value if fits and len(value) == len(self.members) else None

    def join(self, parts: list[Any]) -> Any:
        return tuple(parts) if self.cls is tuple else self.cls(*parts)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        test = f"{name(type)}({source}) is {name(self.cls)} and {name(len)}({source}) == {len(self.members)}"
        return self._shortcut(test, [f"{source}[{index}]" for index in range(len(self.members))], name)


def assemble(cls: type, values: Mapping[str, object]) -> Any:
    """An instance with these attributes. Converters and `__post_init__` ran when the original was made."""
    instance: object = object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance


class Object(Record):
    """A dataclass or an attrs class."""

    def __init__(self, path: str, cls: type, members: Mapping[str, Kind], frozen: bool) -> None:
        super().__init__(path, f"a {cls.__name__}", list(members), list(members.values()))
        self.cls, self.frozen = cls, frozen

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        # An instance of a subclass would come back without what the subclass adds.
        return [getattr(value, name) for name in self.names] if type(value) is self.cls else None

    def join(self, parts: list[Any]) -> Any:
        return assemble(self.cls, dict(zip(self.names, parts)))

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        test = f"{name(type)}({source}) is {name(self.cls)}"
        return self._shortcut(test, [f"{source}.{member}" for member in self.names], name, copy=not self.frozen)


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


class Absent(Kind):
    """The other option of a key that a TypedDict does not require."""

    label = "left out"

    def __init__(self, path: str) -> None:
        self.path = path

    def accepts(self, value: Any, strictly: bool) -> bool:
        return value is ABSENT

    def put(self, value: Any, columns: Columns, at: int) -> None:
        pass

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        return ABSENT


class Keys(Record):
    """A TypedDict."""

    def __init__(self, path: str, members: Mapping[str, Kind]) -> None:
        super().__init__(path, f"a dict with the keys {', '.join(members)}", list(members), list(members.values()))

    def split(self, value: Any, strictly: bool) -> Sequence[Any] | None:
        if not isinstance(value, (dict, Mapping)) or any(key not in self.names for key in value):
            return None
        return [value.get(name, ABSENT) for name in self.names]

    def join(self, parts: list[Any]) -> Any:
        return {name: part for name, part in zip(self.names, parts) if part is not ABSENT}
