"""Variables that code reads, and whether they still hold what they held."""

from __future__ import annotations

import enum
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

import torch

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), PurePath)
ATOMS_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_UNSET = object()


def is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    return isinstance(value, (*ATOMS, *ATOMS_OF_TORCH, enum.Enum))


def label(value: object) -> str:
    """Enough to sort the members of a set by."""
    if isinstance(value, tuple | frozenset):
        labels = list(map(label, value))
        return repr(labels if isinstance(value, tuple) else sorted(labels))
    return repr(value) if is_constant(value) else str(getattr(value, "__qualname__", type(value).__qualname__))


class VariableBinding(NamedTuple):
    """A variable that some code reads, and what it held."""

    name: str
    home: Mapping[str, object] | types.CellType
    value: object

    @classmethod
    def now(cls, name: str, home: Mapping[str, object] | types.CellType) -> VariableBinding:
        if not isinstance(home, types.CellType):
            return cls(name, home, home.get(name, _UNSET))
        try:
            return cls(name, home, home.cell_contents)
        except ValueError:
            return cls(name, home, _UNSET)

    def holds(self) -> bool:
        value = VariableBinding.now(self.name, self.home).value
        return value is self.value or (
            is_constant(value) and is_constant(self.value) and label(value) == label(self.value)
        )
