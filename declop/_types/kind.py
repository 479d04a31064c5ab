"""`Kind`, the base class of declop's descriptions of types.

A value flattens into *columns*: one list of plain values for each leaf of its type. How many entries a column can
get decides its schema type: exactly one (`T`), at most one (`T?`) or any number (`T[]`). Kinds nest by laying their
columns side by side, so the number of slots grows with the size of a type and not with its depth.
"""

from __future__ import annotations

import abc
import enum
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import attrs
import torch

from .._torch import tracing

Columns: TypeAlias = list[list[Any]]


class Namer(Protocol):
    def __call__(self, value: object, hint: str = "", /) -> str:
        """The name under which generated code can use an object."""


class Arity(enum.Enum):
    ONE = ""
    MAYBE = "?"
    MANY = "[]"


@attrs.frozen
class Column:
    suffix: str
    base: str
    arity: Arity
    has_optional_items: bool = False
    """Entries may be None, as in `Tensor?[]`."""
    mutable: bool = False
    differentiable: bool = False
    structural: bool = False
    """It holds lengths, keys or choices, and none of the user's values."""
    cls: Any = attrs.field(default=None, eq=False)
    """The Tensor subclass that the annotation names."""
    shape: Any = attrs.field(default=None, eq=False)
    """The jaxtyping annotation."""
    is_view: bool = False
    is_scratch: bool = False
    """A workspace. It is mutable too, and not differentiable."""
    is_handle: bool = False
    """A tensor that stands for an `Opaque` residual."""
    in_module: bool = False
    """It holds tensors of an `nn.Module`."""

    @property
    def is_tensor(self) -> bool:
        return self.base == "Tensor"

    @property
    def is_python_only_subclass(self) -> bool:
        """Its subclass exists in Python alone: to the dispatcher and to compilers, that is a plain tensor."""
        return self.cls is not None and not tracing.overrides_dispatch(self.cls)

    @property
    def type(self) -> str:
        return (f"{self.base}?" if self.has_optional_items else self.base) + self.arity.value


class Shortcut(NamedTuple):
    """Source code that lets a value skip flattening, where that would give the same value back."""

    test: str = ""
    """Holds if the value may skip it. Tensors are left to the guard that gets `tensors`."""
    value: str = ""
    """What the kernel gets, if not the value itself."""
    tensors: tuple[str, ...] = ()
    """The tensors inside, as items of a list display."""


class Inline(NamedTuple):
    """Source code that flattens the usual values of a type. It is quicker than `flatten`, to run and to trace."""

    test: str
    slots: tuple[str, ...]


class Mismatch(Exception):
    """A value does not have its declared type. Whoever catches it adds the names of the op and the method."""


def a(noun: str) -> str:
    return f"an {noun}" if noun[:1].lower() in "aeio" else f"a {noun}"


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return a(type(value).__name__)
    if isinstance(value, list | tuple):
        return f"{a(type(value).__name__)} of length {len(value)}"
    if value is None:
        return "None"
    is_short = isinstance(value, str) and len(value) < 40  # Not every Dynamo can trace reprlib.
    return f"{repr(value) if is_short else reprlib.repr(value)} ({type(value).__name__})"


class Kind(abc.ABC):
    """One type, at one place in a signature."""

    path: str
    """Where it is, as in `config.window[0]`."""
    label: str
    """Its name in errors."""
    columns: tuple[Column, ...] = ()
    count_column: int | None = None
    """A column with exactly one entry for each value, if any. It tells a list its length, and a union its option."""
    members: tuple[Kind, ...] = ()
    exact: type | None = None
    """A value of exactly this type is its own single slot."""
    gets_gradient_from_backward = True
    """False where a written `backward` leaves the argument out, although it is differentiable."""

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

    def inline(self, source: str, name: Namer) -> Inline | None:
        return None

    def rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool = False) -> str:
        """`rebuild`, as source. For slots that make no value, that raises Mismatch or KeyError."""
        if gradient and not self.differentiable:
            return "None"
        return self._rebuilding(slots, name, gradient) or call_source(f"{name(self, 'kind')}.rebuild", slots, gradient)

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        """A quicker form of it, if there is one."""
        return slots[0] if self.exact is not None else None

    def normalise(self, value: Any) -> Any:
        """The value as a kernel would get it."""
        return self.rebuild(self.flatten(value))

    def refuse(self, value: object) -> NoReturn:
        raise Mismatch(f"{self.path} must be {self.label}, but is {describe(value)}")

    @property
    def is_own_slot(self) -> bool:
        """Whether the dispatcher takes every value as it is."""
        return self.exact is not None

    @property
    def holds_tensors(self) -> bool:
        return any(column.is_tensor for column in self.columns)

    @property
    def differentiable(self) -> bool:
        return any(column.differentiable for column in self.columns)

    @property
    def mutable(self) -> bool:
        return any(column.mutable for column in self.columns)

    @property
    def holds_scratch(self) -> bool:
        return any(column.is_scratch for column in self.columns)

    @property
    def holds_handles(self) -> bool:
        return any(column.is_handle for column in self.columns)

    @property
    def holds_modules(self) -> bool:
        return any(column.in_module for column in self.columns)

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
        columns: Columns = []
        for column, slot in zip(self.columns, slots):
            if column.arity is Arity.MANY:
                columns.append(list(slot[::-1]))
            else:
                columns.append([] if slot is None and column.arity is Arity.MAYBE else [slot])
        try:
            value = self.take(columns, 0, gradient)
        except IndexError:
            raise Mismatch(f"the slots of {self.path} do not make {self.label}") from None
        for entries in columns:
            if entries:
                raise Mismatch(f"the slots of {self.path} hold more than {self.label}")
        return value


def nest(kinds: Sequence[Kind], names: Sequence[str], start: int = 0) -> tuple[tuple[Column, ...], tuple[int, ...]]:
    """Lay kinds side by side, each under a name. Gives the columns, and where those of each kind begin."""
    columns: list[Column] = []
    offsets = []
    for kind, name in zip(kinds, names):
        offsets.append(start + len(columns))
        columns += [attrs.evolve(column, suffix=name + column.suffix) for column in kind.columns]
    return tuple(columns), tuple(offsets)


def counter(arity: Arity) -> Column:
    """The column that says how many items each list or dict has."""
    return Column("_lengths" if arity is Arity.MANY else "_length", "SymInt", arity, structural=True)


def has_type(source: str, cls: type, name: Namer) -> str:
    """A test for exactly this type. Tensors come in many, fake ones among them."""
    if cls is torch.Tensor:
        return f"{name(isinstance)}({source}, {name(cls)})"
    return f"{name(type)}({source}) is {name(cls)}"


def tupled(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def call_source(function: str, items: Sequence[str], gradient: bool) -> str:
    return f"{function}([{', '.join(items)}]{', gradient=True' if gradient else ''})"


def all_of(*tests: str) -> str:
    return " and ".join(test for test in tests if test)
