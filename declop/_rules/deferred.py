"""A missing derivative, met while tracing.

A compiler traces the backward pass with the forward pass, whether or not it will run. So the error goes into the
graph, and is raised when a gradient really arrives.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import MissingRuleError
from .._torch import keys, library, tracing, transforms


def _check(key_set: object, grad: Tensor, message: str) -> Tensor:
    if not grad.is_meta and bool(grad.any()):
        raise MissingRuleError(message)
    return torch.zeros((), device=grad.device)


@functools.cache
def missing_rule() -> tuple[library.Overload, library.Library]:
    own = library.Library("declop::missing_rule", __file__, 0)
    overload = own.define("declop::missing_rule(Tensor grad, str message) -> Tensor", [torch.Tag.cudagraph_unsafe])
    own.implement(keys.DEFAULT, _check)
    own.implement_fake(lambda grad, message: torch.empty((), device=grad.device))
    return overload, own


def can_wait(grads: Sequence[Tensor]) -> bool:
    """Not where the gradient is itself differentiated: a graph might keep the derivative, and drop the check."""
    return tracing.has_no_data(grads) and not (transforms.active() or torch.is_grad_enabled() or grads[0].is_meta)


def zero_or_raise(grads: Sequence[Tensor], error: MissingRuleError) -> Tensor:
    """A zero, whose computation raises unless all the gradients are zero."""
    zeros = [missing_rule()[0](grad.detach(), str(error)).to(grads[0].device) for grad in grads]
    total: Tensor = functools.reduce(torch.add, zeros)
    return total
