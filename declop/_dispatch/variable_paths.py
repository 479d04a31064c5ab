"""The way from an op's code to each variable that it may read: globals, closure variables, attributes and items.

Finding those variables is slow, so it is done once. What is kept is only how to reach them, and none of their values,
so that a model which the author has deleted is freed. Following the paths then takes one look-up for each step.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .reached_state import UNSET, holds_data, is_authors, names_in

_ITEMS, _STEPS = 64, 2000
"""So many items of a container are followed, until so many steps have been taken."""
_CALLED = ("forward", "jvp", "__call__", "__wrapped__")
_IN_MODULES = ("training", "_parameters", "_buffers", "_modules")
_WRAPPED: dict[type, Sequence[str]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
FIXED = object()
"""In place of a name, for a step to a value that nobody assigns to, such as the `__dict__` of an object."""


class PathStep(NamedTuple):
    owner: int
    """A position in the list of values, which has the roots and then one value for each step."""
    get: Callable[[Any], Any]
    name: Any
    """The key, index or attribute that `get` reads, or `FIXED`."""


class VariablePaths:
    def __init__(self, cls: type, roots: Sequence[object]) -> None:
        """`cls` is the op's class."""
        self.steps = _PathFinder(cls, roots).useful_steps()
        values = self.follow(roots)
        self.types = list(map(type, values))
        self.tensors = [at for at, value in enumerate(values) if _counts_writes(value)]
        """The positions of those values that have a version counter."""

    def follow(self, roots: Sequence[object]) -> list[Any]:
        """The values as they are now. It raises if an object on the way has lost a member."""
        values = list(roots)
        for owner, get, _ in self.steps:
            values.append(get(values[owner]))
        return values


def _counts_writes(value: Any) -> bool:
    return issubclass(type(value), Tensor) and not nn.parameter.is_lazy(value) and not value.is_inference()


def _class_member(name: str) -> Callable[[type], object]:
    return lambda cls: vars(cls).get(name, UNSET)


