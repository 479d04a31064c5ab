"""Tying tensors that are already computed into autograd, and differentiating plain functions of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._torch import autograd, tracing, transforms
from . import compiled_autograd

Gradients: TypeAlias = Sequence[Tensor | None]
Pull: TypeAlias = Callable[[Sequence[Tensor], Gradients], Gradients]
"""From the kept tensors and the outputs' gradients to the inputs' gradients."""
Push: TypeAlias = Callable[[Gradients], Gradients]
"""From the inputs' tangents to the outputs' tangents."""
Pure: TypeAlias = Callable[..., Sequence[Tensor]]


def _forward(ctx: Any, parts: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs, kept, ctx.pull, _ = ctx.parts = parts
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept)
    return tuple(outputs)


@tracing.skip_dynamo
def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():
        return None, *compiled_autograd.traced(ctx, grads)
    try:
        kept = ctx.saved_tensors
    except RuntimeError:
        getattr(ctx.pull, "check_unconsumed", bool)()
        raise
    return None, *ctx.pull(kept, grads)


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
    outputs, _, _, push = ctx.parts
    # Autograd turns forward mode off here, which would silently stop it for the transforms further out too.
    with autograd.modes(torch.is_grad_enabled(), True):
        pushed = push(tangents)
        return tuple(torch.zeros_like(out) if tangent is None else tangent for out, tangent in zip(outputs, pushed))


class Node:
    """A sort of autograd node. Graphs and errors show it under its name."""

    def __init__(self, name: str) -> None:
        methods: dict[str, Any] = {"forward": _forward, "backward": _backward, "jvp": _jvp}
        self._apply: Callable[..., Sequence[Tensor]] = autograd.node(name, compiled_autograd.prepare, **methods)

    def tie(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], kept: Sequence[Tensor], pull: Pull, push: Push
    ) -> Sequence[Tensor]:
        """Make `outputs` depend on `inputs`, at the innermost level. Only `kept` and `pull` outlive this call."""
        parts = [outputs, kept, pull, push]
        try:
            if not transforms.active():
                return self._apply(parts, *inputs)
            with autograd.nodes_allowed():
                return self._apply(parts, *inputs)
        finally:
            parts.clear()


def may_differentiate(tensors: Sequence[Tensor]) -> bool:
    """Whether some level may want the derivative of what is computed from these tensors."""
    if autograd.in_dual_level() or (transforms.active() and not {"Grad", "Jvp"}.isdisjoint(transforms.kinds())):
        return True
    return torch.is_grad_enabled() and any(
        transforms.innermost(tensor).requires_grad or transforms.is_legacy_batched(tensor) for tensor in tensors
    )


def linearise(function: Pure, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Callable[[Gradients], Gradients]:
    """Run a function. Gives the function from its outputs' gradients to those of the `wanted` tensors."""
    tensors = [transforms.unwrap_if_dead(tensor) for tensor in tensors]
    chosen = [tensor for tensor, want in zip(tensors, wanted) if want]

    def partial(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        return list(function(*(next(remaining) if want else tensor for tensor, want in zip(tensors, wanted))))

    def spread(found: Gradients) -> Gradients:
        remaining = iter(found)
        return [next(remaining) if want else None for want in wanted]

    if transforms.active():
        outputs, pull = torch.func.vjp(partial, *chosen)[:2]
        return lambda grads: spread(pull([torch.zeros_like(o) if g is None else g for o, g in zip(outputs, grads)]))

    # torch.func refuses to run under saved-tensor hooks, so plain autograd does the work where it can.
    with torch.enable_grad():
        chosen = [_own_edge(tensor) for tensor in chosen]
        outputs = partial(*chosen)

    def pull_plainly(grads: Gradients) -> Gradients:
        pairs = [(out, grad) for out, grad in zip(outputs, grads) if grad is not None and out.requires_grad]
        if not pairs:
            return [None] * len(wanted)
        ends, weights = zip(*pairs)
        return spread(autograd.gradients(ends, chosen, weights))

    return pull_plainly


def _own_edge(tensor: Tensor) -> Tensor:
    """A tensor whose gradient is apart from that of the same tensor in another place."""
    if not tensor.requires_grad:
        tangent = autograd.unpack_dual(tensor)[1] if autograd.in_dual_level() else None
        leaf = (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()
        return leaf if tangent is None else torch.autograd.forward_ad.make_dual(leaf, tangent)
    return tensor.view_as(tensor) if tensor.layout is torch.strided and not tensor.is_nested else tensor.clone()
