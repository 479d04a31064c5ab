"""What callers do around an op. A use turns a function from tensors to a tuple of tensors into another such function.

So uses nest freely. Tangents, cotangents and batches are made on the spot from the shapes at hand, with no random
numbers, which gives the op and the plain code the same ones and lets Dynamo trace them.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import func
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

from .bodies import differentiable


@dataclass(frozen=True)
class Use:
    wrap: Callable  # (function, randomness) -> function
    weight: float = 1  # how often the generator picks it
    mode: str = ""  # "r" or "f" if it takes a derivative in reverse or forward mode
    selective: bool = False  # it can act on one argument alone, as in "grad:x", or on another tensor: "grad:neither"
    transform: bool = False  # it is from torch.func
    hooks: bool = False  # it installs saved-tensor hooks, under which `func.vjp` raises
    for_backward: bool = False  # it does nothing unless a backward pass follows
    cuts_graph: bool = False  # nothing outside it can differentiate its results
    traceable: bool = False  # Dynamo can trace it
    compiles: bool = False
    around_compiled: bool = False  # it can be put around a compiled function


USES = {}


def use(**traits):
    def register(wrap):
        USES[wrap.__name__] = Use(wrap, **traits)
        return wrap

    return register


def names(steps):
    return [step.partition(":")[0] for step in steps]


def nest(steps, function, randomness, with_loops=False):
    """Put a function of (x, y) inside the uses, the first of which is the outermost. Loops may stand in for `vmap`."""
    for step in reversed(steps):
        name, _, argument = step.partition(":")
        wrap = _loop if with_loops and name.startswith("vmap") else USES[name].wrap
        function = _apply(wrap, argument, function, randomness)
    return function


def _apply(wrap, argument, function, randomness):
    if argument == "x":
        return lambda x, y: wrap(lambda x: function(x, y), randomness)(x)
    if argument == "y":
        return lambda x, y: wrap(lambda y: function(x, y), randomness)(y)
    if argument == "neither":
        return lambda x, y: wrap(lambda z: _scaled(function(x, y), z), randomness)(torch.ones(1).to(x.real))
    return wrap(function, randomness)


def _scaled(results, factor):
    return tuple(result * factor if differentiable([result]) else result for result in results)


def pattern(like, salt):
    """Irregular numbers of size about 1. Complex ones have unrelated parts, so a wrong conjugation shows."""
    steps = torch.arange(like.numel(), dtype=like.real.dtype, device=like.device).reshape(like.shape)
    real = (steps * 1.75 + salt + 0.5).cos()
    return torch.complex(real, (steps * 2.25 + salt + 1).sin()) if like.is_complex() else real


def patterns(tensors, salt):
    return tuple(pattern(tensor, salt + i) for i, tensor in enumerate(tensors))


def loss(results, salt=0):
    """A real scalar. It is not linear, so the gradients that reach the op have derivatives of their own."""
    results = differentiable(results)
    return sum((result * (w + result / 8)).real.sum() for result, w in zip(results, patterns(results, salt)))


def plain_sum(results):
    """A real scalar that gives the op gradients whose strides are zero."""
    return sum(result.sum().real for result in differentiable(results))


def on_a_plane(fn, args):
    """`fn` as a function from two real numbers to two, and the origin. Its Jacobian is small at any depth."""

    def restricted(t):
        results = fn(*(a + t[0] * u + t[1] * v for a, u, v in zip(args, patterns(args, 3), patterns(args, 5))))
        return torch.stack([loss(results, 1), loss(results, 4)])

    return restricted, torch.zeros(2, dtype=args[0].real.dtype, device=args[0].device)


def inside(context, fn):
    def run(*args):
        with context():
            return fn(*args)

    return run


# Reverse mode.


@use(weight=3, mode="r", selective=True, transform=True, traceable=True)
def grad(fn, randomness):
    return lambda *args: func.grad(lambda args: loss(fn(*args)))(args)


@use(mode="r", selective=True, transform=True, traceable=True)
def grad_of_sum(fn, randomness):
    return lambda *args: func.grad(lambda args: plain_sum(fn(*args)))(args)


@use(weight=2, mode="r", selective=True, transform=True, traceable=True)
def vjp(fn, randomness):
    def run(*args):
        results, pull_back = func.vjp(lambda *args: differentiable(fn(*args)), *args)
        return results + pull_back(tuple(w.conj() for w in patterns(results, 2)))

    return run


@use(mode="r", selective=True, transform=True, traceable=True)
def jacrev(fn, randomness):
    def run(*args):
        restricted, origin = on_a_plane(fn, args)
        return (func.jacrev(restricted)(origin),)

    return run


def _backward(fn, reduce, passes, mode=contextlib.nullcontext):
    @torch.enable_grad()
    def run(*args):
        leaves = [a.detach().requires_grad_() for a in args]
        results = fn(*leaves)
        total = reduce(results)
        if total.requires_grad:
            for remaining in reversed(range(passes)):
                with mode():
                    total.backward(retain_graph=remaining > 0)
        return *results, *(torch.zeros_like(a) if a.grad is None else a.grad for a in leaves)

    return run


@use(weight=4, mode="r", selective=True, cuts_graph=True, around_compiled=True)
def backward(fn, randomness):
    return _backward(fn, loss, passes=1)


@use(mode="r", selective=True, cuts_graph=True, around_compiled=True)
def backward_of_sum(fn, randomness):
    return _backward(fn, plain_sum, passes=1)


@use(mode="r", selective=True, cuts_graph=True)
def retain_graph(fn, randomness):
    return _backward(fn, loss, passes=2)


def _autograd_grad(fn, differentiate):
    @torch.enable_grad()
    def run(*args):
        # Adding a leaf keeps the history and the tangent that an argument already has.
        args = [a + torch.zeros(a.shape, dtype=a.dtype, device=a.device, requires_grad=True) for a in args]
        total = loss(fn(*args)) + 0 * loss(args)
        return differentiate(functools.partial(torch.autograd.grad, total, args), total.new_tensor([1.0, -2.0]))

    return run


@use(weight=3, mode="r", selective=True)
def create_graph(fn, randomness):
    return _autograd_grad(fn, lambda grad, _: grad(create_graph=True))


@use(mode="r", selective=True)
def constant_grad(fn, randomness):
    """The gradients have no history, but what is computed from them has."""
    gradients = _autograd_grad(fn, lambda grad, _: grad(retain_graph=True))
    return lambda *args: tuple((g.detach() * a).sin() for g, a in zip(gradients(*args), args))


@use(mode="r", selective=True, cuts_graph=True)
def backward_in_inference_mode(fn, randomness):
    return _backward(fn, loss, passes=1, mode=torch.inference_mode)


@use(weight=0.5, mode="r", selective=True, cuts_graph=True)
def grads_batched(fn, randomness):
    return _autograd_grad(fn, lambda grad, cotangents: grad(cotangents, is_grads_batched=True))


@use(mode="r", selective=True)
def grads_under_vmap(fn, randomness):
    return _autograd_grad(fn, lambda grad, cotangents: torch.vmap(grad)(cotangents, create_graph=True))


# Forward mode.


@use(weight=3, mode="f", selective=True, transform=True, traceable=True)
def jvp(fn, randomness):
    def run(*args):
        directions = tuple(w + a / 8 for a, w in zip(args, patterns(args, 6)))
        results, tangents = func.jvp(lambda *args: differentiable(fn(*args)), args, directions)
        # For a tensor with no dimensions, torch sometimes gives a tangent of a wider dtype than its primal's.
        return results + tuple(tangent.to(result.dtype) for result, tangent in zip(results, tangents))

    return run


@use(mode="f", selective=True, transform=True, traceable=True)
def jacfwd(fn, randomness):
    def run(*args):
        restricted, origin = on_a_plane(fn, args)
        return (func.jacfwd(restricted, randomness=randomness)(origin),)

    return run


@use(weight=2, mode="f", selective=True)
def dual(fn, randomness):
    def run(*args):
        results = fn(*(forward_ad.make_dual(a.clone(), w.conj()) for a, w in zip(args, patterns(args, 7))))
        pairs = [forward_ad.unpack_dual(result) for result in differentiable(results)]
        return *(p for p, _ in pairs), *(torch.zeros_like(p) if t is None else t for p, t in pairs)

    return inside(forward_ad.dual_level, run)


@use(weight=0.5, mode="f", selective=True, cuts_graph=True)
def duals_batched(fn, randomness):
    def run(*args):
        restricted, origin = on_a_plane(fn, args)
        return (torch.autograd.functional.jacobian(restricted, origin, vectorize=True, strategy="forward-mode"),)

    return run


# Batching.


def _samples(args):
    return args, [a * 0.9375 for a in args]


def _vmap(fn, randomness, dim):
    def run(*args):
        batches = [torch.stack(pair, dim) for pair in zip(*_samples(args))]
        return torch.vmap(fn, in_dims=dim, randomness=randomness)(*batches)

    return run


def _loop(fn, randomness):
    return lambda *args: tuple(map(torch.stack, zip(*(fn(*sample) for sample in _samples(args)))))


@use(weight=3, selective=True, transform=True, traceable=True)
def vmap(fn, randomness):
    return _vmap(fn, randomness, 0)


@use(weight=2, selective=True, transform=True, traceable=True)
def vmap_last(fn, randomness):
    return _vmap(fn, randomness, -1)


# Uses that change no value.


def _checkpoint(fn, **options):
    return lambda *args: checkpointing.checkpoint(fn, *args, **options)


@use(weight=3, hooks=True, for_backward=True, traceable=True)
def checkpoint(fn, randomness):
    return _checkpoint(fn, use_reentrant=False)


@use(weight=3, for_backward=True, traceable=True)
def checkpoint_reentrant(fn, randomness):
    return _checkpoint(fn, use_reentrant=True)


def _save_custom_ops(context, op, *args, **kwargs):
    policies = checkpointing.CheckpointPolicy
    is_custom = getattr(op, "namespace", "aten") not in ("aten", "prim", "prims", "profiler")
    return policies.MUST_SAVE if is_custom else policies.PREFER_RECOMPUTE


_selective_contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, _save_custom_ops)


@use(weight=3, hooks=True, for_backward=True, traceable=True)
def checkpoint_selective(fn, randomness):
    return _checkpoint(fn, use_reentrant=False, context_fn=_selective_contexts)


@use(hooks=True, for_backward=True)
def saved_tensor_hooks(fn, randomness):
    return inside(lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach().clone()], lambda p: p[0]), fn)


@use(weight=2, traceable=True, around_compiled=True)
def autocast(fn, randomness):
    return lambda *args: inside(lambda: torch.autocast(args[0].device.type, torch.bfloat16), fn)(*args)


class ForwardingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class ForwardingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@use(weight=2)
def dispatch_mode(fn, randomness):
    return inside(ForwardingDispatchMode, fn)


@use()
def function_mode(fn, randomness):
    return inside(ForwardingFunctionMode, fn)


@use(transform=True)
def functionalize(fn, randomness):
    return func.functionalize(fn)


@use(cuts_graph=True, around_compiled=True)
def no_grad(fn, randomness):
    return inside(torch.no_grad, fn)


@use(cuts_graph=True, around_compiled=True)
def inference_mode(fn, randomness):
    return inside(torch.inference_mode, fn)


@use(traceable=True, around_compiled=True)
def twice(fn, randomness):
    """Two equal calls in one graph, which a compiler may merge unless they draw, write or have effects."""
    return lambda *args: fn(*args) + fn(*args)


# Compilers.


def _compile(fn, backend, dynamic):
    compiled = torch.compile(lambda x, y: fn(x, y), backend=backend, dynamic=dynamic, fullgraph=True)
    # With fallback_random, Inductor draws the numbers that eager mode draws.
    return inside(lambda: torch._inductor.config.patch(fallback_random=True), compiled)


@use(weight=5, compiles=True)
def aot_eager(fn, randomness):
    return _compile(fn, "aot_eager", dynamic=False)


@use(weight=3, compiles=True)
def aot_eager_dynamic(fn, randomness):
    return _compile(fn, "aot_eager", dynamic=True)


@use(weight=2, compiles=True)
def inductor(fn, randomness):
    return _compile(fn, "inductor", dynamic=False)


@use(compiles=True)
def inductor_dynamic(fn, randomness):
    return _compile(fn, "inductor", dynamic=True)


def _export(fn, strict=False, dynamic=False):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return fn(x, y)

    modules = {}

    def run(*args):
        key = None if dynamic else tuple(a.shape for a in args)
        if key not in modules:
            shapes = [[torch.export.Dim.AUTO] * a.dim() for a in args] if dynamic else None
            modules[key] = torch.export.export(Model(), args, dynamic_shapes=shapes, strict=strict).module()
        return modules[key](*args)

    return run


@use(weight=2, compiles=True)
def export(fn, randomness):
    return _export(fn)


@use(compiles=True)
def export_strict(fn, randomness):
    return _export(fn, strict=True)


@use(compiles=True)
def export_dynamic(fn, randomness):
    return _export(fn, dynamic=True)
