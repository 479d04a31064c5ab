"""What code reads outside its arguments, as it was at one call, so that a second run of it can read the same.

A variable or a container that has changed since the call returned, such as an annealed temperature, gets its old value
back for the length of that run. Afterwards it has its new value again, whatever the run has assigned to it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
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
from .variable_paths import FIXED, SMALL, VariablePaths

_OBJECTS, _VARIANTS = 256, 4
"""Paths are kept for so many objects, and for each in so many variants, as when a variable is None or a tensor."""
_BYTES = 16384
"""Nothing is noted of a larger array, or of a container that is not `SMALL`, apart from the length of a list."""
_WITH_CODE = (types.FunctionType, types.MethodType, functools.partial, nn.Module)


def _items(container: Any) -> list[Any]:
    return contents_of(container) if len(container) <= SMALL else []


def _bytes(array: Any) -> bytes | None:
    is_small = array.nbytes <= _BYTES and array.flags.writeable and not array.dtype.hasobject
    return array.tobytes() if is_small else None


class _OldVariable(NamedTuple):
    variable: ReachedVariable
    is_own: bool
    """The code itself assigns to it."""

    def lend(self) -> Callable[[], None]:
        now = ReachedVariable(self.variable.owner, self.variable.name)
        self.variable.restore()

        def put_back() -> None:
            if self.is_own or now.get() is self.variable.before:  # Otherwise another thread has assigned to it.
                now.restore()

        return put_back


class _OldContents(NamedTuple):
    container: Any
    length: int
    items: list[Any]

    def has_changed(self) -> bool:
        if self.length > SMALL:
            return isinstance(self.container, list) and len(self.container) > self.length
        return len(self.container) != self.length or not all(map(is_, contents_of(self.container), self.items))

    def lend(self) -> Callable[[], None]:
        container, now = self.container, contents_of(self.container)
        refill(container, now[: self.length] if self.length > SMALL else self.items)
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
    __slots__ = ("containers", "items", "objects", "own", "paths", "reader", "roots", "summary", "values")

    def __init__(self, reader: StateReader, objects: Sequence[object], paths: VariablePaths, values: list[Any]) -> None:
        self.reader, self.objects, self.paths, self.values = reader, objects, paths, values
        self.roots = values[: len(values) - len(paths.steps)]
        self.containers: Sequence[Any] = ()
        self.items: Sequence[list[Any]] = ()
        """For each container that is not empty. A module has many that are."""
        if paths.containers:
            self.containers = list(map(values.__getitem__, paths.containers))
            self.items = list(map(_items, filter(None, self.containers)))
        self.summary = self._summarize()
        self.own: Container[Hashable] = ()
        """The identities of the variables and tensors that the call itself has changed."""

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

    def _refilled(self) -> list[OldValue]:
        (_, lengths, data), items = self.summary, iter(self.items)
        old: list[_OldContents | _OldArray] = [
            *(_OldContents(each, size, next(items) if size else []) for each, size in zip(self.containers, lengths)),
            *(_OldArray(self.values[at], each) for at, each in zip(self.paths.arrays, data)),
        ]
        return [each for each in old if each.has_changed()]

    def _assigned(self) -> Iterator[ReachedVariable]:
        for at, (owner, _, name) in enumerate(self.paths.steps, len(self.roots)):
            variable = None if name is FIXED else ReachedVariable(self.values[owner], name)
            if variable is not None and variable.before is not self.values[at]:
                variable.before = self.values[at]
                yield variable

    def _overwritten(self) -> list[Tensor]:
        versions = zip(self.paths.tensors, self.summary[0], self._summarize()[0])
        return [self.values[at] for at, old, new in versions if old != new]

    def after_forward_pass(self) -> StateSnapshot:
        """The state as the call has left it."""
        if self._is_intact():
            return self
        after = self.reader.snapshot(self.objects)
        after.own = {*((id(each.owner), each.name) for each in self._assigned()), *map(id, self._overwritten())}
        return after

    def changes(self) -> tuple[list[OldValue], list[Tensor]]:
        """The variables and containers that have changed, and the tensors that only others have written to."""
        if self._is_intact():
            return [], []
        variables = [_OldVariable(each, (id(each.owner), each.name) in self.own) for each in self._assigned()]
        return [*variables, *self._refilled()], [each for each in self._overwritten() if id(each) not in self.own]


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
                    return StateSnapshot(self, objects, paths, values)
            except Exception:  # An object on the way has lost a member, or has given way to one of another kind.
                pass
        if len(self.known) >= _OBJECTS:
            self.known.clear()
        paths = VariablePaths(self.operator.cls, roots)
        self.known[key] = [paths, *variants][:_VARIANTS]
        return StateSnapshot(self, objects, paths, paths.follow(roots))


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
