"""Ops that keep an `Opaque` object for `backward`, or nothing but a shape."""

from torch import Tensor

from declop import Op, Opaque, WithResiduals

from ..bodies import tupled
from ..kinds import Pair, contiguous, kind, opaque_vjp, opaquely, through_numpy
from .gufunc import Broadcasting


def keeping_an_object(body):
    class KeepsAnObject(Op, abstract=True):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, Opaque[dict]]:
            return WithResiduals(opaquely(body.fn, x, y), {"x": opaquely(Tensor.clone, x)})

        def fake(self, x, y):
            return WithResiduals(contiguous(body.fn(x, y)), None)

    return KeepsAnObject


@kind(residuals=1, refuses=lambda modes: modes not in ("", "r"))
def object_residual(body, name):
    class ObjectResidual(keeping_an_object(body), name=name):
        def backward_cpu(self, grad, y, residuals):
            return opaque_vjp(body, grad, residuals["x"], y)

        backward_cuda = backward_cpu

    return ObjectResidual


@kind(residuals=1)
def object_residual_every_order(body, name):
    class EveryOrder(keeping_an_object(body), name=name):
        def backward_cpu(self, grad, x, y, residuals):
            return opaque_vjp(body, grad, residuals["x"], y)

        backward_cuda = backward_cpu

        def backward(self, grad, x, y):
            return body.vjp(x, y, grad)

    return EveryOrder


@kind(residuals=1, refuses=lambda modes: modes not in ("", "r"))
def gufunc_object_residual(body, name):
    broadcasting = Broadcasting(body)

    class GufuncObject(Op, name=name, gufunc=broadcasting.signature()):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, Opaque[list]]:
            return WithResiduals(opaquely(broadcasting.forward, x, y), [through_numpy(x)])

        def fake(self, x, y):
            return WithResiduals(broadcasting.forward(x, y), None)

        def backward_cpu(self, grad, y, residuals, shapes):
            assert residuals[0].shape == shapes.x
            return broadcasting.backward(grad, residuals[0], y)

        backward_cuda = backward_cpu

    return GufuncObject


@kind()
def takes_shapes(body, name):
    def plain(x, y, z):
        return *tupled(body.fn(x, y)), z.sum()

    class TakesShapes(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, ...]:
            return plain(x, y, z)

        def backward(self, grad, x, y, shapes):
            return *body.vjp(x, y, body.pack(grad[:-1])), grad[-1] * x.new_ones(shapes.z)

    return Pair(TakesShapes, plain, lambda function, x, y: function(x, y, 2 * x[None]))
