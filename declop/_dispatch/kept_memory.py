"""An `Opaque` residual that holds the memory of a result or an argument, as a solver's solution object may.

Autograd does not know of that memory. So a later write, by the caller or by a compiler that reuses a buffer, would
change the gradient unnoticed. The caller therefore gets a copy of such a result. For an argument it is too late to give
the object a copy, so the backward pass raises if that has changed, as it would for a saved tensor.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import guards, keys, memory, tracing
from .._types import kept_objects
from . import synchronization
from .operator import Operator

_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType, str, int, float, complex)


class _Extent(NamedTuple):
    """The addresses between which the elements of a tensor or an array lie."""

    start: int
    end: int

    @classmethod
    def of(cls, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> _Extent:
        if 0 in shape:
            return cls(0, 0)
        reaches = [(size - 1) * step for size, step in zip(shape, strides)]
        return cls(address + sum(min(n, 0) for n in reaches), address + sum(max(n, 0) for n in reaches) + itemsize)

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> Iterator[_Extent]:
        """One for each inner tensor of a wrapper."""
        for part in filter(guards.is_plain, memory.parts(tensor)):
            if part.layout is torch.strided and not (part.is_nested or part.is_meta):
                itemsize = part.element_size()
                yield cls.of(part.data_ptr(), part.shape, [step * itemsize for step in part.stride()], itemsize)

    def meets(self, others: Sequence[_Extent]) -> bool:
        return any(self.start < end and start < self.end for start, end in others)


def _held_by(objects: list[Any]) -> Iterator[_Extent]:
    """Of the tensors and NumPy arrays that the garbage collector can reach from these, without passing a global."""
    seen = set[int]()
    for part in objects:
        cls = type(part)
        if issubclass(cls, _NOT_ENTERED) or id(part) in seen:
            continue
        seen.add(id(part))
        if issubclass(cls, Tensor):
            yield from _Extent.of_tensor(part)
        elif hasattr(cls, "__array_interface__") and hasattr(cls, "strides"):
            yield _Extent.of(part.__array_interface__["data"][0], part.shape, part.strides, part.itemsize)
        elif cls is types.FunctionType:
            objects += part.__closure__, part.__defaults__, part.__kwdefaults__
        else:
            objects += gc.get_referents(part)


def _is_held(tensor: Tensor, held: Sequence[_Extent]) -> bool:
    return any(extent.meets(held) for extent in _Extent.of_tensor(tensor))


def protect(operator: Operator, returns: Flat, flat: Flat, is_eager: bool) -> Flat:
    """The returns, with no result in the memory of an object. Only eager code counts all its writes."""
    signature = operator.signature
    handles = pick(returns, signature.handles)
    if tracing.has_no_data([*tensors_in(flat), *handles]):
        return returns
    owners = [owner for handle in handles for owner in kept_objects.owners(handle) if owner is not None]
    held = list(_held_by([owner.kept for owner in owners]))
    for index, slot in enumerate(signature.slots):
        for argument in pick(flat, [index]):
            if _is_held(argument, held):
                is_counted = is_eager and index in signature.read_only and not argument.is_inference()
                check = _Unchanged(operator, slot.name, argument, is_counted)
                for owner in owners:
                    owner.checks += (check,)
    new = [at for at in range(len(returns)) if at not in signature.handles and at not in signature.views]
    return map_slots(lambda tensor: tensor.clone() if _is_held(tensor, held) else tensor, returns, new)


class _Unchanged:
    """Raises if an argument has changed. That shows in its version counter, or else only in its values."""

    def __init__(self, operator: Operator, name: str, argument: Tensor, is_counted: bool) -> None:
        self.operator, self.name = operator, name
        with keys.as_kernel():  # so that the detached tensor shares the version counter
            self.argument = argument.detach()
        self.before = tracing.version_of(self.argument) if is_counted else self.argument.clone()

    def __call__(self) -> None:
        now, before = self.argument, self.before
        if isinstance(before, int):
            has_changed: Tensor | bool = tracing.version_of(now) != before
        else:
            with tracing.real_tensors():
                has_changed = ((now != before) & ~(now.isnan() & before.isnan())).any()
        error = ContractError(
            f"{self.operator.title} keeps the memory of its argument {self.name} in an Opaque residual, but that was "
            "overwritten after the call, by an in-place operation or by compiled code that reused it.\n"
            f"Give the object a copy of {self.name}, or name {self.name} in backward."
        )
        synchronization.raise_if(self.operator, has_changed, error)
