"""Autograd's own rules for in-place writes and views, and the parts of a node that concern them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import C, autograd, memory, tracing, transforms

_ORDINARY_VIEW = C._autograd.CreationMeta.DEFAULT
_VIEW_FROM_NO_GRAD = C._autograd.CreationMeta.NO_GRAD_MODE

SAME_BASE_TEST = "((_d_base := {0}._base) is not None and (_d_base is {1} or _d_base is {1}._base))"
"""As source: autograd knows the first tensor for a view of the second, or of its base."""


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes this one for a view of; or else the tensor itself."""
    base = tensor._base
    return tensor if base is None else base


def is_restricted_view(tensor: Tensor) -> bool:
    """A view from `unbind`, from a Function or from `no_grad`. Autograd cannot follow a write to it or to its base."""
    return tensor._is_view() and C._autograd._get_creation_meta(tensor) != _ORDINARY_VIEW


def set_restricted(view: Tensor, is_restricted: bool) -> None:
    """Make a view count as taken under `no_grad`, or as an ordinary one. Any other restriction stays."""
    old, new = (_ORDINARY_VIEW, _VIEW_FROM_NO_GRAD) if is_restricted else (_VIEW_FROM_NO_GRAD, _ORDINARY_VIEW)
    if view._is_view() and C._autograd._get_creation_meta(view) == old:
        C._autograd._set_creation_meta(view, new)


def is_forbidden(tensor: Tensor) -> bool:
    """Whether autograd refuses to record a write to this tensor."""
    return is_restricted_view(tensor) or (tensor.requires_grad and base_of(tensor).is_leaf)


def watch(tensor: Tensor) -> Callable[[], bool]:
    """A function that tells whether a tensor has been written since now. It does not keep the tensor's memory."""
    inner = transforms.innermost(tensor)
    if inner.is_inference():
        return lambda: False
    # On some devices, `data` cannot be assigned to a conjugate or negative view, so that keeps its memory.
    if type(inner) is Tensor and not (inner.is_conj() or inner.is_neg()):
        with tracing.real_tensors():
            inner = inner.detach()  # This shares the version counter, and keeps it when it gets other data.
            inner.data = inner.new_empty(0)
    version = inner._version
    return lambda: inner._version != version


def has_saved_tensor_hooks() -> bool:
    """Autograd does not check the version of a tensor that a hook has packed."""
    return autograd.saved_tensor_hooks(True) is not None


def hooks_may_copy() -> bool:
    """Whether a saved-tensor hook may keep a copy in place of the tensor. A checkpoint computes it again instead."""
    hooks = autograd.saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


def mark_dirty(ctx: Any, tensor: Tensor) -> None:
    """Unlike the method of that name, this adds to those that are marked already."""
    ctx.dirty_tensors = (*(ctx.dirty_tensors or ()), tensor)


def take_history(tensor: Tensor, alias: Tensor) -> None:
    """Give a tensor the history of an alias of it, through which it has been written.

    `copy_` sees that both are the same memory, and only records itself. It also counts a write. That write has been
    counted already, and a node may have saved the alias since, so the count is first taken back.
    """
    C._autograd._unsafe_set_version_counter((tensor,), (tensor._version - 1,))
    autograd.refresh_view(tensor)  # The same call may have given its base a history through another view.
    if C._len_torch_dispatch_stack() and tensor.is_set_to(alias):  # a mode would take it for a real copy
        with autograd.unseen_by_modes():
            tensor.copy_(alias)
    else:
        tensor.copy_(alias)


def copy_saved(ctx: Any, storage: int | None) -> None:
    """Let a node keep copies of its saved tensors in this storage, unless they are freed or overwritten already."""
    with contextlib.suppress(RuntimeError):
        for tensor, saved in zip(ctx.saved_tensors, ctx._raw_saved_tensors):
            if tensor is not None and memory.storage_identity(tensor) == storage:
                saved.register_hooks(_packed, _unpacked)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _unpacked(tensor: Tensor) -> Tensor:
    return tensor
