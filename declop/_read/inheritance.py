"""Which methods a class has: its own, and those that it may inherit."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any, NamedTuple

from .._torch import keys
from .code import functions_in, names_in
from .marks import marks_of

RULES = ("forward", "fake", "backward", "save", "jvp", "vmap", "flops", "sharding", "samples")
_MISSING = object()


class Member(NamedTuple):
    value: Any
    owner: type


def is_method_name(name: str) -> bool:
    return name in RULES or keys.method_key(name.removeprefix("backward_")) is not None


def _lookup(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _MISSING)


def _meaning(cls: type) -> dict[str, object]:
    """`forward`, and every attribute of the class that it can reach."""
    found: dict[str, object] = {}
    seen: set[types.FunctionType] = set()
    pending = [_lookup(cls, "forward")]
    found["forward"] = pending[0]
    while pending:
        for function in set(functions_in(pending.pop())) - seen:
            seen.add(function)
            mentioned = names_in(function.__code__)
            for name in mentioned:
                member = _lookup(cls, name)
                # `x.cpu()` mentions the name of a kernel, and does not use that kernel.
                is_helper = not name.startswith(("__", "_declop")) and (name == "forward" or not is_method_name(name))
                if member is not _MISSING and is_helper and name != "apply":
                    found[name] = member
                    pending += [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
                nearby = function.__globals__.get(name)
                if isinstance(nearby, types.FunctionType) and nearby.__globals__ is function.__globals__:
                    pending.append(nearby)
    return found


def means_the_same(cls: type, parent: type) -> bool:
    """Whether a subclass leaves alone `forward` and all that it uses."""
    return all(_lookup(cls, name) is member for name, member in _meaning(parent).items())


def methods_of(cls: type, concrete: Collection[type]) -> dict[str, Member]:
    """Kernels and rules by name. Those of a `concrete` parent that computes something else are left out."""
    stale = {parent for parent in concrete if not means_the_same(cls, parent)}
    members: dict[str, Member] = {}
    hidden: set[str] = set()
    for owner in cls.__mro__[:-1]:
        for name, value in vars(owner).items():
            if name in hidden or name.startswith(("__", "_declop")):
                continue
            if owner in stale and name not in ("forward", "samples"):
                continue
            hidden.add(name)
            if value is not None and (is_method_name(name) or marks_of(value)):
                members[name] = Member(value, owner)
    return members
