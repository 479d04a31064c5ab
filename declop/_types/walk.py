"""Walking a value beside its declared type.

Unlike `tree`, this knows which leaves are meant to be tensors, and never looks inside an `Opaque` object. Unlike
`Kind.flatten`, it checks nothing, so the leaves may be stand-ins such as NumPy arrays.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .collections import Entries, Items, OptionalItems
from .kind import Kind
from .leaves import Leaf
from .records import Record
from .unions import Union

Replace: TypeAlias = Callable[[Leaf, int, Any], Any]
"""From a leaf's kind, the index of its column and its value, to its new value."""


def map_leaves(replace: Replace, kind: Kind, value: Any, at: int = 0) -> Any:
    """A part that does not have the declared structure stays as it is, and so does a value of a registered type."""
    if value is None:
        return None
    if isinstance(kind, OptionalItems):
        return map_leaves(replace, kind.items, value, at)
    if isinstance(kind, Leaf):
        return replace(kind, at, value)
    if isinstance(kind, Items) and isinstance(value, list | tuple):
        items = [map_leaves(replace, kind.item, item, at) for item in value]
        return value if all(map(operator.is_, items, value)) else kind.container(items)
    if isinstance(kind, Entries) and isinstance(value, Mapping):
        entries = {key: map_leaves(replace, kind.value, item, at + kind.values_at) for key, item in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
    if isinstance(kind, Record) and (before := kind.split(value, False)) is not None:
        members = zip(kind.members, before, kind.offsets)
        after = [map_leaves(replace, member, part, at + offset) for member, part, offset in members]
        return value if all(map(operator.is_, after, before)) else kind.join(after)
    if isinstance(kind, Union):
        return _map_union(replace, kind, value, at)
    return value


def _map_union(replace: Replace, kind: Union, value: Any, at: int) -> Any:
    """The option that takes the value as it is; or else the first that has anything to replace in it."""
    options = list(zip(kind.members, kind.offsets))
    for option, offset in [pair for pair in options if pair[0].accepts(value, True)][:1] or options:
        changed = map_leaves(replace, option, value, at + offset)
        if changed is not value:
            return changed
    return value
