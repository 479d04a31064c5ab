"""Backward passes that cannot be traced, and so wait for run time.

A compiler traces the backward pass with the forward pass, whether or not it will run. So a missing derivative goes into
the graph, and raises when a gradient really arrives. A derived one that needs data goes there as one opaque op.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._errors import MissingRuleError
from ..._torch import keys, library, tracing, transforms
from .. import aliasing
from . import derived, outline

if TYPE_CHECKING:
    from .nodes import Gradients
    from .record import Record, Ref


def _check(key_set: object, grad: Tensor, message: str) -> Tensor:
    if not grad.is_meta and bool(grad.any()):
        raise MissingRuleError(message)
    return torch.zeros((), device=grad.device)


def _derive(
    key_set: object, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str, qualname: str
) -> list[Tensor]:
    record, gradients, wanted = outline.decode(outline.operator_named(qualname), grads, sizes, text)
    try:
        with keys.with_autograd(), torch.no_grad():
            found = derived.gradients(record, saved, gradients, wanted)
    except MissingRuleError:
        if any(grad.any() for grad in grads):
            raise
        found = [None] * len(wanted)
    return aliasing.unshared(outline.as_declared(found, wanted), [*grads, *saved])


def _derive_fake(grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str, qualname: str) -> list[Tensor]:
    return outline.fake_gradients(outline.operator_named(qualname), grads, sizes, text)


@functools.cache
def missing_rule() -> list[tuple[library.Overload, library.Library]]:
    """Define the ops of this module."""
    defined = []
    for schema, kernel, fake in (
        ("missing_rule(Tensor grad, str message) -> Tensor", _check, lambda g, _: torch.empty((), device=g.device)),
        (
            "derived_backward(Tensor[] grads, Tensor[] saved, SymInt[] sizes, str outline, str op) -> Tensor[]",
            _derive,
            _derive_fake,
        ),
    ):
        own = library.Library("declop::" + schema.partition("(")[0], __file__, 0)
        defined.append((own.define("declop::" + schema, [torch.Tag.cudagraph_unsafe]), own))
        own.implement(keys.DEFAULT, tracing.never_captured(kernel))
        own.implement_fake(fake)
    return defined


def can_wait(grads: Sequence[Tensor]) -> bool:
    """Not where the gradient is itself differentiated: a graph might keep the derivative, and drop the check."""
    return tracing.has_no_data(grads) and not (transforms.active() or torch.is_grad_enabled() or grads[0].is_meta)


def zero_or_raise(grads: Sequence[Tensor], error: MissingRuleError) -> Tensor:
    """A zero, whose computation raises unless all the gradients are zero."""
    zeros = [missing_rule()[0][0](grad.detach(), str(error)).to(grads[0].device) for grad in grads]
    total: Tensor = functools.reduce(torch.add, zeros)
    return total


def plus(tensor: Tensor, zero: Tensor) -> Tensor:
    return tensor + zero.to(tensor.device, tensor.dtype)


def derived_later(record: Record, kept: Sequence[Tensor], grads: Gradients, wanted: Sequence[Ref]) -> list[Tensor]:
    """The gradients that `forward` gives, as an op that a compiler does not look inside."""
    outline.KNOWN[record.operator.qualname] = record.operator
    came, saved, sizes, text = outline.encode(record, kept, grads, wanted)
    came, saved = ([tensor.detach() for tensor in group] for group in (came, saved))
    return list(missing_rule()[1][0](came, saved, sizes, text, record.operator.qualname))
