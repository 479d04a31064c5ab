"""Refusing writes that a `View` result would miss, because it had to be copied.

The tangent of a true view must be a view of its base's tangent, and an op's derivative may say otherwise. So in forward
mode the result is copied, and a later write to it or to the argument would not show in the other. Reverse mode refuses
such a write at once. Forward mode has no hook for that, so the version counters are compared when it ends.

`functionalize` takes a view again after each write, by view ops that would bypass the op's derivative. So with
gradients the result is copied there too, and both tensors are frozen.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .._dispatch import shared_results
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat
from .._torch import autograd, patches, transforms, writes

_watched: list[tuple[Operator, Callable[[], bool]]] = []
"""Each function tells whether one tensor has been written since the call. A process has one dual level at most."""


def copy(operator: Operator, flat: Flat, view: Tensor) -> Tensor:
    """A copy of a `View` result of a call with these arguments."""
    copied = view.clone()
    tensors = [copied, *shared_results.sources(operator, flat, view)[:1]]
    if autograd.in_dual_level():
        patches.follow_dual_levels(_refuse_writes)
        _watched.extend((operator, writes.watch(tensor)) for tensor in tensors)
    for tensor in tensors:
        transforms.freeze(tensor)
    return copied


def _refuse_writes() -> None:
    written = [operator for operator, was_written in _watched if was_written()]
    _watched.clear()
    if written:
        raise ContractError(
            f"A View result of {written[0].title}, or the argument that it is a view of, was written in place in "
            "forward mode. There that result is a copy, so the other tensor has missed the write.\n"
            "Write to a clone, or use the op that returns a new tensor, such as `mul` for `mul_`."
        )
