"""Running `forward` once, as plain code under autograd: for `recompute=False`, and for higher-order ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, memory, transforms
from . import derived, lost_outputs


def run(
    operator: Operator, flat: Flat, others: Sequence[Tensor] = (), is_callers_error: Callable[[], bool] = bool
) -> Flat | None:
    """None if `forward` is not such code as autograd can run. By then, `others` holds more tensors that it has used."""
    try:
        with autograd.profiled(operator.qualname):
            returns = derived.run_forward(operator, flat)
    except Exception as error:
        if is_callers_error() or not escape_detection.leaves_torch(error):
            raise
        return None
    return finished(operator, returns, flat, [*others, *pick(flat, operator.signature.differentiable)])


def without_aliases(operator: Operator, returns: Flat, flat: Flat) -> Flat:
    """With a clone of each result that shares memory with an argument or another result, unless it is a `View`."""
    shared = {id(tensor) for tensor in tensors_in(flat)}

    def own(tensor: Tensor) -> Tensor:
        inner = transforms.innermost(tensor)
        is_shared = id(tensor) in shared or (tensor.is_leaf and tensor.requires_grad)
        is_shared = is_shared or (memory.storage_identity(inner) or 0) in storages
        # A view of what forward has computed, as from a final reshape, is nobody else's.
        is_shared = is_shared or (
            memory.is_view(inner) and not (tensor is inner and autograd.is_view_of_computed(inner))
        )
        shared.add(id(tensor))
        storages.add(memory.storage_identity(inner))
        return tensor.clone() if is_shared else tensor

    storages = {memory.storage_identity(transforms.innermost(tensor)) for tensor in tensors_in(flat)}
    return map_slots(own, returns, [index for index in range(len(returns)) if index not in operator.signature.views])


def finished(operator: Operator, returns: Flat, flat: Flat, inputs: Sequence[Tensor]) -> Flat:
    """What `forward` gave, as tensors of their own. If autograd has lost track of all, their backward pass raises."""
    returns, outputs = lost_outputs.with_known_views(operator, without_aliases(operator, returns, flat), flat)
    inputs = [tensor for tensor in inputs if autograd.is_tracked(tensor)]
    if not (outputs and inputs and torch.is_grad_enabled()) or any(map(autograd.is_tracked, outputs)):
        return returns
    error = functools.partial(derived.REVERSE.error, operator, derived.NO_DEPENDENCE)
    return lost_outputs.refuse_derivative(operator, returns, outputs, inputs, error)
