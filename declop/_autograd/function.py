"""The `autograd.Function` of the general rules, and the derivatives of plain functions of tensors.

Unlike a usual Function, this one computes nothing in its `forward`. The results exist already, and it only attaches
them to the graph. It acts on one level of autograd, so the same code serves plain autograd and each `torch.func` level.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._dispatch.operator import Operator, cached_per_operator
from .._torch import autograd, memory, tracing, transforms, writes
from . import compiled_autograd

Gradients: TypeAlias = Sequence[Tensor | None]
Vjp: TypeAlias = Callable[[Sequence[Tensor], Gradients], Gradients]
"""From the saved tensors and the outputs' gradients to the inputs' gradients."""
Jvp: TypeAlias = Callable[[Gradients], Gradients]
"""From the inputs' tangents to the outputs' tangents."""
TensorFunction: TypeAlias = Callable[..., Sequence[Tensor]]


def _forward(ctx: Any, parts: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    outputs, saved, ctx.vjp, _, declare = ctx.parts = parts
    if declare is not None:
        declare(ctx)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    return tuple(outputs)


@tracing.skip_dynamo
def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():
        return None, *compiled_autograd.traced(ctx, grads)
    saved = ctx.vjp.unpack(ctx) if hasattr(ctx.vjp, "unpack") else ctx.saved_tensors
    return None, *without_hooks_or_inference_mode(ctx.vjp, saved, grads)


def without_hooks_or_inference_mode(backward: Vjp, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """Run the backward pass of a node outside inference mode and saved-tensor hooks, since it may use autograd itself.

    In inference mode autograd would give zeros. A checkpoint around the backward pass tells saved tensors apart by
    their order, which changes with the checks that are due, and so would mix them up.
    """
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), autograd.modes(False, False):
            grads = [grad.clone() if grad is not None and grad.is_inference() else grad for grad in grads]
            return without_hooks_or_inference_mode(backward, saved, grads)
    if not writes.has_saved_tensor_hooks():
        return backward(saved, grads)
    with autograd.without_saved_tensor_hooks():
        return backward(saved, grads)


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
    outputs, _, _, jvp, _ = ctx.parts
    # Autograd turns forward mode off here, which would silently stop it for the transforms further out too.
    with autograd.modes(torch.is_grad_enabled(), True):
        found = jvp(tangents)
        return tuple(torch.zeros_like(out) if tangent is None else tangent for out, tangent in zip(outputs, found))


def _prepare_for_compiled_autograd(ctx: Any) -> None:
    ctx.number = None
    if hasattr(ctx.vjp, "record"):
        compiled_autograd.prepare(ctx, ctx.vjp.replay, ctx.vjp.record)


class AutogradFunction:
    """Graphs and errors show its nodes under its name."""

    def __init__(self, name: str) -> None:
        methods: dict[str, Any] = {"forward": _forward, "backward": _backward, "jvp": _jvp}
        self._apply: TensorFunction = autograd.node(name, _prepare_for_compiled_autograd, **methods)

    def attach(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        vjp: Vjp,
        jvp: Jvp,
        declare: Callable[[Any], None] | None = None,
    ) -> Sequence[Tensor]:
        """Make `outputs` depend on `inputs`, at the innermost level. Only `saved` and `vjp` outlive this call.

        `declare` gets the node's context, to tell it of the inputs that were written.
        """
        parts = [outputs, saved, vjp, jvp, declare]
        try:
            if not transforms.active():
                return self._apply(parts, *inputs)
            with autograd.nodes_allowed():
                return self._apply(parts, *inputs)
        finally:
            parts.clear()


@cached_per_operator
def function_for(operator: Operator) -> AutogradFunction:
    return AutogradFunction(operator.title)


def with_room_for_tangent(output: Tensor) -> Tensor:
    """Autograd copies each tangent into a tensor with the strides of its primal, so that must not be expanded.

    Under `functionalize` that copy has no derivative. Autograd skips it if both tensors have the same layout and fill
    their storage, so the output is always cloned there.
    """
    return output.clone() if memory.is_expanded(output) or "Functionalize" in transforms.kinds() else output


def may_differentiate(tensors: Sequence[Tensor]) -> bool:
    """Whether some level may want the derivative of what is computed from these tensors."""
    if autograd.in_dual_level() or (transforms.active() and not {"Grad", "Jvp"}.isdisjoint(transforms.kinds())):
        return True
    return torch.is_grad_enabled() and any(
        transforms.innermost(tensor).requires_grad or transforms.is_legacy_batched(tensor) for tensor in tensors
    )


def vjp(function: TensorFunction, tensors: Sequence[Tensor], wanted: Sequence[bool], grads: Gradients) -> Gradients:
    """Run a function, and give the gradients of the `wanted` tensors. With no `grads`, it only runs under autograd.

    An output whose gradient is None is left out, since a zero in its place times an infinite derivative is NaN.
    """
    tensors = [transforms.unwrap_if_dead(tensor) for tensor in tensors]
    chosen = [tensor for tensor, want in zip(tensors, wanted) if want]
    present = [grad for grad in grads if grad is not None]

    def of_chosen(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        outputs = function(*(next(remaining) if want else tensor for tensor, want in zip(tensors, wanted)))
        return [output for output, grad in zip(outputs, grads) if grad is not None] if present else list(outputs)

    found: Gradients = [None] * len(chosen)
    with autograd.without_saved_tensor_hooks():
        if transforms.active():
            run_backward = torch.func.vjp(of_chosen, *chosen)[1]
            found = run_backward(present) if present else found
        else:
            with torch.enable_grad():
                chosen = [_own_edge(tensor) for tensor in chosen]
                outputs = of_chosen(*chosen)
            found = autograd.gradients(outputs, chosen, present)
            # The function that `func.vjp` returns runs in grad mode even if nothing requires a gradient. The gradients
            # would then have a history that leads only to the leaves made above.
            is_constant = torch.is_grad_enabled() and not may_differentiate([*tensors, *present])
            if is_constant and not autograd.leaves_behind(outputs, chosen):
                found = [None if grad is None else grad.detach() for grad in found]
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def _own_edge(tensor: Tensor) -> Tensor:
    """A tensor whose gradient is apart from that of the same tensor in another place."""
    if not tensor.requires_grad:
        tangent = autograd.unpack_dual(tensor)[1] if autograd.in_dual_level() else None
        leaf = (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()
        return leaf if tangent is None else torch.autograd.forward_ad.make_dual(leaf, tangent)
    return tensor.view_as(tensor) if tensor.layout is torch.strided and not tensor.is_nested else tensor.clone()
