"""An op under `FlopCounterMode`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._autograd import derived, serialized_backward
from .._autograd.call_record import TensorMeta
from .._dispatch import escape_detection, kernels, subclasses
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, fill, map_slots, tensors_in
from .._torch import autograd, compilers, guards, keys, tracing


def count(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    if compilers.has_flop_formula(mode, operator.overload):
        return None
    definition = operator.definition
    if definition.flops is not None:
        total = _written(operator, flat)
        returns = operator.call(flat)
    elif _runs_forward(operator, flat):
        with compilers.counting_flops(mode) as so_far:
            returns = operator.redispatch(keys.key_set(kernels.backend_for(operator, flat)), flat)
        total = so_far()
    else:
        returns = operator.call(flat)
        total = _without_data(operator, mode, flat)
    if total:
        compilers.add_flops(mode, operator.overload, total)
    return returns


def _written(operator: Operator, flat: Flat) -> Any:
    assert operator.definition.flops is not None
    with subclasses.as_kernel():
        total = operator.invoke(operator.definition.flops, flat)
    if isinstance(total, bool) or not isinstance(total, int | float | torch.SymInt):
        raise ContractError(f"{operator.title}.flops must return a number of operations, but returned {total!r}.")
    return total


def _runs_forward(operator: Operator, flat: Flat) -> bool:
    """Whether the call itself can be counted: `forward` comes next, and no mode would miss the op."""
    tensors = tensors_in(flat)
    is_direct = all(map(guards.is_plain, tensors)) and not (tracing.dispatch_modes() or tracing.has_no_data(tensors))
    return is_direct and kernels.certain(operator, kernels.backend_for(operator, flat)) is operator.definition.forward


def _without_data(operator: Operator, mode: Any, flat: Flat) -> Any:
    """What `forward` would count. For a backward kernel, what the derivative of `forward` would."""
    owner = operator.forward_op
    definition = (owner or operator).definition
    try:
        if not definition.has_body or definition.options.effects:
            raise escape_detection.LeftTorch("it has effects" if definition.has_body else "it has no body")
        with (
            compilers.apart_from_modes(tensors_in(flat)) as to_fake,
            subclasses.as_kernel(),
            escape_detection.watching(),
        ):
            flat = map_slots(to_fake, flat)
            with compilers.counting_flops(mode) as so_far:
                if owner is not None:
                    return _derivative(owner, flat, so_far)
                operator.run(definition.forward, flat)
                return so_far()
    except Exception as error:  # Counting must not break a call that has worked.
        remedy = "" if owner else " Write a `flops` method."
        warnings.warn(
            f"{operator.title} is left out of the count of FLOPs, since forward cannot be traced: "
            f"{escape_detection.summary(error)}.{remedy}",
            stacklevel=2,
        )
        return 0


def _derivative(operator: Operator, flat: Flat, so_far: Callable[[], int]) -> int:
    grads, _, sizes, text = flat
    record, output_grads = serialized_backward.deserialize(operator, None, grads, sizes, text)
    metas: list[TensorMeta] = tensors_in(record.flat, TensorMeta)
    with autograd.modes(True, False):
        leaves = [meta.zeros().requires_grad_(meta.requires_grad) for meta in metas]
        arguments = fill(record.flat, leaves, kind=TensorMeta)
        arguments = map_slots(Tensor.clone, arguments, operator.signature.mutable)
        outputs = derived.outputs_of(operator, derived.run_forward(operator, arguments), arguments)
    before = so_far()
    autograd.gradients(outputs, [leaf for leaf in leaves if leaf.requires_grad], output_grads)
    return so_far() - before
