"""Ops that `from_function` makes of an `autograd.Function`."""

import torch
from torch import Tensor

from declop import from_function

from ..kinds import kind, opaque_vjp, opaquely


def without_autocast(function, x, *others):
    """Autocast acts inside a Function, but the expected values are computed without it."""
    with torch.autocast(x.device.type, enabled=False):
        return function(x, *others)


@kind(residuals=2)
def function_saving_arguments(body, name):
    class SavesArguments(torch.autograd.Function):
        @staticmethod
        def forward(x: Tensor, y: Tensor) -> body.annotation:
            return without_autocast(body.fn, x, y)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, *grads):
            found = body.vjp(*ctx.saved_tensors, body.pack(grads))
            return tuple(grad if is_needed else None for grad, is_needed in zip(found, ctx.needs_input_grad))

    return from_function(SavesArguments, name=name)


@kind(residuals=2, refuses=lambda modes: len(modes) > 1)
def function_with_attributes(body, name):
    class Attributes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, y: Tensor) -> body.annotation:
            ctx.kept, ctx.scale, ctx.shape = {"x": (2 * x).flatten(), "y": y}, 0.5, x.shape
            return without_autocast(body.fn, x, y)

        @staticmethod
        def backward(ctx, *grads):
            return body.vjp(ctx.kept["x"].view(ctx.shape) * ctx.scale, ctx.kept["y"], body.pack(grads))

    return from_function(Attributes, name=name)


@kind(residuals=2, refuses=lambda modes: modes not in ("", "r"))
def opaque_function(body, name):
    class InNumPy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, y: Tensor) -> body.annotation:
            ctx.save_for_backward(x, y)
            return without_autocast(lambda *args: opaquely(body.fn, *args), x, y)

        @staticmethod
        def backward(ctx, *grads):
            return opaque_vjp(body, body.pack(grads), *ctx.saved_tensors)

    return from_function(InNumPy, name=name)
