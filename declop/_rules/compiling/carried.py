"""Results that compilers cannot take from an op: floats, and wrapper subclasses made from plain tensors.

Beneath autograd, such a call becomes one to `declop::carried`, which runs the op and returns only plain tensors. The
rest of the result is known from the fake, and is put together again around them.
"""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._lower.signature import Flat
from ..._torch import compilers, keys, library, tracing
from .. import subclasses
from ..operator import Operator

_last = threading.local()
"""`result` is what the fake gave last."""


def is_needed(operator: Operator) -> bool:
    definition, returns = operator.definition, operator.signature.returns
    is_odd = any(column.base in ("float", "Scalar") or (column.cls and not column.is_skin) for column in returns)
    return is_odd and not (definition.mutates or definition.draws or definition.options.effects)


@functools.cache
def carrier() -> library.Overload:
    own = library.Library("declop::carried", __file__, 0)
    schema = "declop::carried(Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]"
    overload = own.define(schema, [torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag])

    def fake(tensors: Sequence[Tensor], sizes: Sequence[int], call: str) -> list[Tensor]:
        _last.result = _call(tensors, sizes, call)
        tracing.forget_unknown(_last.result)
        return _taken_apart(_last.result)

    own.implement(keys.DEFAULT, tracing.never_captured(lambda _, *arguments: _taken_apart(_call(*arguments))))
    own.implement_fake(tracing.never_captured(fake))
    vars(carrier)["library"] = own  # the op goes with it
    return overload


def _encode(operator: Operator, flat: Flat) -> tuple[list[Tensor], list[Any], str]:
    tensors: list[Tensor] = []
    sizes: list[Any] = []

    def spell(value: Any) -> object:
        if isinstance(value, Tensor | torch.SymInt):
            found: list[Any] = tensors if isinstance(value, Tensor) else sizes
            found.append(value)
            return {"tensor" if found is tensors else "size": len(found) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if isinstance(value, torch.device | complex):
            return {type(value).__name__: str(value)}
        return {"torch": str(value).removeprefix("torch.")}

    args, kwargs = operator.signature.unbind(flat)
    return tensors, sizes, json.dumps([operator.qualname, args, list(kwargs.items())], default=spell)


def _call(tensors: Sequence[Tensor], sizes: Sequence[int], call: str) -> Any:
    readers: dict[str, Any] = {"tensor": tensors.__getitem__, "size": sizes.__getitem__, "complex": complex}
    readers |= {"device": torch.device, "torch": functools.partial(getattr, torch)}

    def read(entry: dict[str, Any]) -> object:
        ((word, value),) = entry.items()
        return readers[word](value)

    qualname, args, kwargs = json.loads(call, object_hook=read)
    return library.find(qualname)(*args, **dict(kwargs))


def _taken_apart(result: Any) -> list[Tensor]:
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


def _rebuilt(value: Any, parts: Iterator[Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_rebuilt(item, parts) for item in value])
    if tracing.is_wrapper(value):
        return tracing.map_inner(lambda inner: _rebuilt(inner, parts), value)
    if value is None:
        return None
    part = next(parts)
    if isinstance(value, torch.SymInt) and tracing.hint(value) is None:
        return part.item()
    return part if isinstance(value, Tensor) else value


def rules_for(operator: Operator, mode: type) -> list[Callable[[Operator, Any, Flat], Flat | None]]:
    if issubclass(mode, compilers.FunctionalMode) and is_needed(operator):
        return [_at_functional]
    has_skins = any(slot.column.is_skin for slot in operator.signature.slots)
    return [lambda operator, _, flat: operator.call(flat)] if has_skins and tracing.refuses_subclasses(mode) else []


def _at_functional(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    if subclasses.among(flat) or not compilers.may_look_inside_ops():
        return None
    if operator.audit is not None:
        tracing.keep_in_graphs(carrier())
    with mode:
        parts = carrier()(*_encode(operator, flat))
        return operator.signature.from_dispatcher(_rebuilt(vars(_last).pop("result"), iter(parts)))
