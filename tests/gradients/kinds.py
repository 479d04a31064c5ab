"""One op of each kind. All of them compute `plain`, so that one oracle serves."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from declop import Mut, NoGrad, Op, WithResiduals


def plain(x, w):
    return x.sin() * w * w


def array(tensor):
    return tensor.detach().cpu().numpy()


def in_numpy(x, w):
    return torch.from_numpy(np.asarray(np.sin(array(x)) * array(w) ** 2)).to(x.device)


def gradients(grad, x, w):
    return grad * x.cos() * w * w, grad * x.sin() * 2 * w


def gradients_in_numpy(grad, x, w):
    device, (grad, x, w) = x.device, map(array, (grad, x, w))
    return tuple(torch.as_tensor(each).to(device) for each in (grad * np.cos(x) * w * w, grad * np.sin(x) * 2 * w))


class Base(Op, namespace="gradient_kinds"):
    pass


class Reference(Base):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)


class Kernel(Base):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)

    def cpu(self, x, w):
        return in_numpy(x, w)

    cuda = privateuse1 = cpu


class OpaqueBase(Base, abstract=True):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return in_numpy(x, w)

    def fake(self, x, w):
        return torch.empty_like(x)


class NoRule(OpaqueBase):
    pass


class Backward(OpaqueBase):
    def backward(self, grad, x, w):
        return gradients(grad, x, w)


class AllRules(OpaqueBase):
    def backward(self, grad, x, w):
        return gradients(grad, x, w)

    def jvp(self, tangents, x, w):
        return tangents.x * x.cos() * w * w + tangents.w * x.sin() * 2 * w

    def vmap(self, dims, x, w):
        return AllRules.apply(*torch.broadcast_tensors(x, w))


class OpaqueBackward(OpaqueBase):
    def backward_cpu(self, grad, x, w):
        return gradients_in_numpy(grad, x, w)

    backward_cuda = backward_privateuse1 = backward_cpu


class BackwardKernel(Base):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)

    def backward_cpu(self, grad, x, w):
        return gradients_in_numpy(grad, x, w)

    backward_cuda = backward_privateuse1 = backward_cpu


class SlopesBase(Base, abstract=True):
    def forward(self, x: Tensor, w: Tensor) -> WithResiduals[Tensor, tuple[Tensor, Tensor]]:
        return WithResiduals(plain(x, w), gradients(1, x, w))


class Residuals(SlopesBase):
    def backward(self, grad, x, w, residuals):
        return grad * residuals[0], grad * residuals[1]

    def jvp(self, tangents, residuals):
        return tangents.x * residuals[0] + tangents.w * residuals[1]


class ResidualsAlone(SlopesBase):
    def backward(self, grad, residuals):
        return grad * residuals[0], grad * residuals[1]


class Saved(Base):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)

    def save(self, x, w):
        return {"slopes": gradients(1, x, w)}

    def backward(self, grad, x, w, saved):
        return grad * saved["slopes"][0], grad * saved["slopes"][1]


class InPlace(Base):
    def forward(self, x: Mut[Tensor], w: Tensor) -> None:
        x.copy_(plain(x.clone(), w))


class OpaqueInPlace(Base):
    def forward(self, x: Mut[Tensor], w: Tensor) -> None:
        if x.is_cpu:
            array(x)[...] = array(in_numpy(x, w))
        else:  # NumPy cannot share this memory
            x.data.copy_(in_numpy(x, w))

    def backward(self, grad_x, x, w):
        return gradients(grad_x, x, w)


class Lists(Base):
    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        x, w = tensors
        return [x.sin(), w * w]

    def backward(self, grads, tensors):
        return [grads[0] * tensors[0].cos(), grads[1] * 2 * tensors[1]]


class Parts(NamedTuple):
    sine: Tensor
    order: Tensor
    unused: Tensor
    square: Tensor
    constant: NoGrad[Tensor]


class Several(Base):
    def forward(self, x: Tensor, w: Tensor) -> Parts:
        return Parts(x.sin(), x.argsort(), x * w, w * w, x + w)

    def backward(self, grad, x, w):
        return {"w": grad.square * 2 * w + grad.unused * x, "x": grad.sine * x.cos() + grad.unused * w}


def _on_a_view(op):
    def call(x, w):
        base = torch.stack([x + 0 * w, w])
        op.apply(base[0], w)
        return base.sum(0) - w

    return call


def _lists(x, w):
    sine, square = Lists.apply([x, w])
    return sine * square


def _several(x, w):
    parts = Several.apply(x, w)
    return parts.sine * parts.square


def _calling(op):
    return lambda x, w: op.apply(x, w)


KINDS = {
    "reference": _calling(Reference),
    "kernel": _calling(Kernel),
    "no rule": _calling(NoRule),
    "backward": _calling(Backward),
    "all rules": _calling(AllRules),
    "backward kernel": _calling(BackwardKernel),
    "all opaque": _calling(OpaqueBackward),
    "residuals": _calling(Residuals),
    "residuals alone": _calling(ResidualsAlone),
    "saved": _calling(Saved),
    "in place": _on_a_view(InPlace),
    "opaque in place": _on_a_view(OpaqueInPlace),
    "lists": _lists,
    "several": _several,
}
