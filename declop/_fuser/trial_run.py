"""Running an op and the code that it would replace, on random tensors like those of the call.

Matching shows that the code computes `forward`. But the op may have a `backward` that is on purpose not `forward`'s
derivative, without `surrogate=True`, or a kernel that was never meant for these dtypes or shapes. Whoever compiles the
model has not asked for either. The tolerance is wide: this finds another function, and leaves the rest to `check`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, map_distinct, tensors_in
from .._torch import autograd, fx_graphs, tracing
from . import patterns, spellings, terms
from .modes import AutocastState, autocasting
from .patterns import Pattern

_INDICES = {"index", "indices", "target", "targets", "offsets", "sorter", "one_hot"}
"""The names of the ops, or of their arguments, that take indices."""
_PERIOD = 65521
"""A prime, so that the rows of a tensor differ."""
_GRADIENT_SIZE = 8
"""Large enough for a rule that clips to show."""


def disagreement(
    operator: Operator, pattern: Pattern, flat: Flat, autocast: AutocastState, tracked: Sequence[bool]
) -> str | None:
    """`flat` holds fake tensors, and `tracked` says which of them need gradients.

    None also where nothing can be learned: the device is absent, or random values do not suit the plain code.
    """
    count, method = len(operator.signature.result.columns), pattern.method
    has_indices = any(_INDICES.intersection([term.op, *term.names]) for term in terms.beneath(pattern.results))
    with autograd.unseen_by_modes(), torch.inference_mode(False), torch.enable_grad():
        try:
            for is_positive in (False, True):
                real = _random_call(flat, tracked, is_positive, has_indices)
                expected = _observe(lambda call: spellings.run(operator, method, call), real, autocast)
                if all(tensor.isfinite().all() for tensor in expected):
                    break
        except Exception:
            return None
        try:
            actual = _observe(lambda call: operator.call(call)[:count], real, autocast)
        except torch.OutOfMemoryError:
            return None
        except Exception as error:
            return f"on random arguments the op raises {type(error).__name__}: {escape_detection.summary(error)}"
    names = [name for name, t in zip(patterns.tensor_names(operator, real), tensors_in(real)) if t.requires_grad]
    results = len(expected) - len(names)
    is_half = bool(autocast) or any(t.is_floating_point() and t.itemsize < 4 for t in [*expected, *tensors_in(real)])
    for index, (ours, theirs) in enumerate(zip(actual, expected)):
        peers = expected[results:] if index >= results else [theirs]
        if _differs(ours, theirs, peers, 0.2 if is_half else 0.02):
            what = f"gradient of {names[index - results]}" if index >= results else "result"
            return f"on random arguments the op's {what} is not that of {method.name} (see declop.testing.check)"
    return None


def _random_call(flat: Flat, tracked: Sequence[bool], is_positive: bool, has_indices: bool) -> Flat:
    """Integers that may be indices are zero, since a GPU does not survive one that is out of range."""
    generator = torch.Generator().manual_seed(0)
    needs_grad = {id(tensor) for tensor, flag in zip(tensors_in(flat), tracked) if flag}

    def like(fake: Tensor) -> Tensor:
        sizes, strides = ([_hint(size) for size in each] for each in (fake.shape, fake.stride()))
        length = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides)) if all(sizes) else 0
        values = _noise([length], fake, generator)
        if autograd.is_inexact(fake):
            values = values.abs() / 4 + 0.05 if is_positive else values
        elif fake.dtype is torch.bool:
            values = values > 0
        else:
            values = torch.zeros_like(values) if has_indices else 1 + 2 * values.abs()
        tensor = values.to(fake.device, fake.dtype).as_strided(sizes, strides).detach()
        return tensor.requires_grad_(id(fake) in needs_grad and autograd.is_inexact(fake))

    real = map_distinct(like, flat)
    numbers = tensors_in(real, fx_graphs.SYMBOLIC)
    return fill(real, map(_hint, numbers), kind=fx_graphs.SYMBOLIC)


def _hint(number: int | torch.SymInt) -> int:
    value = tracing.hint(number)
    if value is None:
        raise LookupError("a size depends on data")
    return value


def _noise(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """The numbers repeat, since drawing a model's activations on the CPU would take seconds."""
    count, dtype = math.prod(shape), torch.complex64 if like.is_complex() else torch.float32
    drawn = torch.randn(min(count, _PERIOD), dtype=dtype, device="cpu", generator=generator)
    return drawn.to(like.device).repeat(count // _PERIOD + 1)[:count].view(tuple(shape))


def _observe(function: Callable[[Flat], Flat], flat: Flat, autocast: AutocastState) -> list[Tensor]:
    """The results, and then the gradients."""
    with autocasting(autocast):
        results = tensors_in(function(flat))
    leaves = [tensor for tensor in tensors_in(flat) if tensor.requires_grad]
    outputs, weights = [], []
    for seed, result in enumerate(results, 1):
        if result.requires_grad:
            outputs.append(result)
            noise = _noise(result.shape, result, torch.Generator().manual_seed(seed))
            weights.append((_GRADIENT_SIZE * noise).to(result))
    with autocasting(()):
        found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True) if outputs and leaves else ()
    grads = [
        torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found or [None] * len(leaves))
    ]
    return [tensor.detach() for tensor in (*results, *grads)]


def _differs(ours: Tensor, theirs: Tensor, peers: Sequence[Tensor], tolerance: float) -> bool:
    """A gradient that is zero in theory is rounding error in practice, on the scale of its `peers`."""
    if ours.shape != theirs.shape:
        return True
    ours, theirs = _widened(ours), _widened(theirs)
    error = torch.where(theirs.isfinite(), ours - theirs, 0).norm()
    scales = [_widened(each).nan_to_num(0, 0, 0).norm().item() for each in (theirs, *peers)]
    return not error <= tolerance * scales[0] + tolerance**3 * max(scales) + 1e-6


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))
