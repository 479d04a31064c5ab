"""`declop.into`: a call whose result goes into tensors that the caller has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from ._dispatch import aliasing, result_buffers
from ._dispatch.operator import Operator
from ._errors import ArgumentError
from ._functions import current_operator
from ._lower.signature import tensors_in
from ._markers import WithResiduals
from ._meta import HasForward, P, R
from ._op import Op
from ._torch import autograd, guards, memory, transforms
from ._types import tree
from ._types.kind import Mismatch, describe


@overload
def into(buffer: R, op: HasForward[P, WithResiduals[R, object]], /) -> Callable[P, R]: ...
@overload
def into(buffer: R, op: HasForward[P, R], /) -> Callable[P, R]: ...
def into(buffer: Any, op: Any, /) -> Callable[..., object]:
    """A function that calls an op, leaves the result in `buffer`, and returns `buffer`.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    >>> buffer = torch.empty(2)
    >>> declop.into(buffer, Double())(torch.ones(2)) is buffer
    True
    >>> buffer
    tensor([2., 2.])

    A kernel that takes `out` fills the buffer itself. The result is copied, as by `buffer.copy_(op(x, weight))`, if
    another kernel runs, if a gradient is recorded, or if the buffer has other strides than the op's fake gives.

    Args:
        buffer: A tensor, or tensors in the structure of the result. Each must have the shape, dtype and device of its
            part of the result, and may not overlap an argument.
        op: An instance of an op.
    """
    if not issubclass(type(op), Op):
        raise ArgumentError(
            f"into takes a buffer and an instance of an op, as in into(buffer, MyOp()), but got {op!r}."
        )

    def call(*args: object, **kwargs: object) -> Any:
        if torch.compiler.is_dynamo_compiling():
            result = op(*args, **kwargs)
        else:
            result = _call_eagerly(buffer, op, args, kwargs)
            if result is buffer and isinstance(buffer, Tensor):
                autograd.bump_versions((buffer,))
                return buffer
        pairs = _pairs(type(op).__name__, "the buffer", buffer, result)
        for tensor, value in pairs:  # Only now that all are known to fit.
            tensor.copy_(value)  # If the kernel has filled it, this only counts the write.
        return buffer

    return call


def _call_eagerly(buffer: object, op: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    operator = current_operator(op)
    own = _tensors_of(operator, buffer)
    tensors = own.copy()
    for value in (*args, *kwargs.values()):
        tensors += [value] if isinstance(value, Tensor) else tensors_in(tree.leaves(value))
    storages = [memory.storage_identity(tensor) for tensor in tensors] if all(map(guards.is_plain, tensors)) else []
    is_apart = bool(storages) and all(storages.count(each) == 1 for each in storages[: len(own)])
    if not is_apart and (found := aliasing.find_overlap(tensors, [at < len(own) for at in range(len(tensors))])):
        other = "another of its own tensors" if found[1] < len(own) else "an argument"
        raise ArgumentError(f"into: the buffer for {operator.title} overlaps {other}.\nPass memory of its own.")
    records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if records or not storages or transforms.active() or guards.is_watched() or not all(map(_may_be_filled, own)):
        return op(*args, **kwargs)
    return result_buffers.call_offering(operator, own, op, args, kwargs)


def _may_be_filled(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_writable = torch.is_inference_mode_enabled() or not tensor.is_inference()
    return tensor.layout is torch.strided and is_writable and not (is_lazy or tensor.is_nested)


def _tensors_of(operator: Operator, buffer: object) -> list[Tensor]:
    """In the order of the op's returns."""
    kind = operator.definition.result
    if isinstance(buffer, Tensor) and operator.signature.result.is_plain:
        return [buffer]
    if not result_buffers.can_be_filled(kind):
        raise ArgumentError(f"into: {operator.title} returns {kind.label}, but only new tensors can go into a buffer.")
    try:
        return tensors_in(kind.flatten(buffer))
    except Mismatch as error:
        raise ArgumentError(
            f"into: the buffer does not have the type that {operator.title} returns: {error}."
        ) from None


def _pairs(title: str, path: str, buffer: Any, result: Any) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of the buffer, with the one that it is to hold. Dynamo traces this."""
    if isinstance(buffer, Tensor) and isinstance(result, Tensor):
        if buffer.shape == result.shape and buffer.dtype == result.dtype and buffer.device == result.device:
            return [(buffer, result)]
    elif buffer is None and result is None:
        return []
    else:
        own, theirs = tree.children(buffer), tree.children(result)
        if own is not None and theirs is not None and set(own) == set(theirs):
            return [pair for key in own for pair in _pairs(title, f"{path}[{key!r}]", own[key], theirs[key])]
    raise ArgumentError(f"into: {path} must be {_show(result)}, as {title} returns, but is {_show(buffer)}.")


def _show(value: object) -> str:
    return f"{value.dtype}{list(value.shape)} on {value.device}" if isinstance(value, Tensor) else describe(value)