class _PathFinder:
    def __init__(self, cls: type, roots: Sequence[object]) -> None:
        self.packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
        self.values: list[Any] = list(roots)
        self.steps: list[PathStep] = []
        self.names = set(_CALLED)
        """The attributes and strings in the code that has been found."""
        self._namespaces: list[tuple[Callable[[str], object], Iterable[str], set[str]]] = []
        """How to add a step to a member, the names of the members, and the names that have been tried."""
        self._taken: set[tuple[int, Hashable]] = set()
        self._pending = collections.deque(range(len(roots)))
        opened = set()
        while self._pending and len(self.steps) < _STEPS:
            at = self._pending.popleft()
            if id(self.values[at]) not in opened:
                opened.add(id(self.values[at]))
                with contextlib.suppress(Exception):  # Proxies and lazy objects fail in their own ways.
                    self._open(at, self.values[at])
            if not self._pending:
                self._add_named_members()

    def _add(self, owner: int, get: Callable[[Any], Any], name: Hashable = FIXED, opens: bool = True) -> int:
        if name is FIXED or (id(self.values[owner]), name) not in self._taken:
            self._taken.add((id(self.values[owner]), name))
            self.values.append(get(self.values[owner]))
            self.steps.append(PathStep(owner, get, name))
            self._pending += [len(self.values) - 1] if opens else []
        return len(self.values) - 1

    def _add_item(self, owner: int, key: Hashable) -> None:
        value: Any = dict.get(self.values[owner], key)
        # What an `import`, `def` or `class` statement has bound is no variable, but it may lead to some.
        is_code = issubclass(type(value), _CODE) and (value.__name__ == key or isinstance(value, types.ModuleType))
        self._add(owner, methodcaller("get", key, UNSET), FIXED if is_code else key)

    def _has_own_globals(self, home: dict[str, Any]) -> bool:
        """The globals of another installed package are its own affair, and too many to follow."""
        name = str(home.get("__name__"))
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(home.get("__file__") or "").parts)
        return is_authors(name) and (name.partition(".")[0] in self.packages or not is_installed)

    def _add_named_members(self) -> None:
        """An object can be handed from one function to another, so an attribute in any of them may be its own."""
        for add, members, tried in self._namespaces:
            for name in sorted(self.names - tried):
                with contextlib.suppress(Exception):  # A slot may be empty.
                    if name in members:
                        add(name)
            tried |= self.names

    def _open(self, at: int, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._open_function(at, value)
        elif kind in _WRAPPED:
            for name in _WRAPPED[kind]:
                self._add(at, attrgetter(name))
        elif issubclass(kind, dict):
            self._namespaces.append((functools.partial(self._add_item, at), value, set()))
            for key in itertools.islice(dict.keys(value), _ITEMS):
                if type(key) in (str, int, bool):  # Another key might be a large object.
                    self._add_item(at, key)
        elif issubclass(kind, list | tuple):
            for index in range(min(len(value), _ITEMS)):
                self._add(at, itemgetter(index), index if issubclass(kind, list) else FIXED)
        elif issubclass(kind, type):
            self._open_class(at, value)
        elif issubclass(kind, types.ModuleType):
            if self._has_own_globals(vars(value)):
                self._open_attributes(at)
        elif (is_authors(kind.__module__) or holds_data(kind)) and not issubclass(kind, Tensor):
            self._open_object(at, value)

    def _open_function(self, at: int, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        self._open_attributes(at)
        if is_authors(function.__globals__.get("__name__")):
            self.names |= {name for name in names.attributes if not name.startswith(("__", "_declop"))}
        if not self._has_own_globals(function.__globals__):
            return
        home = self._add(at, attrgetter("__globals__"), opens=False)
        for name in sorted(names.loaded & function.__globals__.keys() - set(function.__code__.co_freevars)):
            self._add_item(home, name)
        self._add(at, attrgetter("__defaults__"))
        cells = self._add(at, attrgetter("__closure__"), opens=False)
        for index in range(len(function.__closure__ or ())):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                self._add(self._add(cells, itemgetter(index), opens=False), attrgetter("cell_contents"), "")

    def _open_class(self, at: int, cls: type) -> None:
        def add(name: str) -> None:
            member = vars(cls)[name]
            is_method = hasattr(type(member), "__get__") or ("_declop" in vars(cls) and callable(member))
            self._add(at, _class_member(name), FIXED if is_method else name)

        if is_authors(cls.__module__):
            self._namespaces.append((add, vars(cls), set()))
            self._add(at, attrgetter("__bases__"))
        elif issubclass(cls, nn.Module) and type(forward := cls.forward) is types.FunctionType:
            self.names |= {*_IN_MODULES, *names_in(forward.__code__).attributes}

    def _open_object(self, at: int, value: Any) -> None:
        kind = type(value)
        slots = {
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType and name != "__dict__"
        }
        self._namespaces.append((lambda name: self._add(at, attrgetter(name), name), slots, set()))
        self._add(at, type)
        self._open_attributes(at)

    def _open_attributes(self, at: int) -> None:
        attributes = self._add(at, vars, opens=False)
        self._namespaces.append((functools.partial(self._add_item, attributes), self.values[attributes], set()))

    def useful_steps(self) -> list[PathStep]:
        """Those that lead to a variable or a tensor, with their owners numbered anew."""
        first = len(self.values) - len(self.steps)
        useful = set(range(first))
        for at, step in reversed(list(enumerate(self.steps, first))):
            if at in useful or step.name is not FIXED or _counts_writes(self.values[at]):
                useful |= {at, step.owner}
        position = {old: new for new, old in enumerate(sorted(useful))}
        return [step._replace(owner=position[step.owner]) for at, step in enumerate(self.steps, first) if at in useful]
