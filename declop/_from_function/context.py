"""The stand-in for a Function's `ctx`, and how its contents travel from `forward` to `backward`.

They travel as the op's residuals, which have the same type whatever a call puts on `ctx`: a list of tensors and a list
of ints. The first int names a `Layout`, which says where each of the others belongs. It is a hash of that layout, so
a graph that is cached or exported means the same in another process.

Only a Function that needs it gets a third, `Opaque` residual for other objects, since no tracer can look into that.
"""

from __future__ import annotations

import enum
import hashlib
import struct
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._markers import Opaque
from .._torch import writes

Residuals: TypeAlias = tuple[Any, ...]
WITHOUT_OBJECTS: Any = tuple[list[Tensor], list[int]]
WITH_OBJECTS: Any = tuple[list[Tensor], list[int], Opaque[object]]
Place: TypeAlias = tuple[Any, ...]
"""Where a value is found again: a word such as "argument", "tensor" or "int", and the details for that word."""

_CONSTANTS = (type(None), bool, str, bytes, enum.Enum, type(...), torch.dtype, torch.device, torch.layout)
_CONSTANTS += (torch.memory_format,)  # type: ignore[assignment]
_FLOAT, _HALVES = struct.Struct("d"), struct.Struct("II")


def tensors_of(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A value with no tensors in it keeps its identity."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple) and tensors_of(value):
        return type(value)(map_tensors(function, item) for item in value)
    return value


class Context:
    """What the Function sets on it goes into its `__dict__`. The rest is named as on torch's own."""

    __slots__ = (
        *("__dict__", "needs_input_grad", "to_save", "saved_for_forward"),
        *("dirty_tensors", "non_differentiable", "materialize_grads"),
    )

    def __init__(self, needs_input_grad: Sequence[bool | None]) -> None:
        self.needs_input_grad = tuple(map(bool, needs_input_grad))
        self.to_save: Sequence[Tensor | None] = ()
        self.saved_for_forward: Sequence[Tensor | None] = ()
        self.dirty_tensors: Sequence[Tensor] = ()
        self.non_differentiable: Sequence[Tensor] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def maybe_clear_saved_tensors(self) -> None:
        """The op's node owns the tensors, and frees them."""

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


class Layout(NamedTuple):
    """The contents of a `ctx` without their tensors and numbers."""

    needs: tuple[bool | None, ...]
    """For each argument, whether it needs a gradient. None if it is no tensor."""
    materialize_grads: bool
    contents: Place
    """Of the attributes, the saved tensors, and the shape, dtype and device of each result that has no gradient."""
    copied: tuple[str, ...]
    """The attributes that hold the op's copy of a container that the caller passed."""
    repeated: tuple[tuple[int, int], ...]
    """Each position of a result that is returned again later, with the last position of that tensor."""


_layouts: dict[int, Layout] = {}
_numbers: dict[Layout, int] = {}


def number_of(layout: Layout) -> int:
    if layout not in _numbers:
        number = int.from_bytes(hashlib.sha256(repr(layout).encode()).digest()[:6], "big")
        while _layouts.setdefault(number, layout) != layout:  # Two classes may print alike.
            number += 1
        _numbers[layout] = number
    return _numbers[layout]


def layout_of(residuals: Residuals) -> Layout:
    return _layouts[int(residuals[1][0])]


class CannotCarry(Exception):
    """Says what the value is. Whoever catches it adds the names of the Function and the attribute."""


class Packer:
    """Takes values apart into tensors, ints and a `Place`."""

    def __init__(self, own: Sequence[Tensor], flags: Callable[[Tensor], bool], keeps_objects: bool) -> None:
        self.own, self.flags = own, flags
        """The tensors among the arguments; and whether `backward` must find that a tensor requires a gradient."""
        self.known: dict[int, Place] = {}
        """By id, the arguments and results that the rule gets anyway."""
        self.tensors: list[Tensor] = []
        self.ints: list[Any] = []
        self.objects: list[object] | None = [] if keeps_objects else None
        self._indices: dict[int, int] = {}

    def residuals(self, layout: Layout) -> Residuals:
        objects = () if self.objects is None else (self.objects,)
        return self.tensors, [number_of(layout), *self.ints], *objects

    def keep_arguments(self, arguments: Sequence[object]) -> None:
        """A kept graph leads to the very tensors that `forward` got, but `backward` may get aliases or copies."""
        for index, value in enumerate(arguments):
            if isinstance(value, Tensor) and self.known.get(id(value)) == ("argument", index):
                self.known[id(value)] = self._object(value, "")

    def pack_attribute(self, value: object) -> Place:
        """Where objects are kept anyway, so are numbers, which may then depend on data even in a graph."""
        if self.objects is None or tensors_of(value):
            return self.pack(value)
        return self._object(value, "")

    def pack(self, value: Any, depth: int = 0) -> Place:
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, Tensor):
            return "flagged" if self.flags(value) else "as it is", self._tensor(value)
        if isinstance(value, (*_CONSTANTS, torch.SymBool)):
            value = bool(value) if kind is torch.SymBool else value
            return "constant", type(value), value
        if kind in (int, torch.SymInt):
            if kind is int and abs(value) >= 2**62:
                return "constant", int, value
            self.ints.append(value)
            return ("int",)
        if kind in (float, torch.SymFloat):
            # As ints, they are constants in a double backward, as they are for the Function.
            self.ints += _HALVES.unpack(_FLOAT.pack(float(value)))
            return ("float",)
        if id(value) in self.known:
            return self.known[id(value)]
        if (parts := _parts(value)) is not None and depth < 32:
            return "container", kind, *(self.pack(part, depth + 1) for part in parts)
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufc":
            return "numpy scalar", kind, self.pack(value.item())
        if numpy and kind is numpy.ndarray and value.dtype.kind in "biufc":
            return "array", self._tensor(torch.from_numpy(value.copy(order="K")))
        if _is_global(value):
            return "constant", kind, value
        return self._object(value, f"an object of the type {kind.__qualname__}")

    def _object(self, value: object, description: str) -> Place:
        if self.objects is None:
            raise CannotCarry(description)
        self.objects.append(value)
        return "object", len(self.objects) - 1

    def _tensor(self, tensor: Tensor) -> Place:
        is_tracked = tensor.requires_grad and (writes.base_of(tensor) is tensor or tensor.grad_fn is not None)
        if is_tracked and not any(tensor is other for other in self.own):
            return self._object(tensor, "a tensor that autograd follows, but that is no argument")
        if id(tensor) in self.known:
            return self.known[id(tensor)]
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return "tensor", self._indices[id(tensor)]


