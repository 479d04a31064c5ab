"""Values that come from one place, with derivatives that come from another.

This is how a backward kernel supplies first derivatives while `forward` supplies higher ones. It is like the trick
`f(x) + (values - f(x)).detach()`, except that `f` runs only when a derivative is really taken, so it may even be a
function that raises. Under `torch.func` that takes a node at each level, so the code recurses through the transforms.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._errors import MissingRuleError
from .._torch import autograd, transforms
from . import deferred
from .function import AutogradFunction, Gradients, TensorFunction, vjp


@functools.cache
def _function() -> AutogradFunction:
    return AutogradFunction("DeclopAttachedDerivative")


def attach_derivative(
    values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`values`, with every derivative of `function(*tensors)`, at every level."""
    if any(map(transforms.is_legacy_batched, (*values, *tensors))):
        return _legacy_batched(values, function, tensors)
    if not transforms.active():
        live = [transforms.unwrap_if_dead(tensor) for tensor in tensors]
        # torch cannot give a batched tangent to a conjugate view.
        return _attach_at_this_level([value.detach().resolve_conj().resolve_neg() for value in values], function, live)
    level = transforms.TransformLevel()
    if level.kind == "Vmap":
        return _batched(level, values, function, tensors)
    tensors = [level.lift(tensor) for tensor in tensors]
    inner_values, inner_tensors = ([level.unwrap(level.lift(t)) for t in group] for group in (values, tensors))
    with level.lowered():
        inner = attach_derivative(inner_values, function, inner_tensors)
    wrapped = [level.wrap(value) for value in inner]
    return wrapped if level.kind == "Functionalize" else _attach_at_this_level(wrapped, function, tensors)


def _batched(
    level: transforms.TransformLevel, values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    inner, dims = zip(*map(level.unbatch, tensors))
    unbatched, size = [level.unbatch(value) for value in values], level.batch_size
    is_batched = any(dim is not None for dim in dims)

    def batched(*given: Tensor) -> Sequence[Tensor]:
        if not is_batched:
            return [to_front(output, None, size) for output in function(*given)]
        outputs: Sequence[Tensor] = torch.vmap(lambda *sample: list(function(*sample)), in_dims=dims)(*given)
        return outputs

    with level.lowered():
        if not is_batched and all(dim is None for _, dim in unbatched):
            return attach_derivative(values, function, inner)
        attached = attach_derivative([to_front(value, dim, size) for value, dim in unbatched], batched, inner)
    return [level.batch(value) for value in attached]


def _legacy_batched(values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Autograd follows the tensors inside those of `is_grads_batched`."""
    level = transforms.LegacyVmapLevel()
    inner, unbatched = ([level.unbatch(tensor) for tensor in group] for group in (tensors, values))
    size = next(len(tensor) for tensor, dim in inner + unbatched if dim is not None)
    dims = [dim for _, dim in inner]

    def looped(*given: Tensor) -> Sequence[Tensor]:
        samples = [function(*(t if dim is None else t[index] for t, dim in zip(given, dims))) for index in range(size)]
        return [torch.stack(outputs) for outputs in zip(*samples)]

    attached = attach_derivative(
        [to_front(value, dim, size) for value, dim in unbatched], looped, [tensor for tensor, _ in inner]
    )
    return [level.batch(value) for value in attached]


def to_front(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """The tensor with its batch dimension first. One that has none is repeated."""
    return tensor.expand(size, *tensor.shape).contiguous() if dim is None else tensor.movedim(dim, 0) if dim else tensor


def _attach_at_this_level(
    values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    wanted = [tensor.requires_grad for tensor in tensors]

    def backward(saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        present = [grad for grad in grads if grad is not None]
        if not present:
            return [None] * len(wanted)
        try:
            return vjp(function, saved, wanted, grads)
        except MissingRuleError as error:
            if not deferred.can_wait(present):
                raise
            zero = deferred.zero_or_raise(present, error)
            return [deferred.plus(torch.zeros_like(t), zero) if want else None for t, want in zip(saved, wanted)]

    def jvp(tangents: Gradients) -> Gradients:
        found = [autograd.unpack_dual(output)[1] for output in function(*tensors)]
        return [None if tangent is None else tangent.clone() for tangent in found]

    return _function().attach(tensors, values, tensors, backward, jvp)


def raise_on_derivative(
    values: Sequence[Tensor], error: Callable[[], Exception], anchors: Sequence[Tensor]
) -> list[Tensor]:
    """`values`, which keep their derivatives, except that taking one with respect to an anchor raises."""
    if not anchors or not values:
        return list(values)
    (zero,) = attach_derivative([values[0].new_zeros(()).real], refusing(error), anchors)
    return [deferred.plus(value, zero) for value in values]


def refusing(error: Callable[[], Exception]) -> TensorFunction:
    def refuse(*tensors: Tensor) -> Sequence[Tensor]:
        raise error()

    return refuse
