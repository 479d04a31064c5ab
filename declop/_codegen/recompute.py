"""The derived backward pass of a generated node: `forward` runs again, and autograd differentiates that run.

This is the quick case of `_autograd/derived.py`, to which it leaves every run that looks unusual.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._autograd import derived
from .._autograd.function import Gradients
from .._autograd.plan import NodePlan
from .._dispatch import random_state
from .._torch import autograd
from . import backward_fallback
from .node_variables import NodeVariables


def is_enough(plan: NodePlan) -> bool:
    """Beside a write or a written rule, the general rules watch what `forward` does."""
    return plan.can_rerun and not (plan.operator.signature.mutable or plan.operator.definition.has_written_derivative)


def backward(
    node: NodeVariables,
    ctx: Any,
    saved: Sequence[Tensor | None],
    grads: Gradients,
    run: Callable[..., object],
    inputs: Sequence[Tensor | None],
) -> Gradients:
    """`run` is `forward`, as a function of the node's `inputs`."""
    flags = ctx.needs_input_grad[1:] if node.constants else ctx.needs_input_grad
    leaves = [x if x is None else x.detach().requires_grad_(flag) for x, flag in zip(inputs, flags)]
    generators = random_state.generators([tensor for tensor in saved if tensor is not None])
    before = random_state.states(generators)
    try:
        outputs = _outputs(node, run, leaves)
        is_unusual = random_state.states(generators) != before  # It may have been another thread that drew.
        if node.compares_runs and ctx.first_outputs is not None:
            is_unusual |= ctx.first_outputs.differ_from(outputs, saved)
        wanted = [leaf for leaf, flag in zip(leaves, flags) if flag and leaf is not None]
        found = () if is_unusual else autograd.gradients(outputs, wanted, grads)
    except Exception:
        with derived.explaining(node.operator, derived.REVERSE):
            raise
    if is_unusual:
        return backward_fallback.run_backward(node, ctx, saved, grads)
    is_constant = any(grad is not None and not output.requires_grad for output, grad in zip(outputs, grads))
    if is_constant or any(grad is None for grad in found):
        record, tensors, own = backward_fallback.complete_record(node, ctx, saved, grads)
        arguments = derived.saved_arguments(record, tensors, derived.REVERSE)
        flagged = [meta.requires_grad for meta in record.metas(node.plan.tensor_arguments)]
        function = derived.ForwardAsFunction(node.operator, record.flat, derived.REVERSE)
        function.check_zero(arguments, [grad is not None for grad in own], flagged)
    remaining = iter(found)
    return tuple([next(remaining) if flag else None for flag in ctx.needs_input_grad])


def _outputs(node: NodeVariables, run: Callable[..., object], leaves: Sequence[Tensor | None]) -> list[Any]:
    """The entries of the node's outputs, made again under autograd."""
    signature = node.operator.signature
    try:
        autograd.set_grad_enabled(True)
        returns = signature.pack(run(*leaves), None, "forward")
    finally:
        autograd.set_grad_enabled(False)
    slots = [returns[index] for index in signature.differentiable_returns]
    return [entry for slot in slots for entry in (slot if type(slot) is list else [slot])]
