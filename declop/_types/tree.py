"""Walking values whose type is not declared: what `save` returns, and gradients."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from .records import assemble

_COMMON_LEAVES = frozenset({Tensor, int, float, bool, str, type(None)})


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a container by index, key or attribute name. None for anything else."""
    cls = type(node)
    if cls in _COMMON_LEAVES:
        return None
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    if hasattr(node, "__dataclass_fields__") and dataclasses.is_dataclass(cls):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if hasattr(node, "__attrs_attrs__") and attrs.has(cls):
        return {field.name: getattr(node, field.name) for field in attrs.fields(cls)}
    return None


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A container in which nothing changes is kept, not copied."""
    if type(node) is tuple:
        parts = [function(part) if type(part) in _COMMON_LEAVES else map_leaves(function, part) for part in node]
        return node if all(map(operator.is_, parts, node)) else tuple(parts)
    before = children(node)
    if before is None:
        return function(node)
    after = {key: map_leaves(function, child) for key, child in before.items()}
    if all(after[key] is child for key, child in before.items()):
        return node
    if isinstance(node, dict):
        changed = copy.copy(node)
        changed.update(after)
        return changed
    if isinstance(node, list | tuple):
        return type(node)(*after.values()) if hasattr(node, "_fields") else type(node)(list(after.values()))
    return assemble(type(node), after)


def leaves(node: Any) -> list[Any]:
    parts = children(node)
    return [node] if parts is None else [leaf for child in parts.values() for leaf in leaves(child)]
