"""A derived backward pass for a generated node: `forward` runs again, and autograd differentiates that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._autograd import derived
from .._autograd.function import Gradients
from .._dispatch import escape_detection
from .._torch import autograd
from . import backward_fallback
from .layout import Layout


def is_enough(layout: Layout) -> bool:
    """Beside a write or a written rule, the general rules watch what `forward` does."""
    return layout.can_derive and not (layout.written or layout.operator.definition.has_written_derivative)


def backward(
    layout: Layout,
    ctx: Any,
    saved: Sequence[Tensor | None],
    grads: Gradients,
    run: Callable[..., object],
    inputs: Sequence[Tensor | None],
) -> Gradients:
    """`run` is `forward`, as a function of the node's `inputs`."""
    flags = ctx.needs_input_grad[len(layout.no_gradient) :]
    leaves = [x if x is None else x.detach().requires_grad_(flag) for x, flag in zip(inputs, flags)]
    generators = escape_detection.generators([tensor for tensor in saved if tensor is not None])
    before = escape_detection.states(generators)
    try:
        pairs = [(output, grad) for output, grad in zip(_outputs(layout, run, leaves), grads) if grad is not None]
        has_drawn = escape_detection.states(generators) != before
        tracked = [pair for pair in pairs if pair[0].requires_grad]
        wanted = [leaf for leaf, flag in zip(leaves, flags) if flag and leaf is not None]
        found: Gradients = [None] * len(wanted)
        if tracked and not has_drawn:
            ends, weights = zip(*tracked)
            found = autograd.gradients(ends, wanted, weights)
    except Exception:
        with derived.explaining(layout.operator, derived.REVERSE):
            raise
    if has_drawn:  # It may have been another thread that drew.
        return backward_fallback.resume(layout, ctx, saved, grads)
    if len(tracked) < len(pairs) or any(grad is None for grad in found):
        backward_fallback.probe(layout, ctx, saved, grads)
    remaining = iter(found)
    return *layout.no_gradient, *[next(remaining) if flag else None for flag in flags]


def _outputs(layout: Layout, run: Callable[..., object], leaves: Sequence[Tensor | None]) -> list[Any]:
    """The entries of the node's outputs, made again under autograd."""
    signature = layout.operator.signature
    try:
        autograd.set_grad_enabled(True)
        returns = signature.pack(run(*leaves), None, "forward")
    finally:
        autograd.set_grad_enabled(False)
    slots = [returns[index] for index in signature.differentiable_returns]
    return [entry for slot in slots for entry in (slot if type(slot) is list else [slot])]
