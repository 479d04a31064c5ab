"""The computations that ops are made from. Each takes two tensors, and returns a tensor or a tuple of them.

The bodies here are small, accept any size and dtype, and most have derivatives in plain torch code. The rest come from
opinfo.py, and take their derivatives from `torch.func`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, func


class Discard(Exception):
    """The case cannot tell us anything about declop."""


@contextlib.contextmanager
def discarding(reason):
    try:
        yield
    except Discard:
        raise
    except Exception as error:
        raise Discard(reason) from error


def tupled(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def differentiable(tensors):
    return tuple(tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())


def each(function, results):
    """Map over a tensor or a tuple, in which None stays None."""
    if isinstance(results, Tensor):
        return function(results)
    return tuple(None if result is None else function(result) for result in results)


class Body:
    def __init__(self, fn, inputs, vjp=None, jvp=None):
        """`inputs` holds an (x, y) for each run. `vjp(x, y, grad)` and `jvp(x, y, dx, dy)` are optional."""
        self.fn, self.inputs = fn, inputs
        example = fn(*inputs[0])
        self.single = isinstance(example, Tensor)
        self.has_gradient = [bool(differentiable([result])) for result in tupled(example)]
        self.annotation = Tensor if self.single else tuple[tuple(Tensor for _ in example)]
        self.vjp, self.jvp = vjp or self._func_vjp, jvp or self._func_jvp

    def pack(self, results):
        return results[0] if self.single else tuple(results)

    def floating(self, x, y):
        return differentiable(tupled(self.fn(x, y)))

    def _func_vjp(self, x, y, grad):
        grads = tuple(g for g, wanted in zip(tupled(grad), self.has_gradient) if wanted)
        return func.vjp(self.floating, x, y)[1](grads)

    def _func_jvp(self, x, y, dx, dy):
        tangents = iter(transposed_vjp(self.floating, (x, y), (dx, dy)))
        return self.pack([next(tangents) if wanted else None for wanted in self.has_gradient])


def transposed_vjp(fn, primals, tangents):
    """A jvp by reverse mode alone. Unlike `func.jvp`, it may run inside a `dual_level`."""
    results, vjp = func.vjp(fn, *primals)
    return func.vjp(vjp, each(torch.zeros_like, results))[1](tangents)[0]


@dataclass(frozen=True)
class Formula:
    fn: Callable
    vjp: Callable | None = None
    jvp: Callable | None = None
    y_is_row: bool = False
    real_only: bool = False
    forward_only: bool = False  # it tests what a second run of `forward` sees, so it suits no op with other methods

    def body(self, seed, dtype, device):
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, dtype=dtype, generator=generator).to(device)

        inputs = [(draw(n, n), draw(n) if self.y_is_row else draw(n, n)) for n in (3, 4)]
        return Body(self.fn, inputs, self.vjp, self.jvp)


def _squared_modulus(z):
    return (z * z.conj()).real


FORMULAS = {
    "product": Formula(
        lambda x, y: x.sin() * y.conj(),
        lambda x, y, g: (g * x.cos().conj() * y, g.conj() * x.sin()),
        lambda x, y, dx, dy: dx * x.cos() * y.conj() + x.sin() * dy.conj(),
    ),
    "matmul": Formula(
        lambda x, y: x @ y.mH @ x,
        lambda x, y, g: (g @ x.mH @ y + y @ x.mH @ g, x @ g.mH @ x),
        lambda x, y, dx, dy: dx @ y.mH @ x + x @ dy.mH @ x + x @ y.mH @ dx,
    ),
    "two_results": Formula(
        lambda x, y: (x * y, x.exp()),
        lambda x, y, g: (g[0] * y.conj() + g[1] * x.exp().conj(), g[0] * x.conj()),
        lambda x, y, dx, dy: (dx * y + x * dy, dx * x.exp()),
    ),
    "separate_results": Formula(
        lambda x, y: (x.sin(), y * y),
        lambda x, y, g: (g[0] * x.cos().conj(), 2 * g[1] * y.conj()),
        lambda x, y, dx, dy: (dx * x.cos(), 2 * dy * y),
    ),
    "integer_result": Formula(
        lambda x, y: (x * x * y, x.real.argmax(0)),
        lambda x, y, g: (2 * g[0] * (x * y).conj(), g[0] * (x * x).conj()),
        lambda x, y, dx, dy: (2 * dx * x * y + x * x * dy, None),
    ),
    "real_scalar": Formula(
        lambda x, y: _squared_modulus(x * y).sum(),
        lambda x, y, g: (2 * g * x * _squared_modulus(y), 2 * g * y * _squared_modulus(x)),
        lambda x, y, dx, dy: 2 * ((x * y).conj() * (dx * y + x * dy)).real.sum(),
    ),
    "unused_argument": Formula(
        lambda x, y: x * x * x,
        lambda x, y, g: (3 * g * (x * x).conj(), None),
        lambda x, y, dx, dy: 3 * dx * x * x,
    ),
    "returns_views": Formula(
        lambda x, y: (x, y.mH),
        lambda x, y, g: (g[0], g[1].mH),
        lambda x, y, dx, dy: (dx, dy.mH),
    ),
    "broadcast": Formula(
        lambda x, y: x * x * y,
        lambda x, y, g: (2 * g * (x * y).conj(), g * (x * x).conj()),  # the gradient of y is left for declop to sum
        lambda x, y, dx, dy: 2 * dx * x * y + x * x * dy,
        y_is_row=True,
    ),
    "correlation": Formula(lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y).conj()), real_only=True),
    "branches_on_data": Formula(lambda x, y: x.sin() * y if x.real.sum() > 0 else x * y.cos()),
    "inner_grad": Formula(lambda x, y: func.grad(lambda z: (z.sin() * y).real.sum())(x)),
    "detaches": Formula(lambda x, y: x.sin() * y + x * y.detach(), forward_only=True),
    "tests_identity": Formula(lambda x, y: x.sin() * y if x is y else x * y.cos(), forward_only=True),
    "singular_result": Formula(lambda x, y: (x * y, (x - x.detach()).sqrt()), forward_only=True),
}
