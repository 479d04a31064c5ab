"""The inputs and outputs of a call as dicts, under names that a report can quote, such as `xs[1]` or `result.mask`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._lower.signature import Flat, Signature
from .._types.kind import Column

Inputs: TypeAlias = dict[str, Tensor]
"""The tensors that go into a call, in the order of `tensors_in`."""
Outputs: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[Inputs], Outputs]


def entries(name: str, slot: Any) -> list[tuple[str, Any]]:
    if isinstance(slot, list | tuple):
        return [(f"{name}[{index}]", item) for index, item in enumerate(slot)]
    return [(name, slot)]


def arguments(signature: Signature, flat: Flat, only: Iterable[int] | None = None) -> Inputs:
    """The tensors in the slots at these positions."""
    positions = range(len(flat)) if only is None else only
    found = (entry for index in positions for entry in entries(signature.slots[index].name, flat[index]))
    return {name: value for name, value in found if isinstance(value, Tensor)}


def after_call(name: str) -> str:
    return f"{name} after the call"


def written(signature: Signature, flat: Flat) -> Outputs:
    return {after_call(name): tensor for name, tensor in arguments(signature, flat, signature.updated).items()}


def columns(title: str, kinds: Sequence[Column], slots: Sequence[Any]) -> Iterator[tuple[str, Column, Any]]:
    for column, slot in zip(kinds, slots):
        suffix = column.suffix.removeprefix("_")
        name = f"{title}[{suffix}]" if suffix.isdigit() else f"{title}.{suffix}" if suffix else title
        if not column.mutable:  # that is an argument, and has a name already
            yield from ((label, column, value) for label, value in entries(name, slot))


def returned(signature: Signature, returns: Flat, residuals: bool = True) -> Outputs:
    count = len(signature.result.columns)
    found = list(columns("result", signature.result.kind.columns, signature.result.slots(returns[:count])))
    if residuals and signature.residuals is not None:
        found += columns("residuals", signature.residuals.kind.columns, signature.residuals.slots(returns[count:]))
    return {name: value for name, column, value in found if not column.is_handle}
