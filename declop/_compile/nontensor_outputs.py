"""Results that compilers cannot take from an op: floats, wrapper subclasses, and under AOTInductor any number.

Beneath autograd, such a call becomes one to `declop::carried`, which runs the op and returns only plain tensors. The
rest of the result is known from the fake, and is put together again around them. The same op serves a call whose
arguments overlap (`overlapping_arguments.py`), and then returns the new values of the written tensors too.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import registry, serialized_call, subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, pick
from .._torch import compilers, library, patches, tracing
from . import overlapping_arguments, recording

_last = threading.local()
"""`result` is what the fake gave last."""


def _is_needed(operator: Operator, is_ahead_of_time: bool) -> bool:
    definition = operator.definition
    is_unsupported = any(
        column.base in ("float", "Scalar")
        or (column.cls and not column.is_python_only_subclass)
        or (is_ahead_of_time and not column.is_tensor)
        for column in operator.signature.returns
    )
    return is_unsupported and not (definition.mutates or definition.is_random or definition.options.effects)


def run(tensors: Sequence[Tensor], sizes: Sequence[int], call: str) -> list[Tensor]:
    return _flatten(_call(tensors, sizes, call))


def fake(tensors: Sequence[Tensor], sizes: Sequence[int], call: str) -> list[Tensor]:
    _last.result = _call(tensors, sizes, call)
    patches.forget_unbacked_ints(_last.result)
    return _flatten(_last.result)


def _serialize(operator: Operator, flat: Flat, *layout: object) -> tuple[list[Tensor], list[torch.SymInt], str]:
    tensors: list[Tensor] = []

    def write(tensor: Tensor) -> object:
        tensors.append(tensor)
        return {"tensor": len(tensors) - 1}

    args, kwargs = operator.signature.unbind(flat)
    return tensors, *serialized_call.dumps([operator.qualname, args, list(kwargs.items()), *layout], Tensor, write)


def _call(tensors: Sequence[Tensor], sizes: Sequence[int], call: str) -> Any:
    qualname, args, kwargs, *layout = serialized_call.loads(call, sizes, tensors.__getitem__)
    overload = library.find(qualname)
    if not layout:
        return overload(*args, **dict(kwargs))
    operator = registry.registrations[qualname].operator
    given = operator.signature.bind(args, dict(kwargs))
    flat = fill(given, overlapping_arguments.copies(tensors, *layout))
    returns, written = operator.call(flat), pick(flat, operator.signature.mutable)
    return (*returns, [tensor.clone(memory_format=torch.contiguous_format) for tensor in written])


def _flatten(result: Any) -> list[Tensor]:
    """There is always a tensor, since compilers cannot keep a call that gives none."""
    return list(_parts(result)) or [torch.empty(0, device="cpu")]


def _parts(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    elif tracing.is_wrapper(value):
        yield from _parts(tracing.inner_tensors(value))
    elif isinstance(value, Tensor):
        yield value
    elif value is not None:  # a kernel cannot tell which ints the tracer does not know
        yield torch.scalar_tensor(value if type(value) is int else 0, dtype=torch.int64, device="cpu")


def _unflatten(value: Any, parts: Iterator[Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_unflatten(item, parts) for item in value])
    if tracing.is_wrapper(value):
        return tracing.map_inner(lambda inner: _unflatten(inner, parts), value)
    if value is None:
        return None
    part = next(parts)
    if isinstance(value, torch.SymInt) and tracing.hint(value) is None:
        return part.item()
    return part if isinstance(value, Tensor) else value


def rules_for(operator: Operator, mode: type) -> list[Callable[[Operator, Any, Flat], Flat | None]]:
    if issubclass(mode, compilers.FunctionalMode) and _is_needed(operator, is_ahead_of_time=True):
        return [_at_functional]
    if tracing.refuses_subclasses(mode) and any(s.column.is_python_only_subclass for s in operator.signature.slots):
        return [lambda operator, _, flat: operator.call(flat)]
    return []


def _at_functional(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    if subclasses.among(flat) or not compilers.may_look_inside_ops():
        return None
    if not _is_needed(operator, compilers.is_aot_inductor()):
        return None
    if recording.may_give_placeholders(operator):
        patches.keep_in_graphs(torch.ops.declop.carried.default)
    with mode:
        parts = torch.ops.declop.carried.default(*_serialize(operator, flat))
        return operator.signature.from_dispatcher(_unflatten(vars(_last).pop("result"), iter(parts)))


def with_overlap(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    """At the functionalizing mode, for an op that writes. `declop::carried` would hide a draw or an effect."""
    if subclasses.among(flat) or operator.definition.is_random or operator.definition.options.effects:
        return None
    layout = overlapping_arguments.layout_of(operator, flat)
    if layout is None:
        return None
    with mode:
        parts = torch.ops.declop.carried.default(*_serialize(operator, flat, layout))
        *returns, new = _unflatten(vars(_last).pop("result"), iter(parts))
        for tensor, value in zip(pick(flat, operator.signature.mutable), new):
            tensor.copy_(value)
    return list(returns)
