"""Kernels with `numpy=True`, and ops with `linear=`."""

import torch
from torch import Tensor

import declop
from declop import Mut, Op, Opaque, WithResiduals

from ..bodies import differentiable, each, tupled
from ..kinds import Pair, kind, opaque_vjp, opaquely, reference, require_fake, through_numpy


def tensors(arrays):
    return each(torch.tensor, arrays) if isinstance(arrays, tuple) else torch.tensor(arrays)


def awkward(tensor):
    """The values as NumPy may give them: in double precision, in Fortran order with negative strides, and read-only."""
    if differentiable([tensor]):
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    array = tensor.numpy(force=True)
    if not array.ndim:
        return array[()]
    array = array[::-1].copy(order="F")[::-1]
    array.flags.writeable = False
    return array


def numpy_base(body):
    require_fake(body)

    class OnArrays(Op, abstract=True):
        @declop.kernel("cpu", numpy=True)
        def cpu(self, x, y):
            return each(awkward, body.fn(tensors(x), tensors(y)))

        @declop.kernel("cpu", numpy=True, backward=True)
        def backward_cpu(self, grad, x, y):
            return each(awkward, opaque_vjp(body, tensors(grad), tensors(x), tensors(y)))

        def cuda(self, x, y):
            return opaquely(body.fn, x, y)

        def backward_cuda(self, grad, x, y):
            return opaque_vjp(body, grad, x, y)

    return OnArrays


@kind()
def numpy_kernels(body, name):
    class NumPyKernels(numpy_base(body), name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation:
            return body.fn(x, y)

    return NumPyKernels


@kind(refuses=lambda modes: modes not in ("", "r"))
def numpy_alone(body, name):
    class NumPyAlone(numpy_base(body), name=name):
        def forward(self, x: Tensor, y: Tensor) -> body.annotation: ...

        def fake(self, x, y):
            return each(torch.empty_like, body.fn(x, y))

    return NumPyAlone


@kind(residuals=1, refuses=lambda modes: modes not in ("", "r"))
def numpy_object(body, name):
    """Its residual holds the very arrays that the kernel takes and returns."""
    require_fake(body)

    class NumPyObject(Op, name=name):
        def forward(self, x: Tensor, y: Tensor) -> WithResiduals[body.annotation, Opaque[tuple]]: ...

        def fake(self, x, y):
            return WithResiduals(each(torch.empty_like, body.fn(x, y)), None)

        @declop.kernel("cpu", numpy=True)
        def cpu(self, x, y):
            result = each(lambda tensor: tensor.numpy(force=True).copy(), body.fn(tensors(x), tensors(y)))
            return WithResiduals(result, (x, y, result))

        @declop.kernel("cpu", numpy=True, backward=True)
        def backward_cpu(self, grad, residuals):
            return each(awkward, opaque_vjp(body, tensors(grad), *tensors(residuals[:2])))

        def cuda(self, x, y):
            return WithResiduals(opaquely(body.fn, x, y), (x, y))

        def backward_cuda(self, grad, residuals):
            return opaque_vjp(body, grad, *residuals)

    return NumPyObject


@kind(writes=True)
def numpy_writes(body, name):
    require_fake(body)

    def plain(x, y):
        return body.fn(x.mul_(2), y)

    class NumPyWrites(Op, name=name):
        def forward(self, x: Mut[Tensor], y: Tensor) -> body.annotation:
            return plain(x, y)

        @declop.kernel("cpu", numpy=True)
        def cpu(self, x, y):
            x *= 2
            return each(awkward, body.fn(tensors(x), tensors(y)))

    def call(function, x, y):
        x = x.clone()
        return (*tupled(function(x, y)), x)

    return Pair(NumPyWrites, plain, call)


# A body is not linear. So these ops are linear maps, which are applied to its results.


def on_results(body, name, op, plain, apply):
    # Autocast would act on a body outside any op, and the expected values are computed without it.
    as_op = reference(body, f"{name}_body").apply

    def call(function, x, y):
        is_cast = torch.is_autocast_enabled(x.device.type)
        results = zip(tupled((as_op if is_cast else body.fn)(x, y)), body.has_gradient)
        return tuple(apply(function, result, y) if has_gradient else result for result, has_gradient in results)

    return Pair(op, plain, call)


def mixed(z, shift=1):
    """With the opposite shift, it is its own adjoint. It is linear only over the reals."""
    factor = 0.5 + 0.25j * shift if z.is_complex() else 0.5
    return (z.flatten().roll(shift) * factor + z.conj().flatten()).reshape(z.shape)


@kind()
def linear(body, name):
    """It has no body, and yet refuses no derivative."""

    class Linear(Op, name=name, linear="z"):
        def forward(self, z: Tensor) -> Tensor: ...

        def fake(self, z):
            return z.new_empty(z.shape)

        def cpu(self, z):
            return mixed(through_numpy(z))

        def backward_cpu(self, grad):
            return mixed(through_numpy(grad), -1)

        cuda, backward_cuda = cpu, backward_cpu

    return on_results(body, name, Linear, mixed, lambda function, result, y: function(result))


def scaled(z, w):
    return mixed(z) * w.cos().mean()


@kind()
def linear_with_a_parameter(body, name):
    """The derivatives that linearity does not give come from `forward`."""

    class Scaled(Op, name=name, linear="z"):
        def forward(self, z: Tensor, w: Tensor) -> Tensor:
            return scaled(z, w)

        def backward_cpu(self, grad, z, w):
            grad, z, w = map(through_numpy, (grad, z, w))
            dz = mixed(grad * w.cos().mean().conj(), -1)
            return dz, -(grad * mixed(z).conj()).sum() * w.sin().conj() / w.numel()

        backward_cuda = backward_cpu

    return on_results(body, name, Scaled, scaled, lambda function, result, y: function(result, _like(y, result)))


def _like(y, result):
    return (y if result.is_complex() else y.real).to(result.dtype)
