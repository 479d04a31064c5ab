"""`View` results of an op that has no sharding rule, and so has run on gathered copies of its arguments.

A view of such a copy would miss later writes to the argument, so it is taken again of the argument itself.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compile import traced_views
from .._dispatch import shared_results
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, pick
from .._torch import autograd


class DeclopGatheredView(torch.autograd.Function):
    """The memory of a view with the history of the result. The autograd kernel then makes that a known view."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, views: list[Tensor]) -> Tensor:
        return views[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def of_arguments(
    operator: Operator, flat: Flat, gathered: Sequence[tuple[Tensor, Tensor]], local: Flat, returns: Flat
) -> Flat:
    """`gathered` pairs arguments with their copies, and `local` holds the plain tensors inside `returns`."""
    views, declared = operator.signature.views, functools.cache(lambda: traced_views.declared(operator, flat))

    def again(index: int, plain: Tensor, result: Tensor) -> Tensor:
        for argument, copy in gathered:
            if not shared_results.shares_with([copy], plain):
                continue
            if shared_results.is_same_view(plain, copy):
                with autograd.modes(False, False):
                    view: Tensor | None = argument.view_as(argument)
            else:
                view = taken[index] if (taken := declared()) else None
            if view is None:
                raise traced_views.error_for_subclass(operator, result)
            tied: Tensor = DeclopGatheredView.apply(result, [view])  # type: ignore[no-untyped-call]
            return tied
        return result

    pairs = zip(pick(local, views), pick(returns, views))
    return fill(returns, [again(index, plain, result) for index, (plain, result) in enumerate(pairs)], views)