def _is_global(value: object) -> bool:
    """Whether this is a module, or a function or class that one holds. There are only so many of those."""
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    if isinstance(value, type | types.FunctionType):
        return "<" not in value.__qualname__
    return isinstance(value, types.ModuleType)


def _parts(value: Any) -> Sequence[object] | None:
    kind = type(value)
    if kind in (tuple, list, set, frozenset, torch.Size) or (_is_named_tuple(kind) and _is_global(kind)):
        return list(value)
    if kind in (slice, range):
        return value.start, value.stop, value.step
    if kind is complex:
        return value.real, value.imag
    return list(value.items()) if kind is dict else None


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def unpack(residuals: Residuals, arguments: Sequence[object], results: Sequence[object]) -> Any:
    """The values that were packed as the layout's `contents`."""
    ints: Iterator[int] = iter(residuals[1][1:])
    sources = {"tensor": residuals[0], "object": residuals[-1], "argument": arguments, "result": results}

    def at(place: Place) -> Any:
        match place:
            case ("tensor" | "object" | "argument" | "result" as source, index):
                return sources[source][index]
            case ("as it is", inner):
                return at(inner)
            case ("flagged", inner):
                tensor = at(inner)
                return tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            case ("constant", _, value):
                return value
            case ("int",):
                return next(ints)
            case ("float",):
                return _FLOAT.unpack(_HALVES.pack(int(next(ints)), int(next(ints))))[0]
            case ("numpy scalar", kind, inner):
                return kind(at(inner))
            case ("array", inner):
                return at(inner).detach().numpy().copy()  # `backward` may write to it, and may run again.
        _, kind, *parts = place
        values = list(map(at, parts))
        return kind(*values) if kind in (slice, range, complex) or _is_named_tuple(kind) else kind(values)

    return at(layout_of(residuals).contents)
