"""An op's fake: the shapes, dtypes and strides of its results, which meta tensors and tracers need.

It is the written `fake` method, or else it is derived from `gufunc=`, the shape annotations or a run of `forward`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import aliasing, escape_detection, subclasses, traced_methods, undeclared_writes
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, map_slots, tensors_in
from .._read.definition import Method
from .._torch import keys, tracing
from .._types import results
from . import fake_cache, invalidation, recording, shape_annotations, traced_views

_REMEDY = "Write a `fake` method that returns empty tensors of the right shapes, such as torch.empty_like(x)"


def fake(operator: Operator, flat: Flat) -> Flat:
    invalidation.note_traced(operator)
    returns = fake_cache.once_per_compile(_written_or_derived, operator, flat)
    if operator.signature.views:
        returns = traced_views.with_views(operator, flat, returns)
    if any(isinstance(value, torch.SymFloat | torch.SymBool) and tracing.hint(value) is None for value in returns):
        raise operator.missing(
            "cannot be traced",
            "it returns a float or a bool that depends on data, and a graph can get only tensors and ints from an op",
            "Return that value as a tensor with no dimensions",
        )
    if tracing.is_faking():
        recording.note_call(operator, flat, returns)
    return returns


def at_meta(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    return fake(operator, flat)


def _written_or_derived(operator: Operator, flat: Flat) -> Flat:
    """The returns of the written fake, or else of the derived one."""
    written = operator.definition.fake
    if operator.definition.options.gufunc is not None:
        from .._gufunc import shapes

        shapes.check(operator, flat)
    with subclasses.as_kernel():
        if written is None:
            return derived(operator, flat) if operator.signature.returns else []
        return aliasing.clone_if_aliased(_run(operator, written, flat), tensors_in(flat))


def derived(operator: Operator, flat: Flat) -> Flat:
    if operator.definition.options.gufunc is None:
        return _from_annotations_or_forward(operator, flat)
    from .._gufunc import fake as gufunc_fake

    return gufunc_fake.derived(operator, flat, _from_annotations_or_forward)


def _from_annotations_or_forward(operator: Operator, flat: Flat) -> Flat:
    """From the shape annotations where they say all, or else from `forward`."""
    if not shape_annotations.describes(operator.signature):
        return _from_forward(operator, flat)
    try:
        known = shape_annotations.AnnotatedShapes(operator, flat)
        returns = known.results(operator.signature.returns)
    except shape_annotations.Undetermined as gap:
        with contextlib.suppress(MissingRuleError):
            return _from_forward(operator, flat)
        reason = f"it has no fake, forward cannot stand in for one, and in its shape annotations {gap}"
        remedy = "Name that dimension in an argument's annotation, or write a `fake` method; see declop.dynamic_size"
        raise operator.missing("cannot be traced", reason, remedy) from None
    if known.guessed:
        with contextlib.suppress(MissingRuleError):
            return _from_forward(operator, flat)
    return returns


def _from_forward(operator: Operator, flat: Flat) -> Flat:
    """`forward`, run on stand-ins that it may write to, and whose data it cannot reach."""
    if not operator.definition.has_body:
        raise operator.missing("cannot be traced", "it has no fake, and forward has no body", _REMEDY)
    made: dict[int, Tensor] = {}
    stand_ins = map_slots(lambda tensor: made.setdefault(id(tensor), _stand_in(tensor)), flat)
    try:
        with (
            undeclared_writes.watching(operator, stand_ins),
            tracing.private_sizes([*flat, *tensors_in(flat)]) as public,
            escape_detection.watching(),
        ):
            returns = _run(operator, operator.definition.forward, stand_ins)
    except Exception as error:
        if "SymInt" in str(error) and any(map(_is_known_symbol, flat)):  # as from `manual_seed`, which takes only ints
            return _from_forward(operator, [int(value) if _is_known_symbol(value) else value for value in flat])
        is_about_data = escape_detection.leaves_torch(error) or tracing.is_data_dependent(error)
        if isinstance(error, MissingRuleError) or not is_about_data:
            raise
        reason = f"it has no fake, and forward needs data ({escape_detection.summary(error)})"
        raise operator.missing("cannot be traced", reason, _REMEDY + "; see declop.dynamic_size") from error
    return [
        results.encode_in_sizes(list(map(public, value.shape)))
        if column is results.ENCODED_VALUES
        else _fresh_result(value, public)
        for column, value in zip(operator.signature.returns, returns)
    ]


def _is_known_symbol(value: object) -> bool:
    return isinstance(value, torch.SymInt) and tracing.hint(value) is not None


def _run(operator: Operator, method: Method, flat: Flat) -> Flat:
    signature = operator.signature
    if any(
        column.is_python_only_subclass for column in (*signature.returns, *(slot.column for slot in signature.slots))
    ):
        return _on_meta(operator, method, flat)
    return _pack(operator, method, flat)


def _pack(operator: Operator, method: Method, flat: Flat) -> Flat:
    return operator.signature.pack(operator.invoke(method, flat), None, method.name)


def _on_meta(operator: Operator, method: Method, flat: Flat) -> Flat:
    """A fake tensor cannot be made an instance of a subclass, as the method expects, but a meta tensor can."""
    device = next((tensor.device for tensor in tensors_in(flat)), torch.get_default_device())
    with tracing.meta_tensors(), traced_methods.traced(operator.title, method.function, flat):
        returns = _pack(operator, method, map_slots(lambda tensor: tracing.empty_like(tensor, "meta"), flat))
    return [
        results.encode_in_sizes(value.shape)
        if column is results.ENCODED_VALUES
        else map_slots(lambda t: tracing.empty_like(t, device), [value])[0]
        for column, value in zip(operator.signature.returns, returns)
    ]


def _stand_in(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    stand_in = tensor.new_empty_strided(tensor.shape, tensor.stride())
    tracing.forbid_pointer(stand_in)
    return stand_in


def _fresh_result(value: Any, public: Callable[[Any], Any]) -> Any:
    """A return that owns its memory, and has only sizes that the graph may hold."""
    if isinstance(value, list):
        return [_fresh_result(item, public) for item in value]
    if not isinstance(value, Tensor):
        return public(value)
    if tracing.is_wrapper(value):
        return tracing.map_inner(lambda inner: _fresh_result(inner, public), value)
    if value.layout is not torch.strided or value.is_nested:
        return value.clone()
    sizes = list(value.shape)
    public_sizes = [public(size) for size in sizes]
    if all(new is old for new, old in zip(public_sizes, sizes)):
        return torch.empty_like(value)
    return value.new_empty(public_sizes)
