"""Arguments that no schema type can hold: `Opaque` objects and process groups. A call passes a name for each."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .._errors import ArgumentError
from .._torch import compilers, identity, tracing
from .kind import Arity, Column, Kind, Mismatch, Namer, Shortcut, a
from .leaves import Leaf
from .snapshot import ObjectSnapshot

_PREFIX = f"opaque:{os.urandom(6).hex()}:"
"""Differs between processes, so that a stored name never leads to another object."""
_NONE = "None"


class Token(str):
    """The name of an object, which keeps that object alive."""

    value: object


class Description:
    """The base of what declop itself passes by name, anew for each call. That is none of the author's objects."""

    def key(self) -> object:
        """It is equal for two descriptions that stand for the same code in the same mode."""
        raise NotImplementedError

    def held(self) -> list[object]:
        """The author's code inside, such as hooks."""
        raise NotImplementedError


_live: weakref.WeakValueDictionary[str, Token] = weakref.WeakValueDictionary()
_in_graphs: dict[str, Token] = {}
_lock = threading.RLock()
_serials = itertools.count()


def _token(value: object) -> Token:
    name = f"{_PREFIX}{id(value):x}"
    token = Token(name)
    token.value = value
    with _lock:
        return _live.setdefault(name, token)


def _pinned(value: object, path: str) -> str:
    """A graph holds only the name, and nothing tells when the graph is gone; so its object stays for good."""
    if tracing.is_exporting():
        raise ArgumentError(
            f"{path} is passed by identity (it is Opaque, or a Generator), so an exported program cannot store it.\n"
            "Give it a type that is carried by value, such as an Enum or a dataclass, or see declop.register_type."
        )
    # A new name each time, so that no compiler's cache serves a graph that was traced with other contents.
    name = f"{_PREFIX}{id(value):x}:{next(_serials)}"
    token = _in_graphs[name] = _live[name] = Token(name)
    token.value = value
    return name


def name_of(value: object, path: str, is_compiled: bool = False) -> str:
    """The slot for an object. Unless a tracer may record it, the object stays only as long as this string does."""
    return _pinned(value, path) if is_compiled or tracing.is_recording() else _token(value)


def named(slot: str) -> object:
    token = _live.get(slot)
    return None if token is None else token.value


def keep_alive(slots: Iterable[object]) -> list[Token]:
    """The tokens that these slots name, for whoever will read the slots after the call."""
    names = [name for slot in slots for name in (slot if isinstance(slot, list) else [slot]) if isinstance(name, str)]
    return [_live[name] for name in names if name in _live]


def holds_opaque(kind: Kind) -> bool:
    return any(isinstance(part, OpaqueKind) for part in kind.walk())


class OpaqueKind(Leaf):
    def __init__(self, path: str, arity: Arity, cls: type = object) -> None:
        super().__init__(path, a(cls.__name__), Column("", "str", arity))
        self.cls = cls

    def accepts(self, value: Any, strictly: bool) -> bool:
        if self.cls is object:
            return not strictly
        return isinstance(value, self.cls)

    def lower(self, value: Any) -> Any:
        if value is None:
            return _NONE
        if torch.compiler.is_dynamo_compiling():
            return identity.traced_name(value, _pinned, self.path)
        if isinstance(value, torch.fx.Proxy):
            raise Mismatch(f"{self.path} is passed by identity, so torch.fx needs its value: see `concrete_args`")
        return name_of(value, self.path)

    def normalise(self, value: Any) -> Any:
        return value if self.accepts(value, False) else self.refuse(value)

    def restore(self, slot: Any) -> Any:
        if slot == _NONE:
            return None
        token = _live.get(slot)
        if token is None:
            raise Mismatch(
                f"{self.path} is passed by identity, and {slot!r} names no object in this process. "
                "Call the op through its class; such an argument cannot be stored in an exported program"
            )
        if slot in _in_graphs and tracing.records_ops() and compilers.current_compile() is not None:
            # Code that is traced, a backward for one, bakes in whatever it reads from the object.
            compilers.recompile_unless(ObjectSnapshot(token.value).holds, f"the contents of {self.path}", slot)
        return token.value

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut("" if self.cls is object else f"{name(isinstance)}({source}, {name(self.cls)})")


class GroupKind(Leaf):
    """A process group travels under its name, as in torch's functional collectives."""

    def __init__(self, path: str, arity: Arity) -> None:
        super().__init__(path, "a ProcessGroup", Column("", "str", arity))

    def accepts(self, value: Any, strictly: bool) -> bool:
        return isinstance(value, torch.distributed.ProcessGroup)

    def lower(self, value: Any) -> Any:
        return value.group_name

    def restore(self, slot: Any) -> Any:
        try:
            return identity.process_group(slot)
        except RuntimeError:
            raise Mismatch(f"{self.path} names the process group {slot!r}, which this process does not have") from None

    def normalise(self, value: Any) -> Any:
        return value if self.accepts(value, False) else self.refuse(value)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return Shortcut(f"{name(isinstance)}({source}, {name(torch.distributed.ProcessGroup)})")
