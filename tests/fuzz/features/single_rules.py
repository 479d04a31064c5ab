"""Ops with one method or keyword that the other kinds have only beside others."""

import torch
from torch import Tensor

from declop import Op

from ..bodies import each, tupled
from ..kinds import Pair, kind, opaque_base, reference


@kind(forward_only=True, runs_once=True)
def effects_alone(body, name):
    return reference(body, name, effects=True)


@kind()
def jvp_beside_forward(body, name):
    class JvpBesideForward(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def jvp(self, tangents, x, y):
            return body.jvp(x, y, tangents.x, tangents.y)

    return JvpBesideForward


@kind()
def vmap_alone(body, name):
    class VmapAlone(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        def vmap(self, dims, x, y):
            size = len(x if dims.x else y)
            rows = [tupled(body.fn(x[i] if dims.x else x, y[i] if dims.y else y)) for i in range(size)]
            return body.pack([torch.stack(column) for column in zip(*rows)])

    return VmapAlone


@kind()
def surrogate(body, name):
    """The value is the body's, and the derivative that of twice the body."""

    def plain(x, y):
        return each(lambda result: 2 * result - result.detach(), body.fn(x, y))

    class Surrogate(opaque_base(body), name=name, surrogate=True):
        def backward(self, grad, x, y):
            return each(lambda gradient: 2 * gradient, body.vjp(x, y, grad))

    return Pair(Surrogate, plain)


@kind()
def optional_arguments(body, name):
    def plain(x, absent, y, *, shift=None):
        return body.fn(x + (0 if shift is None else shift), y)

    class OptionalArguments(Op, name=name):
        def forward(
            self, x: Tensor, absent: Tensor | None, y: Tensor | None, *, shift: Tensor | None = None
        ) -> body.annotation:
            return plain(x, absent, y, shift=shift)

        def backward(self, grad, x, y, shift):
            dx, dy = body.vjp(x + shift, y, grad)
            return {"x": dx, "absent": None, "y": dy, "shift": dx}

    return Pair(OptionalArguments, plain, lambda function, x, y: function(x / 2, None, y, shift=x / 2))
