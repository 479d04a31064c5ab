"""One op of each kind, in code that never waits for a device. Each function defines a new op, so that its first calls
are still to come, and returns a function that equals `plain`."""

import random

import torch
from torch import Tensor

import declop
from declop import HigherOrderOp, Mut, Op, Opaque, Scratch, View, WithResiduals

KINDS = {}


def kind(define):
    KINDS[define.__name__] = define
    return define


def plain(x, w):
    return x.sin() * w * w


def gradients(grad, x, w):
    return grad * x.cos() * w * w, grad * x.sin() * 2 * w


class Plain(Op, abstract=True):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)


@kind
def kernel():
    class Kernel(Plain):
        def cpu(self, x, w):
            return x.sin() * w.square()

        cuda = privateuse1 = cpu

    return Kernel.apply


@kind
def declared_kernel():
    class Declared(Plain, gufunc="(n),(n)->(n)"):
        @declop.kernel("cuda", contiguous=True, dtypes=(torch.float32,))
        @declop.kernel("privateuse1", contiguous=True, dtypes=(torch.float32,))
        def fills(self, x, w, *, out):
            out.copy_(plain(x, w))

    return Declared.apply


@kind
def view_and_workspace():
    class Identity(Op):
        def forward(self, x: Tensor, workspace: Scratch[Tensor]) -> View[Tensor]:
            workspace.zero_()
            return x

        def backward(self, grad):
            return grad

    return lambda x, w: Identity.apply(plain(x, w), torch.empty(2, device=x.device))


@kind
def written_backward():
    class WrittenBackward(Plain):
        def backward(self, grad, x, w):
            return gradients(grad, x, w)

    return WrittenBackward.apply


@kind
def backward_kernel():
    class BackwardKernel(Plain):
        def backward_cpu(self, grad, x, w):
            return gradients(grad, x, w)

        backward_cuda = backward_privateuse1 = backward_cpu

    return BackwardKernel.apply


@kind
def linear():
    class Linear(Op, linear="s"):
        def forward(self, s: Tensor, w: Tensor) -> Tensor:
            return s * w * w

        def backward_cpu(self, grad, s, w):
            return grad * w * w, grad * s * 2 * w

        backward_cuda = backward_privateuse1 = backward_cpu

    return lambda x, w: Linear.apply(x.sin(), w)


@kind
def opaque_linear():
    class Flip(Op, linear="x", gufunc="(n)->(n)"):
        def forward(self, x: Tensor) -> Tensor: ...

        def cpu(self, x):
            return x.flip(-1)

        def backward_cpu(self, grad):
            return grad.flip(-1)

        cuda = privateuse1 = cpu
        backward_cuda = backward_privateuse1 = backward_cpu

    return lambda x, w: Flip.apply(Flip.apply(plain(x, w)))


@kind
def surrogate():
    class Surrogate(Plain, surrogate=True):
        def backward(self, grad, x, w):
            return gradients(grad, x, w)

    return Surrogate.apply


@kind
def residuals():
    class Residuals(Op):
        def forward(self, x: Tensor, w: Tensor) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
            return WithResiduals(plain(x, w), gradients(1, x, w))

        def backward(self, grad, x, w, residuals):
            return grad * residuals[0], grad * residuals[1]

    return Residuals.apply


@kind
def no_recompute():
    class NoRecompute(Plain, recompute=False):
        pass

    return NoRecompute.apply


@kind
def reads_requires_grad():
    class ReadsRequiresGrad(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w) if x.requires_grad else w * w * x.sin()

    return ReadsRequiresGrad.apply


@kind
def mentions_a_generator():
    class MentionsGenerator(Op):
        noise: float = 0.0

        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w) * (1 + self.noise * random.random() if self.noise else 1)

    return MentionsGenerator.apply


@kind
def opaque_module():
    class WithModule(Op):
        def forward(self, x: Tensor, w: Tensor, layer: Opaque[torch.nn.Module]) -> Tensor:
            return layer(plain(x, w))

    layer = torch.nn.Identity()
    return lambda x, w: WithModule.apply(x, w, layer)


@kind
def in_place():
    class InPlace(Op):
        def forward(self, x: Mut[Tensor], w: Tensor, spare: Mut[Tensor]) -> None:
            x.copy_(plain(x.clone(), w))

    def call(x, w):
        x, spare = x + 0 * w, 0 * w
        InPlace.apply(x, w, spare)
        return x + spare

    return call


@kind
def write_without_a_gradient():
    class Track(Op):
        def forward(self, x: Tensor, w: Tensor, total: Mut[Tensor]) -> Tensor:
            total.add_(x.detach())
            return plain(x, w)

        def backward(self, grad, x, w):
            return *gradients(grad, x, w), None

    return lambda x, w: Track.apply(x, w, torch.zeros_like(x))


@kind
def unknown_writes():
    class Unknown(Op, mutates="unknown"):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w)

    return lambda x, w: Unknown.apply(x * 1, w)


@kind
def unknown_writes_and_backward():
    class UnknownWithBackward(Op, mutates="unknown"):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w)

        def backward(self, grad, x, w):
            return gradients(grad, x, w)

    return lambda x, w: UnknownWithBackward.apply(x * 1, w)


@kind
def random_kernel():
    class Draws(Op, random=True):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return plain(x, w) + torch.rand(x.shape, device=x.device).floor()

        cpu = cuda = privateuse1 = forward

    return Draws.apply


@kind
def effects():
    class Effects(Plain, effects=True):
        pass

    return Effects.apply


@kind
def closed_over_tensor():
    class Scales(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return torch.func.vjp(fn, x)[1](grad)[0]

    return lambda x, w: Scales.apply(lambda x: plain(x, w), x)
