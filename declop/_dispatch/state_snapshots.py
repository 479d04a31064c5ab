"""What code reads outside its arguments, as it was at one call, so that a second run of it can read the same.

A variable or a container that has changed since the call, such as an annealed temperature, gets its old value back for
the length of that run. What the code changes by itself, such as a counter or a workspace, is left to it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Hashable, Sequence
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._read.code import closure_of
from .._torch import memory
from .._types import handles
from .extra_runs import OldValue
from .operator import Operator
from .reached_state import ReachedVariable, contents_of, refill
from .variable_paths import FIXED, VariablePaths

_OBJECTS, _VARIANTS = 256, 4
"""Paths are kept for so many objects, and for each in so many variants, as when a variable is None or a tensor."""
_ITEMS, _BYTES = 256, 16384
"""Of a longer list only the length is noted, and of a larger dict, set or array nothing."""
_WITH_CODE = (types.FunctionType, types.MethodType, functools.partial, nn.Module)


def _items(container: Any) -> list[Any]:
    return contents_of(container) if len(container) <= _ITEMS else []


def _bytes(array: Any) -> bytes | None:
    is_small = array.nbytes <= _BYTES and array.flags.writeable and not array.dtype.hasobject
    return array.tobytes() if is_small else None


class _OldContents(NamedTuple):
    container: Any
    length: int
    items: list[Any]

    def has_changed(self) -> bool:
        if self.length > _ITEMS:
            return isinstance(self.container, list) and len(self.container) > self.length
        return len(self.container) != self.length or not all(map(is_, contents_of(self.container), self.items))

    def lend(self) -> Callable[[], None]:
        container, now = self.container, contents_of(self.container)
        refill(container, now[: self.length] if self.length > _ITEMS else self.items)
        # Another thread may append to a list meanwhile.
        return lambda: refill(container, now + container[self.length :] if isinstance(container, list) else now)


class _OldArray(NamedTuple):
    array: Any
    data: bytes | None

    def has_changed(self) -> bool:
        return self.data is not None and self.array.nbytes == len(self.data) and self.array.tobytes() != self.data

    def lend(self) -> Callable[[], None]:
        array, now = self.array, self.array.copy()
        array[...] = type(array)(array.shape, array.dtype, self.data)
        return functools.partial(array.__setitem__, ..., now)


class StateSnapshot:
    __slots__ = ("containers", "items", "own", "paths", "roots", "summary", "values")

    def __init__(self, paths: VariablePaths, roots: Sequence[object], values: list[Any]) -> None:
        self.paths, self.roots, self.values = paths, roots, values
        self.containers: Sequence[Any] = ()
        self.items: Sequence[list[Any]] = ()
        """For each container that is not empty. A module has many that are."""
        if paths.containers:
            self.containers = list(map(values.__getitem__, paths.containers))
            self.items = list(map(_items, filter(None, self.containers)))
        self.summary = self._summarize()
        self.own: Container[Hashable] = ()
        """The keys, in `_assigned` and `_overwritten`, of what the code itself has changed."""

    def _summarize(self) -> tuple[list[int], list[int], list[bytes | None]]:
        """The versions of the tensors, the lengths of the containers, and the data of the arrays."""
        paths, values = self.paths, self.values
        return (
            memory.versions(map(values.__getitem__, paths.tensors)) if paths.tensors else [],
            list(map(len, self.containers)) if paths.containers else [],
            [_bytes(values[at]) for at in paths.arrays] if paths.arrays else [],
        )

    def _is_intact(self) -> bool:
        """A quick test that nothing at all has changed."""
        try:
            if not all(map(is_, self.paths.follow(self.roots), self.values)) or self._summarize() != self.summary:
                return False
        except Exception:  # An object on the way has lost a member.
            return False
        return not self.items or all(map(is_, chain(*map(_items, filter(None, self.containers))), chain(*self.items)))

    def _assigned(self) -> dict[Hashable, OldValue]:
        (_, lengths, data), items = self.summary, iter(self.items)
        old: list[_OldContents | _OldArray] = [
            *(_OldContents(each, size, next(items) if size else []) for each, size in zip(self.containers, lengths)),
            *(_OldArray(self.values[at], each) for at, each in zip(self.paths.arrays, data)),
        ]
        found: dict[Hashable, OldValue] = {("contents", at): each for at, each in enumerate(old) if each.has_changed()}
        for at, (owner, _, name) in enumerate(self.paths.steps, len(self.roots)):
            variable = None if name is FIXED else ReachedVariable(self.values[owner], name)
            if variable is not None and variable.before is not self.values[at]:
                variable.before, found["variable", at] = self.values[at], variable
        return found

    def _overwritten(self) -> dict[Hashable, Tensor]:
        versions = zip(self.paths.tensors, self.summary[0], self._summarize()[0])
        return {at: self.values[at] for at, old, new in versions if old != new}

    def end_forward_pass(self) -> None:
        if not self._is_intact():
            self.own = {*self._assigned(), *self._overwritten()}

    def changes(self) -> tuple[list[OldValue], list[Tensor]]:
        """The variables and containers that others have changed since the call, and the tensors they have written."""
        if self._is_intact():
            return [], []
        return (
            [each for key, each in self._assigned().items() if key not in self.own],
            [each for key, each in self._overwritten().items() if key not in self.own],
        )


class StateReader:
    """Takes the snapshots of one op."""

    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        self.operator = operator
        self.code = [operator.cls, *(method.function for method in (definition.forward, definition.jvp) if method)]
        self.known: dict[Hashable, list[VariablePaths]] = {}

    def has_state(self) -> bool:
        """Whether `forward` may read any variable at all."""
        return self.operator.definition.takes_opaque or bool(self.snapshot().paths.steps)

    def snapshot(self, objects: Sequence[object] = ()) -> StateSnapshot:
        """Call this before the code runs, with the Opaque objects or the function that it is given."""
        key: tuple[Hashable, ...] = ()
        roots = self.code
        if objects:
            roots, key = [*roots, *map(_as_root, objects)], tuple(map(_key_of, objects))
        variants = self.known.get(key, ())
        for paths in variants:
            try:
                if list(map(type, values := paths.follow(roots))) == paths.types:
                    return StateSnapshot(paths, roots, values)
            except Exception:  # An object on the way has lost a member, or has given way to one of another kind.
                pass
        if len(self.known) >= _OBJECTS:
            self.known.clear()
        paths = VariablePaths(self.operator.cls, roots)
        self.known[key] = [paths, *variants][:_VARIANTS]
        return StateSnapshot(paths, roots, paths.follow(roots))


def reader_for(operator: Operator) -> StateReader:
    return operator.kept(StateReader)


def _as_root(value: object) -> object:
    """The description of a module argument has a copy of the attributes. Only the code of its classes reads others."""
    return value.key() if isinstance(value, handles.Description) else value


def _key_of(value: Any, depth: int = 4) -> Hashable:
    """Equal for objects with the same paths, such as the lambdas that one line makes around one module."""
    kind = type(value)
    if issubclass(kind, handles.Description):
        key: Hashable = value.key()
        return key
    if kind is types.FunctionType:
        own, parts = value.__code__, list(closure_of(value))
    elif kind is functools.partial:
        own, parts = kind, [value.func, *value.args, *value.keywords.values()]
    elif kind is types.MethodType:
        return _key_of(value.__func__), id(value.__self__)
    else:
        return id(kind), id(value)
    callables = (part for part in parts if depth and issubclass(type(part), _WITH_CODE))
    return id(own), *(_key_of(part, depth - 1) for part in callables)
