"""Noticing that an `Opaque` argument has changed, since a traced method bakes in what it reads from one."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._torch import tracing

_LIMIT = 512
"""A guard runs before every call, so it looks only at this many of the nearest parts."""
_BY_VALUE = (int, float, complex, bool, str, bytes)
_SLOT = types.MemberDescriptorType
_CLOSED = (*_BY_VALUE, type(None), type, types.ModuleType)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, Tensor):
        return [tracing.version_of(value)]
    if isinstance(value, _CLOSED):
        return ()
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):
        cells = [_content(cell) for cell in value.__closure__ or ()]
        return cells + [value.__globals__.get(name) for name in value.__code__.co_names]
    slots = [name for cls in type(value).__mro__ for name, own in vars(cls).items() if isinstance(own, _SLOT)]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _nearest(value: object, closed: tuple[type, ...]) -> list[object]:
    found, opened = [value], set[int]()
    for part in found:
        if len(found) >= _LIMIT:
            break
        if id(part) not in opened and not isinstance(part, closed):
            opened.add(id(part))
            found += list(_parts(part))[:_LIMIT]
    return found


class ObjectSnapshot:
    """Items, attributes, what a function closes over, and how often each tensor has been written."""

    def __init__(self, value: object, closed: tuple[type, ...] = ()) -> None:
        """Of an instance of a `closed` class, only the identity counts."""
        self.parts, self.closed = _nearest(value, closed), closed

    def holds(self) -> bool:
        now = _nearest(self.parts[0], self.closed)
        return len(now) == len(self.parts) and all(
            new is old or (type(new) is type(old) and type(new) in _BY_VALUE and new == old)
            for new, old in zip(now, self.parts)
        )
