"""Recording a write to a `Mut` argument without copying it. The general rules and generated nodes share these steps.

1. `begin` gives the kernel an alias of the tensor that has no history.
2. `as_output` says what the node returns for the new value. That is the tensor itself, marked dirty, where torch allows
   it. For a view it allows that only of a node with one output, so there the node returns the alias.
3. `finish` then gives the view the history of that alias.

A node that saves the new value so holds the caller's own memory, and a later write is caught by the version counter.
Only if that later write is a recorded call of a declop op is it seen in time, and then the node gets a copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick, tensors_in
from .._torch import autograd, guards, memory, tracing, transforms, writes
from .plan import NodePlan

_savers: weakref.WeakValueDictionary[int | None, Any] = weakref.WeakValueDictionary()
"""By storage, the node that has saved the new value of the last recorded write to it."""


def is_possible(tensor: Tensor) -> bool:
    """Whether the kernel can be given the memory of this plain tensor, and autograd be told afterwards."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_inference() or writes.is_forbidden(tensor):
        return False
    return 0 not in tensor.stride() and tensor.numel() > 0


def why_copied(plan: NodePlan, flat: Flat, tracked: Sequence[Tensor], is_dual: bool) -> tuple[str, str] | None:
    """Why the kernel must write to copies of the `tracked` tensors, and the remedy. None if it need not."""
    tensors = tensors_in(flat)
    if plan.operator.definition.options.mutates:
        return 'mutates="unknown" does not say whether it is written', "Annotate the written arguments Mut[Tensor]"
    if is_dual or transforms.active():
        return "forward mode and torch.func record a write by way of a copy", "Mark it Mut[NoGrad[Tensor]]"
    if not all(map(guards.is_plain, tensors)) or tracing.has_no_data(tensors) or tracing.is_recording():
        return "it is traced, or is a Tensor subclass", "Mark it Mut[NoGrad[Tensor]]"
    if plan.saves_new_values and writes.has_saved_tensor_hooks():
        return "its new value is saved through a hook, which hides later writes", "Do not name its new value"
    storages = set(map(memory.storage_identity, tracked))
    others = (tensor for tensor in tensors if memory.storage_identity(tensor) in storages)
    if not all(map(is_possible, tracked)) or any(map(writes.is_restricted_view, others)):
        return "autograd cannot follow a write to its memory", "Pass a dense tensor, or an ordinary view of one"
    return None


def refuse_forbidden(operator: Operator, flat: Flat, tracked: Sequence[Tensor]) -> None:
    """Raise torch's own error for a write to a leaf or to a restricted view, before the kernel has done anything."""
    if not (torch.is_grad_enabled() and all(map(guards.is_plain, tracked))) or transforms.active():
        return
    is_active = any(tensor.requires_grad for tensor in pick(flat, operator.signature.differentiable))
    for tensor in tracked:
        if (is_active or tensor.requires_grad) and writes.is_forbidden(tensor):
            tensor.add_(torch.full((), -0.0, dtype=tensor.dtype, device=tensor.device, requires_grad=True))


def protect_saved(tensor: Tensor) -> None:
    """Before a recorded write, let the node of the last one copy the new value that it has saved."""
    if _savers:
        storage = memory.storage_identity(tensor)
        if (ctx := _savers.pop(storage, None)) is not None:
            writes.copy_saved(ctx, storage)


def begin(tensor: Tensor) -> Tensor:
    protect_saved(tensor)
    autograd.bump_versions((tensor,))
    return tensor.detach()


def as_output(tensor: Tensor, alias: Tensor) -> Tensor:
    """For a tensor that is itself an input of the node. A kernel may have given the alias other memory."""
    return alias if memory.is_view(tensor) or not tensor.is_set_to(alias) else tensor


def declare(ctx: Any, tensor: Tensor, output: Tensor, is_saved: bool) -> None:
    """Tell the node, from inside its `forward`."""
    if output is tensor:
        writes.mark_dirty(ctx, tensor)
    if is_saved:
        _savers[memory.storage_identity(tensor)] = ctx


def finish(tensor: Tensor, output: Tensor) -> None:
    if output is not tensor:
        writes.take_history(tensor, output)
