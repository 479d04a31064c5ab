"""Values that come from one place, with derivatives that come from another.

This is how a backward kernel supplies first derivatives while `forward` supplies higher ones. It is like the trick
`f(x) + (values - f(x)).detach()`, except that `f` runs only when a derivative is really taken, so it may even be a
function that raises. Under `torch.func` that takes a node at each level, so the code recurses through the transforms.

Values that are linear in some of the tensors can come with a `LinearMap`. That gives most derivatives without `f`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._errors import MissingRuleError
from .._lower.signature import tensors_in
from .._torch import autograd, transforms
from . import deferred
from .call_record import TensorMeta
from .function import AutogradFunction, Gradients, TensorFunction, vjp, with_room_for_tangent

_Dims: TypeAlias = Sequence[int | None]


class LinearMap(NamedTuple):
    """Values that are linear in the first `inputs` tensors, and depend on the next `parameters` in any way.

    Further tensors only help to compute the values. What this cannot give is the tangent along a parameter.
    """

    inputs: int
    parameters: int
    apply: TensorFunction
    """The values, from the tensors."""
    paired: TensorFunction
    """From the tensors, and then a cotangent for each value, to terms whose real parts add up to the inner product of
    the values with the cotangents. It goes through the transposed map, so it does not need the values' derivative."""

    def vjp(self, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor]) -> Gradients:
        if any(map(transforms.is_legacy_batched, cotangents)):  # autograd cannot run on these
            level = transforms.LegacyVmapLevel()
            inner, dims = zip(*map(level.unbatch, cotangents))
            size = next(len(tensor) for tensor, dim in zip(inner, dims) if dim is not None)
            rows = [self.vjp(tensors, wanted, sample) for sample in _samples(inner, dims, size)]
            return [
                None if column[0] is None else level.batch(torch.stack(tensors_in(column))) for column in zip(*rows)
            ]

        def total(*given: Tensor) -> list[Tensor]:
            terms = [term.sum().real for term in self.paired(*given, *cotangents)]
            return [functools.reduce(torch.add, terms).to(one.device, one.dtype)]

        one = torch.ones((), dtype=tensors[0].dtype.to_real(), device=tensors[0].device)
        wanted = [want and index < self.inputs + self.parameters for index, want in enumerate(wanted)]
        return vjp(total, tensors, wanted, [one]) if any(wanted) else [None for _ in wanted]

    def jvp(self, tensors: Sequence[Tensor], tangents: Gradients) -> Sequence[Tensor]:
        primals = [autograd.unpack_dual(tensor)[0] for tensor in tensors]
        inputs = [torch.zeros_like(p) if t is None else t for p, t in zip(primals[: self.inputs], tangents)]
        return self.apply(*inputs, *primals[self.inputs :])

    def has_jvp_for(self, tangents: Gradients) -> bool:
        return all(tangent is None for tangent in tangents[self.inputs : self.inputs + self.parameters])

    def batched(self, over: Callable[[TensorFunction, _Dims], TensorFunction], dims: _Dims, count: int) -> LinearMap:
        """For `count` batched values. `over` batches a function, given the batch dimension of each argument."""
        return self._replace(
            apply=over(self.apply, dims), paired=over(self.paired, (*dims, *(0 for _ in range(count))))
        )


@functools.cache
def _function() -> AutogradFunction:
    return AutogradFunction("DeclopAttachedDerivative")


def attach_derivative(
    values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor], linear: LinearMap | None = None
) -> Sequence[Tensor]:
    """`values`, with every derivative of `function(*tensors)`, at every level."""
    if any(map(transforms.is_legacy_batched, (*values, *tensors))):
        return _legacy_batched(values, function, tensors, linear)
    if not transforms.active():
        values = list(map(with_room_for_tangent, values)) if autograd.in_dual_level() else values
        live = [transforms.unwrap_if_dead(tensor) for tensor in tensors]
        # torch cannot give a batched tangent to a conjugate view.
        resolved = [value.detach().resolve_conj().resolve_neg() for value in values]
        return _attach_at_this_level(resolved, function, live, linear)
    level = transforms.TransformLevel()
    if level.kind == "Vmap":
        return _batched(level, values, function, tensors, linear)
    tensors = [level.lift(tensor) for tensor in tensors]
    inner_values, inner_tensors = ([level.unwrap(level.lift(t)) for t in group] for group in (values, tensors))
    with level.lowered():
        inner = attach_derivative(inner_values, function, inner_tensors, linear)
    wrapped = [level.wrap(value) for value in inner]
    return wrapped if level.kind == "Functionalize" else _attach_at_this_level(wrapped, function, tensors, linear)


