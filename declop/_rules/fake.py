"""Results without data: for meta tensors, and for tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import MissingRuleError
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import autograd, keys, tracing
from . import aliasing, watch
from .operator import Operator


def dynamic_size(*, min: int = 0, max: int | None = None) -> int:
    """In `fake`: a size that depends on the data, and lies between `min` and `max`."""
    size = tracing.dynamic_size(min, max)
    if size is None:
        raise MissingRuleError(
            "declop.dynamic_size() stands for a size that depends on data, which only a fake tensor can hold.\n"
            "Call it in `fake`, and trace the op with torch.compile or torch.export instead of meta tensors."
        )
    return size


def fake(operator: Operator, flat: Flat) -> Flat:
    definition = operator.definition
    operator.was_traced = True
    with autograd.modes(False, False), keys.without_autocast():
        if definition.fake is not None:
            returns = operator.signature.pack(operator.invoke(definition.fake, flat), None, "fake")
            return aliasing.unshared(returns, tensors_in(flat))
        if not operator.signature.returns:
            return []
        returns = derived(operator, flat)
    operator.traced_strides.update(tracing.surely_contiguous(tensor) for tensor in tensors_in(returns))
    return returns


def at_meta(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    return fake(operator, flat)


def derived(operator: Operator, flat: Flat) -> Flat:
    """`forward`, run on stand-ins that it may write to, and whose data it cannot reach."""
    remedy = "Write a `fake` method that returns empty tensors of the right shapes, such as torch.empty_like(x)"
    if not operator.definition.has_body:
        raise operator.missing("cannot be traced", "it has no fake, and forward has no body", remedy)
    stand_ins = map_slots(_stand_in, flat)
    try:
        with tracing.private_sizes([*flat, *tensors_in(flat)]) as public, watch.watching():
            returns = operator.run(operator.definition.forward, stand_ins)
    except Exception as error:
        if isinstance(error, MissingRuleError) or not (watch.leaves_torch(error) or tracing.is_data_dependent(error)):
            raise
        reason = f"it has no fake, and forward needs data ({watch.summary(error)})"
        raise operator.missing("cannot be traced", reason, remedy + "; see declop.dynamic_size") from error
    return [public(value) for value in map_slots(lambda tensor: _result(tensor, public), returns)]


def _stand_in(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor
    stand_in = tensor.new_empty_strided(tensor.shape, tensor.stride())
    tracing.forbid_pointer(stand_in)
    return stand_in


def _result(tensor: Tensor, public: Callable[[Any], Any]) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.clone()
    sizes = list(tensor.shape)
    shown = [public(size) for size in sizes]
    if all(new is old for new, old in zip(shown, sizes)):
        return torch.empty_like(tensor)
    return tensor.new_empty(shown)
