"""The way from an op's code to each variable that it may read: globals, closure variables, attributes and items.

Finding those variables is slow, so it is done once. What is kept is only how to reach them, and none of their values,
so that a model which the author has deleted is freed. Following the paths then takes one look-up for each step.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import attrgetter, itemgetter, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch import modules, tracing
from .reached_state import UNSET, is_authors, names_in

_ITEMS, _STEPS = 64, 8000
"""So many items of a container are followed, until so many steps have been taken."""
SMALL, _ALL_ITEMS = 256, 2048
"""The contents of a container of up to so many items are noted, until so many items have been."""
_CALLED = ("forward", "jvp", "__call__", "__getattr__", "__getitem__", "__wrapped__")
_CONTAINERS = (dict, list, set, collections.deque)
_WRAPPED: dict[type, Sequence[str]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_call: Callable[[Any, Any], Any] = getattr(operator, "call", lambda function, value: function(value))  # Python 3.11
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
        self.steps, contents = _PathFinder(cls, roots).useful_steps()
        self._owners, self._getters = [step.owner for step in self.steps], [step.get for step in self.steps]
        values = self.follow(roots)
        self.types = list(map(type, values))
        self.tensors = [at for at, value in enumerate(values) if _counts_writes(value)]
        """The positions of those values that have a version counter."""
        self.containers = [at for at in contents if isinstance(values[at], _CONTAINERS)]
        self.arrays = [at for at in contents if not isinstance(values[at], _CONTAINERS)]

    def follow(self, roots: Sequence[object]) -> list[Any]:
        """The values as they are now. It raises if an object on the way has lost a member."""
        values = list(roots)
        values.extend(map(_call, self._getters, map(values.__getitem__, self._owners)))  # It reads as it grows.
        return values


def _counts_writes(value: Any) -> bool:
    if not issubclass(type(value), Tensor):
        return False
    with tracing.unseen():
        return not value.is_inference()


def _is_container(kind: type) -> bool:
    """A subclass that computes its items, or refuses writes, is searched as any other object is."""
    methods = ("get", "values", "__iter__", "__len__", "__setitem__", "__delitem__", "clear", "extend")
    is_plain = not any(type(getattr(kind, name, None)) is types.FunctionType for name in methods)
    return issubclass(kind, _CONTAINERS) and is_plain


def _imported(name: str) -> Callable[[object], object]:
    return lambda _: sys.modules[name]


def _class_member(name: str) -> Callable[[type], object]:
    return lambda cls: vars(cls).get(name, UNSET)


class _PathFinder:
    """A breadth-first search from the roots. Of an object, it follows only the attributes that the code names."""

    def __init__(self, cls: type, roots: Sequence[object]) -> None:
        self.packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
        self.values: list[Any] = list(roots)
        self.steps: list[PathStep] = []
        self.names = set(_CALLED)
        """The attributes and strings in the code that has been found."""
        self._namespaces: list[tuple[Callable[[str], object], Collection[Any]]] = []
        """How to add a step to a member, and the names of the members."""
        self._tried: list[int] = []
        """For each of those, how many names were known when it was last searched."""
        self._taken: set[tuple[int, Hashable]] = set()
        self._containers: set[int] = set()
        self._items_left = _ALL_ITEMS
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

    def _add(self, owner: int, get: Callable[[Any], Any], name: object = FIXED, opens: bool = True) -> int:
        self.values.append(get(self.values[owner]))
        self.steps.append(PathStep(owner, get, name))
        if opens:
            self._pending.append(len(self.values) - 1)
        return len(self.values) - 1

    def _add_once(self, owner: int, get: Callable[[Any], Any], name: str, is_variable: bool = True) -> None:
        if (key := (id(self.values[owner]), name)) not in self._taken:
            self._taken.add(key)
            self._add(owner, get, name if is_variable else FIXED)

    def _item(self, owner: int, key: object) -> Callable[[Any], Any]:
        """Indexing is quicker, but would add the key to a `defaultdict`."""
        return itemgetter(key) if type(self.values[owner]) is dict else methodcaller("get", key, UNSET)

    def _add_item(self, owner: int, key: str) -> None:
        value: Any = dict.get(self.values[owner], key)
        # What an `import`, `def` or `class` statement has bound is no variable, but it may lead to some.
        is_code = issubclass(type(value), _CODE) and (value.__name__ == key or isinstance(value, types.ModuleType))
        self._add_once(owner, self._item(owner, key), key, not is_code)

    def _has_own_globals(self, home: dict[str, Any]) -> bool:
        """The globals of another installed package are its own affair, and too many to follow."""
        name = str(home.get("__name__"))
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(home.get("__file__") or "").parts)
        return is_authors(name) and (name.partition(".")[0] in self.packages or not is_installed)

    def _add_named_members(self) -> None:
        """An object can be handed from one function to another, so an attribute in any of them may be its own."""
        self._tried += [0] * (len(self._namespaces) - len(self._tried))
        for index, (add, members) in enumerate(self._namespaces):
            if self._tried[index] < len(self.names):
                self._tried[index] = len(self.names)
                for name in sorted(filter(members.__contains__, self.names)):
                    with contextlib.suppress(Exception):  # A slot may be empty.
                        add(name)

    def _open(self, at: int, value: Any) -> None:
        kind = type(value)
        is_container, is_array = _is_container(kind), kind is getattr(sys.modules.get("numpy"), "ndarray", None)
        if (is_container or is_array) and self._items_left > 0:
            self._containers.add(at)
            self._items_left -= len(value) if is_container and len(value) <= SMALL else 0
        if kind is types.FunctionType:
            self._open_function(at, value)
        elif kind in _WRAPPED:
            for name in _WRAPPED[kind]:
                self._add(at, attrgetter(name))
        elif is_container and issubclass(kind, dict):
            self._namespaces.append((functools.partial(self._add_item, at), value))
            for key in itertools.islice(dict.keys(value), _ITEMS):
                if type(key) in (str, int, bool):  # Another key might be a large object.
                    self._add(at, self._item(at, key))
        elif issubclass(kind, tuple) or (is_container and not issubclass(kind, set)):
            for index in range(min(len(value), _ITEMS)):
                self._add(at, itemgetter(index))
        elif issubclass(kind, type):
            self._open_class(at, value)
        elif issubclass(kind, types.ModuleType):
            if self._has_own_globals(vars(value)):
                self._open_attributes(at)
        elif not issubclass(kind, Tensor) and kind.__module__.partition(".")[0] != "declop":
            self._open_object(at, value)

    def _open_function(self, at: int, function: types.FunctionType) -> None:
        is_library = not is_authors(function.__globals__.get("__name__"))
        self._open_attributes(at)
        cells = self._add(at, attrgetter("__closure__"), opens=False)
        for index, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                if not is_library or type(cell.cell_contents) in (types.FunctionType, functools.partial):
                    own = self._add(cells, itemgetter(index), opens=False)
                    self._add_once(own, attrgetter("cell_contents"), "", not is_library)
        if is_library:
            return
        names = names_in(function.__code__)
        self.names |= {name for name in names.attributes if not name.startswith(("__", "_declop"))}
        self._add(at, attrgetter("__defaults__"))
        if self._has_own_globals(function.__globals__):
            home = self._add(at, attrgetter("__globals__"), opens=False)
            for name in sorted(names.loaded & function.__globals__.keys() - set(function.__code__.co_freevars)):
                self._add_item(home, name)
            for name in sorted(names.imports & sys.modules.keys()):
                self._add(at, _imported(name))

    def _open_class(self, at: int, cls: type) -> None:
        def add(name: str) -> None:
            is_method = hasattr(type(vars(cls)[name]), "__get__")
            if not ("_declop" in vars(cls) and name in ("__call__", "apply")):  # declop generates those
                self._add_once(at, _class_member(name), name, not is_method)

        if is_authors(cls.__module__):
            self._namespaces.append((add, vars(cls)))
            self._add(at, attrgetter("__bases__"))
        elif issubclass(cls, nn.Module) and type(forward := cls.forward) is types.FunctionType:
            self.names |= {*modules.READ_BY_CALL, *names_in(forward.__code__).attributes}

    def _open_object(self, at: int, value: Any) -> None:
        members = (item for base in type(value).__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        if slots := {name for name, member in members if type(member) is types.MemberDescriptorType}:
            self._namespaces.append((lambda name: self._add_once(at, attrgetter(name), name), slots))
        self._add(at, type)
        self._open_attributes(at)
        self._open_defaults(at, value)

    def _open_defaults(self, at: int, value: Any) -> None:
        """An instance may come to hide the default that its class has."""
        members = (item for base in type(value).__mro__ if is_authors(base.__module__) for item in vars(base).items())
        defaults = {name for name, member in members if not hasattr(type(member), "__get__")}
        if defaults := defaults - vars(value).keys():
            own = self._add(at, vars, opens=False)
            self._namespaces.append(
                (lambda name: self._add_once(own, methodcaller("get", name, UNSET), name), defaults)
            )

    def _open_attributes(self, at: int) -> None:
        attributes = self._add(at, vars, opens=False)
        self._namespaces.append((functools.partial(self._add_item, attributes), self.values[attributes]))

    def useful_steps(self) -> tuple[list[PathStep], list[int]]:
        """Those that lead to a variable, a container or a tensor, numbered anew; and where the containers are."""
        first = len(self.values) - len(self.steps)
        useful = {*range(first), *self._containers}
        for at, step in reversed(list(enumerate(self.steps, first))):
            if at in useful or step.name is not FIXED or _counts_writes(self.values[at]):
                useful |= {at, step.owner}
        position = {old: new for new, old in enumerate(sorted(useful))}
        steps = [step._replace(owner=position[step.owner]) for at, step in enumerate(self.steps, first) if at in useful]
        return steps, [position[at] for at in sorted(self._containers)]