def _batched(
    level: transforms.TransformLevel,
    values: Sequence[Tensor],
    function: TensorFunction,
    tensors: Sequence[Tensor],
    linear: LinearMap | None,
) -> Sequence[Tensor]:
    inner, dims = zip(*map(level.unbatch, tensors))
    unbatched, size = [level.unbatch(value) for value in values], level.batch_size

    def over(function: TensorFunction, dims: _Dims) -> TensorFunction:
        if all(dim is None for dim in dims):
            return lambda *given: [to_front(output, None, size) for output in function(*given)]
        return lambda *given: torch.vmap(lambda *sample: list(function(*sample)), in_dims=tuple(dims))(*given)

    with level.lowered():
        if all(dim is None for dim in dims) and all(dim is None for _, dim in unbatched):
            return attach_derivative(values, function, inner, linear)
        stacked = [to_front(value, dim, size) for value, dim in unbatched]
        linear = linear and linear.batched(over, dims, len(values))
        attached = attach_derivative(stacked, over(function, dims), inner, linear)
    return [level.batch(value) for value in attached]


def _legacy_batched(
    values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor], linear: LinearMap | None
) -> Sequence[Tensor]:
    """Autograd follows the tensors inside those of `is_grads_batched`."""
    level = transforms.LegacyVmapLevel()
    inner, unbatched = ([level.unbatch(tensor) for tensor in group] for group in (tensors, values))
    size = next(len(tensor) for tensor, dim in inner + unbatched if dim is not None)
    dims = [dim for _, dim in inner]

    def over(function: TensorFunction, dims: _Dims) -> TensorFunction:
        def looped(*given: Tensor) -> Sequence[Tensor]:
            samples = [function(*sample) for sample in _samples(given, dims, size)]
            return [torch.stack(outputs) for outputs in zip(*samples)]

        return looped

    stacked = [to_front(value, dim, size) for value, dim in unbatched]
    linear = linear and linear.batched(over, dims, len(values))
    attached = attach_derivative(stacked, over(function, dims), [tensor for tensor, _ in inner], linear)
    return [level.batch(value) for value in attached]


def _samples(tensors: Sequence[Tensor], dims: _Dims, size: int) -> list[list[Tensor]]:
    return [[tensor if dim is None else tensor[index] for tensor, dim in zip(tensors, dims)] for index in range(size)]


def to_front(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """The tensor with its batch dimension first. One that has none is repeated."""
    return tensor.expand(size, *tensor.shape).contiguous() if dim is None else tensor.movedim(dim, 0) if dim else tensor


def _attach_at_this_level(
    values: Sequence[Tensor], function: TensorFunction, tensors: Sequence[Tensor], linear: LinearMap | None
) -> Sequence[Tensor]:
    wanted = [tensor.requires_grad for tensor in tensors]
    metas = [] if linear is None else [TensorMeta.of(value) for value in values]

    def backward(saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        present = [grad for grad in grads if grad is not None]
        if not present:
            return [None] * len(wanted)
        try:
            if linear is not None:
                return linear.vjp(saved, wanted, [meta.zeros() if g is None else g for meta, g in zip(metas, grads)])
            return vjp(function, saved, wanted, grads)
        except MissingRuleError as error:
            if not deferred.can_wait(present):
                raise
            zero = deferred.zero_or_raise(present, error)
            return [deferred.plus(torch.zeros_like(t), zero) if want else None for t, want in zip(saved, wanted)]

    def jvp(tangents: Gradients) -> Gradients:
        if linear is not None and linear.has_jvp_for(tangents):
            return [tangent.clone() for tangent in linear.jvp(tensors, tangents)]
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
