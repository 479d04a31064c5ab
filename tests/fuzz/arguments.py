"""The innermost layer of a case: how the op is reached, what its arguments look like, and which results are used."""

import contextlib

import torch

import declop
from tests.support import generally, through_dispatcher

from .bodies import differentiable, tupled

PATHS = {"direct": contextlib.nullcontext, "dispatcher": through_dispatcher, "general": generally}

ENTRIES = {
    "apply": lambda op: op.apply,
    "instance": lambda op: op(),
    "torch.ops": lambda op: declop.info(op).overload,
}

# The first function makes a base from a tensor. The second takes a view of that base which equals the tensor.
VIEWS = {
    "plain": (lambda t: t, lambda base: base),
    "conjugate": (lambda t: t.conj().resolve_conj(), lambda base: base.conj()),
    "negative": (lambda t: torch.complex(2 * t, -t), lambda base: base.conj().imag),
    "transposed": (lambda t: t.transpose(0, -1).contiguous(), lambda base: base.transpose(0, -1)),
    "offset": (lambda t: torch.stack([2 * t, t]), lambda base: base[1]),
    "strided": (lambda t: torch.stack([2 * t, t], -1), lambda base: base[..., 1]),
}

SHARINGS = ("distinct", "same", "aliased", "neighbours")  # neighbours are the two halves of one tensor

RESULTS = {
    "all": lambda results: results,
    "first": lambda results: differentiable(results)[:1],
    "rest": lambda results: differentiable(results)[1:] or results,
}


def with_arguments(case, function, writes):
    """A function from (x, y) to a tuple. If `function` writes, the tensors that it wrote into are results too."""
    (make_base, take_view), sharing, used = VIEWS[case.view], case.sharing, RESULTS[case.results]

    def call(x, y):
        if writes:
            # New tensors, which are batched if either input is, as the target of any write under vmap must be.
            zero = torch.zeros_like(x.sum().real + y.sum().real)
            x, y = x + zero, y + zero
        if sharing == "neighbours":
            bases = (make_base(torch.stack([x, y])),)
            x, y = take_view(bases[0])[0], take_view(bases[0])[1]
        else:
            bases = make_base(x), make_base(y)
            x, y = take_view(bases[0]), take_view(bases[1])
        if sharing == "same":
            y = x
        if sharing == "aliased":
            y = x.view_as(x)
        results = function(x, y)
        results = () if results is None else tupled(results)
        return used(results + bases if writes else results)

    return call
