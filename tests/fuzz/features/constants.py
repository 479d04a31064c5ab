"""Ops with a `NoGrad` argument or result that depends on what is being differentiated, and is a constant even so."""

import torch
from torch import Tensor

from declop import Mut, NoGrad, Op

from ..bodies import tupled
from ..kinds import Pair, contiguous, kind, opaque_vjp, opaquely


def factor_of(x):
    """It is near 1, which keeps `x * factor` in the domain of most bodies."""
    return 1 - x.real.sin().square() / 16


def with_constant(body, op):
    def plain(x, y, factor):
        return body.fn(x * factor.detach(), y)

    return Pair(op, plain, lambda function, x, y: function(x, y, factor_of(x)))


def scaled(body):
    class Scaled(Op, abstract=True):
        def forward(self, x: Tensor, y: Tensor, factor: NoGrad[Tensor]) -> body.annotation:
            return body.fn(x * factor, y)

    return Scaled


@kind()
def constant(body, name):
    class Constant(scaled(body), name=name):
        pass

    return with_constant(body, Constant)


@kind()
def constant_backward(body, name):
    class ConstantBackward(scaled(body), name=name):
        def backward(self, grad, x, y, factor):
            dx, dy = body.vjp(x * factor, y, grad)
            return dx * factor, dy

    return with_constant(body, ConstantBackward)


@kind()
def constant_saved(body, name):
    class ConstantSaved(scaled(body), name=name):
        def save(self, factor):
            return factor

        def backward(self, grad, x, y, saved):
            dx, dy = body.vjp(x * saved, y, grad)
            return dx * saved, dy

    return with_constant(body, ConstantSaved)


@kind()
def constant_kernel(body, name):
    class ConstantKernel(scaled(body), name=name):
        def backward_cpu(self, grad, x, y, factor):
            dx, dy = opaque_vjp(body, grad, x * factor, y)
            return dx * factor, dy

        backward_cuda = backward_cpu

    return with_constant(body, ConstantKernel)


@kind()
def constant_jvp(body, name):
    class ConstantJvp(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, factor: NoGrad[Tensor]) -> body.annotation:
            return opaquely(body.fn, x * factor, y)

        def fake(self, x, y, factor):
            return contiguous(body.fn(x * factor, y))

        def jvp(self, tangents, x, y, factor):
            return body.jvp(x * factor, y, tangents.x * factor, tangents.y)

    return with_constant(body, ConstantJvp)


@kind(writes=True)
def constant_written(body, name):
    def plain(x, y, factor):
        results = body.fn(x * factor.detach().clone(), y.clone())
        factor.detach().mul_(0.5)
        return results

    class ConstantWritten(Op, name=name):
        def forward(self, x: Tensor, y: Tensor, factor: Mut[NoGrad[Tensor]]) -> body.annotation:
            return plain(x, y, factor)

        def backward(self, grad, x, y, factor):
            dx, dy = body.vjp(x * factor, y, grad)
            return dx * factor, dy

    def call(function, x, y):
        factor = factor_of(x.detach())
        return *tupled(function(x, y, factor)), factor

    return Pair(ConstantWritten, plain, call)


@kind(class_only=True)
def constant_result(body, name):
    """As an attention kernel does with its log-sum-exp, `backward` takes a result that has no gradient."""

    def plain(x, y):
        return body.fn(x, y), 2 * x.detach()

    class ConstantResult(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> tuple[body.annotation, NoGrad[Tensor]]:
            return body.fn(x, y), 2 * x

        def backward(self, grad, x, y, result):
            return body.vjp(result[1] / 2, y, grad)

    def call(function, x, y):
        results, doubled = function(x, y)
        return *tupled(results), torch.sin(doubled) * x

    return Pair(ConstantResult, plain, call)
