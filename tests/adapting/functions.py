"""Functions as people write them. `CASES` has each with a function that makes its arguments from a size."""

import collections
import functools

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

CASES = {}


def case(arguments):
    def register(function):
        CASES[function.__name__] = function, arguments
        return function

    return register


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def one(size):
    return (floats(size),)


def two(size):
    return floats(size), floats(size)


@case(lambda size: (floats(size), floats(size), size / 2))
class SavesArguments(Function):
    @staticmethod
    def forward(ctx, x, weight, gain=2):
        ctx.save_for_backward(x, weight)
        ctx.gain = gain
        return (x * weight).sin() * gain

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        inner = grad * (x * weight).cos() * ctx.gain
        return inner * weight, inner * x if ctx.needs_input_grad[1] else None, None, None, None


@case(one)
class SavesResult(Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


Settings = collections.namedtuple("Settings", "rows act")


@case(lambda size: (floats(size, 3), -1 - size % 2, "mean"))
class Attributes(Function):
    """The number and the shapes of the tensors on ctx depend on the arguments."""

    @classmethod
    def forward(cls, ctx, x, dim, reduction):
        ctx.dim, ctx.shape, ctx.dtype, ctx.reduction = dim % x.dim(), x.shape, x.dtype, reduction
        ctx.more = {"scale": x.shape[dim] ** -0.5, "settings": Settings(slice(0, len(x)), torch.cos)}
        ctx.halves = [x / 2] if dim == -1 else [x[:1] / 2, x[1:] / 2]
        return x.sin().sum(dim) * ctx.more["scale"]

    @classmethod
    def backward(cls, ctx, grad):
        assert (ctx.dtype, ctx.reduction, type(ctx.shape)) == (grad.dtype, "mean", torch.Size)
        rows, act = ctx.more["settings"]
        return (
            grad.unsqueeze(ctx.dim).expand(ctx.shape) * act(2 * torch.cat(ctx.halves)[rows]) * ctx.more["scale"],
            None,
            None,
        )


@case(two)
class SavesWhatIsNeeded(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y if ctx.needs_input_grad[0] else None, x if y.requires_grad else None)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        return tuple(None if other is None else grad * other for other in ctx.saved_tensors)


@case(two)
class AsksSavedTensors(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x[None], y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        row, y = ctx.saved_tensors
        return grad * y if row.requires_grad else None, grad * row[0] if y.requires_grad else None


@case(one)
class SeveralResults(Function):
    @staticmethod
    def forward(ctx, x):
        values, order = x.sort()
        ctx.mark_non_differentiable(size := x.abs())
        ctx.save_for_backward(order)
        return values, order, size, x * 3, None

    @staticmethod
    def backward(ctx, d_values, d_order, d_size, d_triple, d_none):
        assert d_order.dtype is torch.int64 and d_none is None
        return torch.zeros_like(d_values).scatter(0, ctx.saved_tensors[0], d_values) + 3 * d_triple + d_size


@case(one)
class Unmaterialized(Function):
    """Zeros for the second result, which the tests leave unused, would give NaN."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * torch.inf

    @staticmethod
    def backward(ctx, first, second):
        return 2 * first if second is None else 2 * first + second * torch.inf


@case(lambda size: (floats(size), 0.5))
class Reverses(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


@case(lambda size: (floats(size, 2),))
class ReturnsView(Function):
    @staticmethod
    def forward(ctx, x):
        return x.t()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad.t()


@case(two)
class Dirty(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x.add_(y).exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.saved_tensors[0],) * 2


@case(lambda size: (floats(size), torch.ones(size, dtype=torch.float64)))
class UpdatesStatistics(Function):
    @staticmethod
    def forward(ctx, x, running):
        ctx.save_for_backward(running.lerp_(x, 0.25))
        return x * running

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@case(two)
class InNumPy(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.cosine = np.cos(x.detach().numpy())
        ctx.save_for_backward(y)
        return torch.from_numpy(np.sin(x.detach().numpy()) + y.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, grad):
        grad, y = grad.detach().numpy(), ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(grad * ctx.cosine), torch.from_numpy(2 * grad * y)


@case(one)
class Branches(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2 if x.sum() > 0 else x * 3

    @staticmethod
    def vjp(ctx, grad):
        return grad * (2 if ctx.saved_tensors[0].sum() > 0 else 3)


@case(one)
class NumberFromData(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = x.abs().max().item()
        return x / ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.scale


@case(one)
class KeepsClosure(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.vjp = lambda grad: grad * x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.vjp(grad)


@case(one)
class KeepsGraph(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.tanh()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, grad):
        return torch.autograd.grad(ctx.y, ctx.x, grad, retain_graph=True)


@case(one)
class KeepsGraphOfArgument(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.save_for_backward(x, y := x.tanh())
        return y.detach()

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return torch.autograd.grad(y, x, grad, retain_graph=True, materialize_grads=True)


@case(lambda size: (floats(size), {"power": size, "gain": 0.5, "mode": "fast", "limit": None, "flip": True}))
class TakesSettings(Function):
    @staticmethod
    def forward(ctx, x, settings):
        assert list(map(type, settings.values())) == [int, float, str, type(None), bool]
        ctx.save_for_backward(x)
        ctx.settings = settings
        return x ** settings["power"]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.settings["power"] * ctx.settings["gain"], None


@case(lambda size: (torch.tanh if size % 2 else torch.sin, floats(size)))
class Recomputes(Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


@case(one)
class Reversible(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x / 2)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            (half,) = ctx.saved_tensors
            half.requires_grad = True
            return torch.autograd.grad((2 * half).sin(), half, grad / 2)


@case(one)
class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@case(one)
class Overwrites(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(grad)


@functools.cache
def table(size):
    return torch.arange(size, dtype=torch.float64)


@case(one)
class SavesCachedTensor(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(table(len(x)))
        return x * table(len(x))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@case(lambda size: (size, *(floats(3) for _ in range(size))))
class Variadic(Function):
    @staticmethod
    def forward(ctx, power, *tensors):
        ctx.power = power
        ctx.save_for_backward(*tensors)
        return tuple(x**power for x in tensors)

    @staticmethod
    def backward(ctx, *grads):
        return None, *(grad * ctx.power * x ** (ctx.power - 1) for grad, x in zip(grads, ctx.saved_tensors))


@case(lambda size: (floats(size), floats(size) if size % 2 else None, [torch.randn(size), torch.randn(size)]))
class Annotated(Function):
    @staticmethod
    def forward(ctx, x: Tensor, bias: "Tensor | None", masks: list[Tensor], scale: float = 2.0) -> Tensor:
        ctx.save_for_backward(x, *masks)
        ctx.scale, ctx.has_bias = scale, bias is not None
        return x * x * masks[1] * scale + (0 if bias is None else bias)

    @staticmethod
    def backward(ctx, grad):
        x, _, mask = ctx.saved_tensors
        return 2 * x * mask * ctx.scale * grad, grad if ctx.has_bias else None, None, None


batch_sizes = collections.deque(maxlen=1)


@case(lambda size: (floats(size), 2.0))
class AllRules(Function):
    """Each rule has a factor of its own, so that the results show which one was used."""

    @staticmethod
    def forward(x, gain):
        return x.sin() * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad * ctx.saved_tensors[0].cos() * ctx.gain, None

    @staticmethod
    def jvp(ctx, tangent, no_tangent):
        assert no_tangent is None
        return 7 * tangent * ctx.saved_tensors[0].cos() * ctx.gain

    @staticmethod
    def vmap(info, in_dims, x, gain):
        batch_sizes.append(info.batch_size)
        return AllRules.apply(x.movedim(in_dims[0], -1), gain), x.dim() - 1
