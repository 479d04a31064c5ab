"""Recognising a call that a tuning has been asked about before.

Even reading the shapes, dtypes, strides and devices of two tensors in Python takes half as long as a `torch.add`. So a
guard in C++ compares the tensors, and only the other values are compared in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import tensors_in
from .._torch import guards
from .._types.kind import Arity, tupled
from .source import Module

KnownCall: TypeAlias = tuple[Callable[..., bool], str | None, list[Any]]
"""A guard, the name of the tuned kernel, and a list that holds the `ExpectedCall` which came next last time."""
ExpectedCall: TypeAlias = tuple[Hashable, Callable[..., bool], str | None, list[Any]]
"""The values that are no tensors, and then a `KnownCall`."""


def unknown(name: str | None) -> KnownCall:
    """For a call that no guard describes."""
    return guards.never, name, [NOTHING_EXPECTED]


NOTHING_EXPECTED: ExpectedCall = (), guards.never, None, []


class CallSources(NamedTuple):
    tensors: str
    """The arguments of a guard."""
    values: str
    """A hashable value, which is equal only for calls with as many tensors."""
    size: str
    """The size of one tensor, which spreads the guards over keys."""


def sources(operator: Operator, module: Module, slots: Sequence[str], named: Container[int]) -> CallSources:
    """Given the source of each slot. Of those that hold no tensor, only the `named` positions count."""
    values, tensors, sizes = [], [], []
    for index, (slot, source) in enumerate(zip(operator.signature.slots, slots)):
        column = slot.column
        if column.is_tensor and column.arity is Arity.ONE:
            tensors.append(source)
            sizes.append(f"{source}.numel()")
        elif column.is_tensor and column.arity is Arity.MAYBE:
            tensors.append(f"*(() if {source} is None else ({source},))")
            values.append(f"({source} is None)")
        elif column.is_tensor:
            tensors.append(f"*{module.name(tensors_in)}([{source}])")
            values.append(f"{module.name(_sizes)}({source})")
        elif index in named or column.base == "Device":
            values.append(f"{module.name(_hashable)}({source})" if "[]" in column.type else source)
    return CallSources(
        ", ".join(tensors), values[0] if len(values) == 1 else tupled(values), sizes[0] if sizes else "0"
    )


def _sizes(tensors: Sequence[Tensor | None] | None) -> Hashable:
    return tuple([None if tensor is None else tensor.numel() for tensor in tensors or ()])


def _hashable(values: Sequence[Any] | None) -> Hashable:
    return None if values is None else tuple(values)
