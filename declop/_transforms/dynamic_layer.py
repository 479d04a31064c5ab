"""An op under `torch.func`. It handles the innermost transform, and calls itself for those further out."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._autograd import in_place, plain_code, single_run, transformed_views
from .._autograd.autograd_kernel import differentiate
from .._dispatch import autocast, kernels, mutation
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, map_distinct, map_slots, pick, tensors_in
from .._torch import autograd, keys, library, transforms
from . import vmap


class _Wrapped:
    """A level of `grad`, `jvp` or `functionalize`."""

    def __init__(self, operator: Operator, level: transforms.TransformLevel) -> None:
        self.operator, self.level = operator, level

    def lift(self, flat: Flat) -> Flat:
        return map_distinct(self.level.lift, flat)

    def run(self, flat: Flat, copied: Sequence[bool] = ()) -> tuple[Flat, Flat]:
        level, mutable = self.level, self.operator.signature.updated
        tensors = pick(flat, mutable)
        flags = copied or [False] * len(tensors)
        for tensor, flag in zip(tensors, flags):
            if not flag:
                _announce_write(tensor)
        inner = map_distinct(level.unwrap, flat)
        with level.lowered():
            inner = _kept_apart(flat, inner, self.operator.signature.read_only)
            inner = mutation.with_copies(self.operator, inner, copied)
            returns = self.operator.call(inner)
        new = [level.wrap(value) if flag else old for old, value, flag in zip(tensors, pick(inner, mutable), flags)]
        return map_slots(level.wrap, returns), fill(flat, new, mutable)


def _kept_apart(flat: Flat, inner: Flat, slots: Sequence[int]) -> Flat:
    """`grad(f)(x, x)` gives `f` two wrappers of one tensor. `x is y` is false for those, and must stay so inside."""
    wrappers, tensors = pick(flat, slots), pick(inner, slots)
    if len(set(map(id, tensors))) == len(set(map(id, wrappers))):
        return inner
    pairs = {id(wrapper): tensor for wrapper, tensor in zip(wrappers, tensors)}
    apart = {key: t.view_as(t) if t.layout is torch.strided and not t.is_nested else t for key, t in pairs.items()}
    return fill(inner, [apart[id(wrapper)] for wrapper in wrappers], slots)


def _announce_write(tensor: Tensor) -> None:
    """A write to no element, so that the transform counts it, and refuses it if the tensor is from outside."""
    in_place.protect_saved(transforms.innermost(tensor))
    with autograd.modes(False, False):
        # `functionalize` would turn this write into a new tensor, which would have no history.
        if tensor.layout is torch.strided and not tensor.is_nested and not transforms.is_functionalized(tensor):
            tensor.unsqueeze(0)[:0].zero_()
        else:
            autograd.bump_versions([tensor])


def at_transforms(torch_kernel: library.Handler, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    signature, level = operator.signature, transforms.TransformLevel()
    if operator.definition.options.autocast:
        flat = autocast.cast(operator, flat)
    if level.kind in ("Grad", "Jvp") and not _autograd_is_replaced(operator, flat):
        before, vmap.awaiting.operator = vmap.awaiting.operator, operator
        try:
            maybe_dual = level.kind == "Jvp" or autograd.in_dual_level()
            return differentiate(operator, flat, _Wrapped(operator, level), maybe_dual)
        finally:
            vmap.awaiting.operator = before
    if _is_plain_code(operator, flat) and (returns := _as_plain_code(operator, flat)) is not None:
        return returns
    returns = _without_derivatives(torch_kernel, operator, key_set, flat, level)
    return transformed_views.at_this_level(operator, flat, returns) if signature.views else returns


def _without_derivatives(
    torch_kernel: library.Handler,
    operator: Operator,
    key_set: keys.KeySet,
    flat: Flat,
    level: transforms.TransformLevel,
) -> Flat:
    signature = operator.signature
    if level.kind == "Functionalize" and (signature.mutable or not _has_functionalize_kernel(operator)):
        return _functionalized(operator, _Wrapped(operator, level), flat)
    if level.kind == "Vmap" and _skips_torch_vmap(operator):
        return vmap.at_batched(operator, key_set, flat)
    return operator.call_handler(torch_kernel, key_set, flat)


def _skips_torch_vmap(operator: Operator) -> bool:
    """torch's kernel would pass over a random op that has no batched argument. For a gufunc it is only a detour."""
    definition, key = operator.definition, "FuncTorchBatched"
    is_detour = definition.options.gufunc is not None and not kernels.candidates(operator, key)
    return (definition.is_random or is_detour) and not operator.is_foreign(key)


def _is_plain_code(operator: Operator, flat: Flat) -> bool:
    """With `recompute=False`, `forward` may use tensors of this transform that are no arguments."""
    definition = operator.definition
    return definition.is_pure and definition.vmap is None and single_run.skips_recompute(operator, flat)


def _as_plain_code(operator: Operator, flat: Flat) -> Flat | None:
    try:
        return plain_code.run(operator, flat)
    except RuntimeError as error:
        if "vmap" not in str(error):
            raise
        return None  # a loop may do


def _autograd_is_replaced(operator: Operator, flat: Flat) -> bool:
    return kernels.replaces_autograd(operator, keys.backend_of(tensors_in(flat)))


def _has_functionalize_kernel(operator: Operator) -> bool:
    """Without one, torch's fallback would serve. It loses track of its level if the kernel uses `torch.func`."""
    is_written = bool(kernels.candidates(operator, "Functionalize")) or operator.is_foreign("Functionalize")
    return is_written or bool(operator.definition.identity.existing)


def _functionalized(operator: Operator, level: _Wrapped, flat: Flat) -> Flat:
    written = pick(flat, operator.signature.updated)
    copied = [True] * len(written)
    mutation.refuse_overlap(operator, flat, copied, "be functionalized")
    returns, new = level.run(level.lift(flat), copied)
    for tensor, value in zip(written, pick(new, operator.signature.updated)):
        if level.level.owns(tensor):
            level.level.replace(tensor, value)
        else:  # The tensor is from outside `functionalize`, and torch refuses to copy a functional tensor into it.
            inner = level.level.unwrap(value)
            with level.level.lowered():
                tensor.copy_(inner)
    return returns
