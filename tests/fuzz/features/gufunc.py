"""Ops with `gufunc=`. A body knows nothing of leading dimensions, so the kernels here loop over them."""

import itertools

import torch
from torch import Tensor

from declop import Op, WithResiduals

from ..bodies import each, tupled
from ..kinds import contiguous, kind, opaque_vjp, opaquely


class Broadcasting:
    """The core dimensions are all those of the body's own arguments and results. No two need be equal."""

    def __init__(self, body):
        self.body, (x, y) = body, body.inputs[0]
        self.ranks, self.result_ranks = (x.dim(), y.dim()), [result.dim() for result in tupled(body.fn(x, y))]

    def signature(self, residual=False):
        def entry(name, rank):
            return f"({','.join(f'{name}{dim}' for dim in range(rank))})"

        results = [entry(f"r{index}_", rank) for index, rank in enumerate(self.result_ranks)]
        results += [entry("x", self.ranks[0])] if residual else []
        return f"{entry('x', self.ranks[0])},{entry('y', self.ranks[1])}->{','.join(results)}"

    def leading(self, x, y):
        return torch.broadcast_shapes(*(t.shape[: t.dim() - rank] for t, rank in zip((x, y), self.ranks)))

    def expanded(self, x, y):
        return [t.expand((*self.leading(x, y), *t.shape[t.dim() - rank :])) for t, rank in zip((x, y), self.ranks)]

    def looped(self, function, x, y, *grads):
        """A tuple of results."""
        leading = self.leading(x, y)
        if not leading:
            return tupled(function(x, y, *grads))
        arguments = [*self.expanded(x, y), *grads]
        indices = itertools.product(*map(range, leading))
        rows = [tupled(function(*(each(lambda t, i=index: t[i], a) for a in arguments))) for index in indices]
        return tuple(torch.stack(column).unflatten(0, leading) for column in zip(*rows))

    def forward(self, x, y):
        return contiguous(self.body.pack(self.looped(self.body.fn, x, y)))

    def backward(self, grad, x, y):
        return self.looped(lambda x, y, grad: opaque_vjp(self.body, grad, x, y), x, y, grad)


@kind()
def gufunc_kernels(body, name):
    broadcasting = Broadcasting(body)

    class GufuncKernels(Op, name=name, gufunc=broadcasting.signature()):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return broadcasting.forward(x, y)

        def cpu(self, x, y):
            return opaquely(broadcasting.forward, x, y)

        def backward_cpu(self, grad, x, y):
            return broadcasting.backward(grad, x, y)

        cuda, backward_cuda = cpu, backward_cpu

    return GufuncKernels


@kind(residuals=1, refuses=lambda modes: modes not in ("", "r"))
def gufunc_residuals(body, name):
    broadcasting = Broadcasting(body)

    class GufuncResiduals(Op, name=name, gufunc=broadcasting.signature(residual=True)):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, Tensor]:
            doubled = opaquely(lambda x, y: 2 * broadcasting.expanded(x, y)[0], x, y)
            return WithResiduals(opaquely(broadcasting.forward, x, y), doubled)

        def fake(self, x, y):
            return WithResiduals(broadcasting.forward(x, y), contiguous(broadcasting.expanded(x, y)[0]))

        def backward_cpu(self, grad, y, residuals):
            return broadcasting.backward(grad, residuals / 2, y)

        backward_cuda = backward_cpu

    return GufuncResiduals
