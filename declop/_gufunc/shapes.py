"""The shapes of one call: whether its arguments fit the signature, and what its results must then be."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._errors import ArgumentError, ContractError
from .._lower.signature import Binding, Flat
from . import signature
from .signature import CoreSignature, Operand

Shape: TypeAlias = Sequence[Any]
"""Of ints, or of symbolic sizes."""

_REMEMBERED = 256


class CallShapes(NamedTuple):
    leading: tuple[Any, ...]
    """The leading dimensions of all arguments, broadcast together."""
    sizes: dict[str, Any]
    """Of the named core dimensions."""

    def of_result(self, operand: Operand) -> list[Any] | None:
        """None for each dimension that no argument has; and for the whole, if the signature leaves the tensor out."""
        if operand.dims is None:
            return None
        return [*self.leading, *(self.sizes.get(dim) if isinstance(dim, str) else dim for dim in operand.dims)]

    def fits_result(self, operand: Operand, shape: Shape) -> bool:
        expected = self.of_result(operand)
        if expected is None:
            expected = [*self.leading, *(None for _ in shape[len(self.leading) :])]
        return len(shape) == len(expected) and not any(e is not None and holds(e != n) for e, n in zip(expected, shape))


def holds(condition: Any) -> bool:
    """False where that depends on data. The call is checked again when the graph runs it."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def split(shape: Shape, operand: Operand) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Its leading and its core dimensions."""
    count = len(shape) - len(operand.dims or ())
    return tuple(shape[:count]), tuple(shape[count:])


def shape_of(value: Any) -> Shape | None:
    """None for an optional tensor that is absent, and for a strided nested tensor, which has no shape."""
    if value is None or (isinstance(value, Tensor) and value.is_nested and value.layout is torch.strided):
        return None
    shape: Shape = value.shape
    return shape


def check(operator: Operator, flat: Flat) -> CallShapes:
    """Raises unless the arguments fit. In place of a tensor, `flat` may hold anything that has a shape."""
    core = signature.of(operator)
    return fit(core, [shape_of(flat[operand.position]) for operand in core.arguments])


def fit(core: CoreSignature, shapes: Sequence[Shape | None]) -> CallShapes:
    """Given a shape for each tensor argument. A call is checked at each dispatch key, so the answers are remembered."""
    key = tuple(shapes)
    try:
        found: CallShapes | None = core.known.get(key)
    except TypeError:  # a symbolic size has no hash
        return _fit(core, shapes)
    if found is None:
        if len(core.known) >= _REMEMBERED:
            core.known.clear()
        found = core.known[key] = _fit(core, shapes)
    return found


def _fit(core: CoreSignature, shapes: Sequence[Shape | None]) -> CallShapes:
    given = {operand: shape for operand, shape in zip(core.arguments, shapes) if shape is not None}
    leading: tuple[Any, ...] = ()
    sizes: dict[str, Any] = {}

    def refuse(operand: Operand, problem: str, remedy: str) -> ArgumentError:
        entry = f"({','.join(map(str, operand.dims or ()))})"
        return ArgumentError(
            f"{core.title}: {operand.name} has the shape {tuple(given[operand])}, which does not fit {entry} in "
            f"gufunc={core.text!r}: {problem}.\n{remedy}."
        )

    for index, (operand, shape) in enumerate(given.items()):
        dims = operand.dims or ()
        if len(shape) < len(dims):
            raise refuse(operand, "it has too few dimensions", f"Pass a tensor with at least {len(dims)}")
        own, inner = split(shape, operand)
        for dim, size in zip(dims, inner):
            expected = sizes.setdefault(dim, size) if isinstance(dim, str) else dim
            if expected is not size and holds(expected != size):
                source = next(other.name for other in given if dim in (other.dims or ()))
                problem = f"{dim} is {expected} in {source}" if isinstance(dim, str) else f"that size is fixed at {dim}"
                raise refuse(
                    operand, f"{problem}, but is {size} here", "Core dimensions do not broadcast: make them equal"
                )
        joined = _broadcast(leading, own)
        if joined is None:
            earlier = " and ".join(other.name for other in list(given)[:index])
            problem = f"its leading dimensions {own} do not broadcast with {leading}, from {earlier}"
            raise refuse(operand, problem, "Make each pair of sizes equal, or one of them 1")
        leading = joined
    for operand in filter(given.__contains__, core.written):
        own = split(given[operand], operand)[0]
        if len(own) != len(leading) or any(holds(mine != size) for mine, size in zip(own, leading)):
            problem = "it is written to, so it cannot be broadcast"
            raise refuse(operand, problem, f"Give it the leading dimensions {leading}")
    return CallShapes(leading, sizes)


def _broadcast(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if len(first) < len(second):
        first, second = second, first
    joined = list(first)
    for dim, size in enumerate(second, len(first) - len(second)):
        if holds(joined[dim] == 1):
            joined[dim] = size
        elif not holds(size == 1) and holds(size != joined[dim]):
            return None
    return tuple(joined)


def check_results(core: CoreSignature, shapes: CallShapes, operands: Sequence[Operand], returns: Flat) -> None:
    """Where declop relies on the promise to broadcast, a result that shows it to be broken must not pass."""
    for operand in operands:
        shape = shape_of(returns[operand.position])
        if shape is not None and not shapes.fits_result(operand, shape):
            expected = [*shapes.leading, "..."] if operand.dims is None else shapes.of_result(operand) or []
            sizes = ", ".join("?" if size is None else str(size) for size in expected)
            raise ContractError(
                f"{core.title} returned {operand.name} with the shape {list(shape)}, but gufunc={core.text!r} promises "
                f"[{sizes}].\nMake its kernels broadcast the leading dimensions {shapes.leading}, or correct gufunc=."
            )


def checking(operator: Operator, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For generated code, whose kernels take the op, `needs` if `forward` does, and then the arguments."""
    core = signature.of(operator)
    first = 2 if operator.definition.forward.takes_needs else 1
    getters = [
        _getter(argument, index, argument.slots.index(operand.position))
        for index, argument in enumerate(operator.signature.arguments, first)
        for operand in core.arguments
        if operand.position in argument.slots
    ]

    def checked(*args: Any, **kwargs: Any) -> Any:
        fit(core, [None if (tensor := get(args, kwargs)) is None else tensor.shape for get in getters])
        return kernel(*args, **kwargs)

    return checked


def _getter(argument: Binding, index: int, column: int) -> Callable[[Any, Any], Tensor | None]:
    """From the arguments and keywords of a call to one tensor in them."""
    name, by_keyword = argument.parameter.name, argument.parameter.by_keyword
    if len(argument.slots) == 1 and argument.parameter.kind.exact is Tensor and not by_keyword:
        return lambda args, kwargs: args[index]
    return lambda args, kwargs: argument.flatten(kwargs[name] if by_keyword else args[index])[column]


def promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    """Unlike `torch.result_type`, this does not depend on which tensors have leading dimensions."""
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
