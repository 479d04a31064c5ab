"""Kernels with declarations and `out`, several backward kernels, and the blocks that choose among them."""

import torch
from torch import Tensor

import declop
from declop import Mut, Op
from declop._dispatch import forcing

from ..bodies import tupled
from ..kinds import Pair, contiguous, kind, opaque_vjp, opaquely, require_fake
from ..uses import inside, use

DOUBLE = torch.float64, torch.complex128


def on_each_device(**options):
    return lambda method: declop.kernel("cpu", **options)(declop.kernel("cuda", **options)(method))


def require_contiguous(*values):
    assert all(tensor.is_contiguous() for value in values for tensor in tupled(value) if tensor is not None)


@kind()
def declared_kernels(body, name):
    require_fake(body)

    class Declared(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return contiguous(body.fn(x, y))

        @on_each_device(priority=2, requires="not_installed")
        def absent(self, x, y):
            raise AssertionError

        @on_each_device(priority=1, dtypes=DOUBLE, contiguous=True)
        def fills(self, x, y, *, out):
            require_contiguous(x, y, out)
            for buffer, value in zip(tupled(out), tupled(opaquely(body.fn, x, y)), strict=True):
                assert (buffer.shape, buffer.dtype) == (value.shape, value.dtype)
                buffer.copy_(value)

        @on_each_device(when=lambda op, x, y: x.dim() > 1 or declop.Unsupported("a vector"))
        def spare(self, x, y):
            return opaquely(body.fn, x, y)

    return Declared


@kind()
def declining_backward(body, name):
    """Where both decline, the gradient comes from `forward`."""

    class Declining(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

        @on_each_device(backward=True, priority=1, contiguous=True, when=lambda op, grad, x, y: x.dim() > 1)
        def flat_backward(self, grad, x, y):
            require_contiguous(grad, x, y)
            return opaque_vjp(body, grad, x, y)

        @on_each_device(backward=True, dtypes=torch.float64)
        def spare_backward(self, grad, y, x, needs):
            dx, dy = opaque_vjp(body, grad, x, y)
            return dx if needs.x else None, dy if needs.y else None

    return Declining


@kind()
def kernels_beside_backward(body, name):
    class Beside(declining_backward(body, f"{name}_parent"), name=name):
        def backward(self, grad, x, y):
            return body.vjp(x, y, grad)

    return Beside


@kind(writes=True)
def writes_contiguous(body, name):
    def plain(x, y):
        return body.fn(x.mul_(2), y)

    class WritesCopy(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Tensor) -> body.annotation:
            return contiguous(plain(x, y))

        @on_each_device(contiguous=True)
        def flat(self, x, y):
            x.view(-1).mul_(2)
            return opaquely(body.fn, x, y)

    def call(function, x, y):
        x = x.clone()
        return (*tupled(function(x, y)), x)

    return Pair(WritesCopy, plain, call)


@use(around_compiled=True)
def preferred(fn, randomness):
    return inside(lambda: declop.prefer("absent", "spare"), fn)


class _Tuning:
    def chooser(self, operator):
        return lambda *flat: "spare_backward" if operator.forward_op else "spare"


@use(around_compiled=True)
def tuned(fn, randomness):
    return inside(lambda: forcing.Tuned(_Tuning()), fn)
