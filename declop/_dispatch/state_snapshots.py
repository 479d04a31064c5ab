"""What code reads outside its arguments, as it was at one call, so that a second run of it can read the same.

A variable or a container that has changed since the call, such as an annealed temperature, gets its old value back for
the length of that run. What the code changes by itself, such as a counter or a workspace, is left to it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Container, Hashable, Sequence
from operator import is_
from typing import Any

from torch import Tensor, nn

from .._read.code import closure_of
from .._torch import memory
from .._types import handles
from .extra_runs import OldValue
from .operator import Operator
from .reached_state import ReachedVariable, contents_of, refill
from .variable_paths import CONTAINERS, FIXED, VariablePaths

_OBJECTS, _VARIANTS = 256, 4
"""Paths are kept for so many objects, and for each in so many variants, as when a variable is None or a tensor."""
_ITEMS, _BYTES = 256, 16384
"""Of a longer list only the length is noted, and of a larger dict, set or array nothing."""
_WITH_CODE = (types.FunctionType, types.MethodType, functools.partial, nn.Module)


def _is_array(container: object) -> bool:
    return not isinstance(container, CONTAINERS)


def _note(container: Any) -> list[Any] | bytes | int | None:
    if _is_array(container):
        is_small = container.nbytes <= _BYTES and container.flags.writeable and not container.dtype.hasobject
        return container.tobytes() if is_small else None
    if len(container) <= _ITEMS:
        return contents_of(container)
    return len(container) if isinstance(container, list) else None


class _OldContents:
    def __init__(self, container: Any, before: list[Any] | bytes | int) -> None:
        self.container, self.before = container, before

    def has_changed(self) -> bool:
        container, before = self.container, self.before
        if isinstance(before, int):
            return len(container) > before
        now = _note(container)
        if isinstance(before, bytes):
            return now != before and container.nbytes == len(before)
        return not (isinstance(now, list) and len(now) == len(before) and all(map(is_, now, before)))

    def lend(self) -> Callable[[], None]:
        container, before = self.container, self.before
        if isinstance(before, bytes):
            values = container.copy()
            container[...] = type(container)(container.shape, container.dtype, before)
            return functools.partial(container.__setitem__, ..., values)
        now = contents_of(container)
        old = now[:before] if isinstance(before, int) else before
        refill(container, old)
        # Another thread may append to a list meanwhile.
        return lambda: refill(container, now + container[len(old) :] if isinstance(container, list) else now)


class StateSnapshot:
    __slots__ = ("contents", "own", "paths", "roots", "values", "versions")

    def __init__(self, paths: VariablePaths, roots: Sequence[object], values: list[Any]) -> None:
        self.paths, self.roots, self.values = paths, roots, values
        self.versions = self._versions()
        self.contents = self._contents() if paths.containers else {}
        self.own: Container[Hashable] = ()
        """The keys, in `_assigned` and `_overwritten`, of what the code itself has changed."""

    def _versions(self) -> list[int]:
        return memory.versions([self.values[at] for at in self.paths.tensors]) if self.paths.tensors else []

    def _contents(self) -> dict[int, Any]:
        """Empty containers are left out, since a module has many."""
        containers = ((at, self.values[at]) for at in self.paths.containers)
        return {at: _note(each) for at, each in containers if _is_array(each) or each}

    def _refilled(self) -> dict[Hashable, OldValue]:
        noted = {
            at: self.contents.get(at, []) for at in self.paths.containers if at in self.contents or self.values[at]
        }
        old = {at: _OldContents(self.values[at], before) for at, before in noted.items() if before is not None}
        return {("contents", at): each for at, each in old.items() if each.has_changed()}

    def _assigned(self) -> dict[Hashable, OldValue]:
        found = self._refilled() if self.paths.containers else {}
        try:
            if all(map(is_, self.paths.follow(self.roots), self.values)):
                return found
        except Exception:  # An object on the way has lost a member.
            pass
        for at, (owner, _, name) in enumerate(self.paths.steps, len(self.roots)):
            if (
                name is not FIXED
                and (variable := ReachedVariable(self.values[owner], name)).before is not self.values[at]
            ):
                variable.before, found["variable", at] = self.values[at], variable
        return found

    def _overwritten(self) -> dict[Hashable, Tensor]:
        if (now := self._versions()) == self.versions:
            return {}
        return {at: self.values[at] for at, old, new in zip(self.paths.tensors, self.versions, now) if old != new}

    def end_forward_pass(self) -> None:
        self.own = {*self._assigned(), *self._overwritten()}

    def assigned(self) -> list[OldValue]:
        """The variables and containers that others have changed since the call."""
        return [each for key, each in self._assigned().items() if key not in self.own]

    def overwritten(self) -> list[Tensor]:
        """The tensors that others have written to since the call."""
        return [each for key, each in self._overwritten().items() if key not in self.own]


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
        roots, key = self.code, tuple[Hashable, ...]()
        if objects:
            roots, key = [*roots, *map(_as_root, objects)], tuple(map(_key_of, objects))
        variants = self.known.get(key, [])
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
