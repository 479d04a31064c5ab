"""Letting a second run of `forward` read what the first one read outside its arguments.

A variable that has been assigned to since the call, such as an annealed temperature, gets its old value back for the
length of the run. The old values of a tensor that has been overwritten are gone, so a gradient that is computed from it
raises, as it would in plain code. What `forward` changes by itself, such as a counter or a workspace, is left to it.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from operator import is_
from typing import Any

from torch import Tensor

from .._dispatch.operator import Operator
from .._dispatch.reached_state import ReachedVariable
from .._dispatch.variable_paths import FIXED, VariablePaths
from .._torch import autograd, memory
from .._types import handles
from . import derived
from .call_record import CallRecord
from .dependence import Dependence
from .function import Gradients

_KNOWN_OBJECTS, _SEARCHES = 256, 64
"""Paths are kept for so many Opaque objects, and are found again so often because a variable has another type."""


class StateReader:
    """Takes the snapshots of one op."""

    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        self.operator, self.searches = operator, 0
        self.code = [operator.cls, *(method.function for method in (definition.forward, definition.jvp) if method)]
        self.known: dict[Hashable, VariablePaths] = {}

    def has_state(self) -> bool:
        """Whether `forward` may read any variable at all."""
        return self.operator.definition.takes_opaque or bool(self.snapshot().paths.steps)

    def snapshot(self, slots: Iterable[object] = ()) -> StateSnapshot:
        """Call this before `forward` runs. The slots may name Opaque objects."""
        roots, key = self.code, tuple[Hashable, ...]()
        if slots and (objects := [token.value for token in handles.keep_alive(slots)]):
            roots, key = [*roots, *map(_as_root, objects)], tuple(map(_key_of, objects))
        if (paths := self.known.get(key)) is not None:
            try:
                snapshot = StateSnapshot(paths, roots)
                if list(map(type, snapshot.values)) == paths.types or self.searches >= _SEARCHES:
                    return snapshot
                self.searches += 1
            except Exception:  # An object on the way has lost a member, or has given way to one of another kind.
                pass
        if len(self.known) >= _KNOWN_OBJECTS:
            self.known.clear()
        paths = self.known[key] = VariablePaths(self.operator.cls, roots)
        return StateSnapshot(paths, roots)


def _as_root(value: object) -> object:
    """The description of a module argument has a copy of the attributes. Only the code of its classes reads others."""
    return value.key() if isinstance(value, handles.Description) else value


def _key_of(value: object) -> Hashable:
    """Equal for objects with the same paths."""
    if isinstance(value, handles.Description):
        return value.key()
    return id(type(value)), id(value.__code__ if isinstance(value, types.FunctionType) else value)


def reader_for(operator: Operator) -> StateReader:
    return operator.kept(StateReader)


class StateSnapshot:
    """The variables that `forward` may read, and the versions of the tensors in them, as they were at one call."""

    __slots__ = ("own", "paths", "roots", "values", "versions")

    def __init__(self, paths: VariablePaths, roots: Sequence[object]) -> None:
        self.paths, self.roots = paths, roots
        self.values = paths.follow(roots)
        self.versions = self._versions()
        self.own: Container[int] = ()
        """The positions of the values that `forward` itself has replaced or written."""

    def _versions(self) -> list[int]:
        return memory.versions([self.values[at] for at in self.paths.tensors]) if self.paths.tensors else []

    def _is_intact(self) -> bool:
        try:
            is_same = all(map(is_, self.paths.follow(self.roots), self.values))
        except Exception:
            return False
        return is_same and self._versions() == self.versions

    def _assigned(self) -> dict[int, ReachedVariable]:
        found = {}
        for at, (owner, _, name) in enumerate(self.paths.steps, len(self.roots)):
            if name is not FIXED and at not in self.own:
                variable = ReachedVariable(self.values[owner], name)
                if variable.before is not self.values[at]:
                    variable.before, found[at] = self.values[at], variable
        return found

    def _overwritten(self) -> dict[int, Tensor]:
        pairs = zip(self.paths.tensors, self.versions, self._versions())
        return {at: self.values[at] for at, old, new in pairs if old != new and at not in self.own}

    def end_forward_pass(self) -> None:
        if not self._is_intact():
            self.own = {*self._assigned(), *self._overwritten()}

    def has_changed(self) -> bool:
        """For the backward pass, which must go through `gradients` if it has."""
        if self.values and not self._is_intact() and (self._assigned() or self._overwritten()):
            return True
        self._release()
        return False

    def _release(self) -> None:
        """As autograd frees saved tensors. An old value may hold an earlier graph, and that the one before."""
        if not autograd.keeps_graph():
            self.values = []

    def gradients(self, record: CallRecord, compute: Callable[[], Gradients]) -> Gradients:
        """`compute` runs `forward` again, with the old values of `record.assigned`."""
        if not self.has_changed():
            return compute()
        record.assigned, dependence = (
            list(self._assigned().values()),
            Dependence(self._overwritten().values(), _read_by),
        )
        self._release()
        try:
            with dependence.following():
                found = compute()
        finally:
            record.assigned = ()
        if source := dependence.sources_behind(found):
            raise record.operator.missing(
                derived.REVERSE.what,
                f"its derivative runs forward again, but that reads a tensor of shape {tuple(source[0].shape)} outside "
                "its arguments, which has been modified by an inplace operation since the call",
                "Write to that tensor after the backward pass, or replace it with a new one",
            )
        return found


def _read_by(operator: Operator, slots: Sequence[object]) -> list[Any]:
    return reader_for(operator).snapshot(slots).values
