"""What every kind of type provides.

A value flattens into *columns*: one list of plain values for each leaf of its type. How many entries a column can
get decides its schema type: exactly one (`T`), at most one (`T?`) or any number (`T[]`). Kinds nest by laying their
columns side by side, so the number of slots grows with the size of a type and not with its depth.
"""

from __future__ import annotations

import abc
import enum
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import attrs
import torch

Columns: TypeAlias = list[list[Any]]
Namer: TypeAlias = Callable[[object], str]
"""Gives the name under which generated code can use an object."""


class Arity(enum.Enum):
    ONE = ""
    MAYBE = "?"
    MANY = "[]"


@attrs.frozen
class Column:
    suffix: str
    base: str
    arity: Arity
    holes: bool = False
    """Entries may be None, as in `Tensor?[]`."""
    mutable: bool = False
    differentiable: bool = False
    structural: bool = False
    """It holds lengths, keys or choices, and none of the user's values."""

    @property
    def is_tensor(self) -> bool:
        return self.base == "Tensor"

    @property
    def type(self) -> str:
        return self.base + "?" * self.holes + self.arity.value


class Shortcut(NamedTuple):
    """Source code that lets a value skip flattening, where that would give the same value back."""

    test: str = ""
    """Holds if the value may skip it. Tensors are left to the guard that gets `tensors`."""
    value: str = ""
    """What the kernel gets, if not the value itself."""
    tensors: tuple[str, ...] = ()
    """The tensors inside, as items of a list display."""


class Mismatch(Exception):
    """A value does not have its declared type. The catcher knows who is to blame."""


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"{reprlib.repr(value)} ({type(value).__name__})"


class Kind(abc.ABC):
    """One type, at one place in a signature."""

    path: str
    """Where it is, as in `config.window[0]`."""
    label: str
    """Its name in errors."""
    columns: tuple[Column, ...] = ()
    witness: int | None = None
    """A column that gets exactly one entry for each value, if there is one."""
    members: tuple[Kind, ...] = ()
    exact: type | None = None
    """A value of exactly this type is its own single slot."""

    @abc.abstractmethod
    def accepts(self, value: Any, strictly: bool) -> bool:
        """Whether the value has this type. `strictly` rules out conversions, such as of an int to a float."""

    @abc.abstractmethod
    def put(self, value: Any, columns: Columns, at: int) -> None:
        """Append the value to this kind's columns, the first of which is `columns[at]`."""

    @abc.abstractmethod
    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        """Pop one value off the reversed columns. In a `gradient`, all but differentiable tensors are None."""

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return None

    def refuse(self, value: object) -> NoReturn:
        raise Mismatch(f"{self.path} must be {self.label}, but is {describe(value)}")

    @property
    def holds_tensors(self) -> bool:
        return any(column.is_tensor for column in self.columns)

    @property
    def differentiable(self) -> bool:
        return any(column.differentiable for column in self.columns)

    @property
    def mutable(self) -> bool:
        return any(column.mutable for column in self.columns)

    def walk(self) -> list[Kind]:
        return [self, *(kind for member in self.members for kind in member.walk())]

    def flatten(self, value: object) -> list[Any]:
        """One value for each slot."""
        columns: Columns = [[] for _ in self.columns]
        self.put(value, columns, 0)
        return [
            entries if column.arity is Arity.MANY else entries[0] if entries else None
            for column, entries in zip(self.columns, columns)
        ]

    def rebuild(self, slots: Sequence[Any], gradient: bool = False) -> Any:
        columns: Columns = [
            list(slot[::-1]) if column.arity is Arity.MANY else [slot] if self._filled(column, slot) else []
            for column, slot in zip(self.columns, slots)
        ]
        try:
            value = self.take(columns, 0, gradient)
        except IndexError:
            raise Mismatch(f"the slots of {self.path} do not make {self.label}") from None
        for entries in columns:
            if entries:
                raise Mismatch(f"the slots of {self.path} hold more than {self.label}")
        return value

    @staticmethod
    def _filled(column: Column, slot: object) -> bool:
        return slot is not None or column.arity is Arity.ONE


def nest(kinds: Sequence[Kind], names: Sequence[str], start: int = 0) -> tuple[tuple[Column, ...], tuple[int, ...]]:
    """Lay kinds side by side, each under a name. Gives the columns, and where those of each kind begin."""
    columns: list[Column] = []
    offsets = []
    for kind, name in zip(kinds, names):
        offsets.append(start + len(columns))
        columns += [attrs.evolve(column, suffix=name + column.suffix) for column in kind.columns]
    return tuple(columns), tuple(offsets)


def all_of(*tests: str) -> str:
    return " and ".join(test for test in tests if test)
