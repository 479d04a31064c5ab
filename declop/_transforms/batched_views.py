"""`View` results for a batch. They stay in the argument's memory, so that `transformed_views` knows them for views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._autograd import copied_views, transformed_views
from .._autograd.function import may_differentiate
from .._compile import traced_views
from .._dispatch import shared_results, subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._torch import autograd, memory, tracing, transforms


def of_argument(operator: Operator, flat: Flat, position: int, result: Tensor) -> Tensor | None:
    """The result, if it is a `View` that does lie in an argument's memory."""
    if position not in operator.signature.views:
        return None
    view = shared_results.in_storage_of_argument(flat, result)
    return view if shared_results.sources(operator, flat, view) else None


def stack(operator: Operator, flat: Flat, sample: Flat, results: Sequence[Tensor]) -> Tensor:
    """`torch.stack` for the results of a loop, but in the argument's memory if they are views of it."""
    results, first = list(results), results[0]
    inner = [transforms.innermost(result) for result in results]
    if tracing.has_no_data(results) or first.layout is not torch.strided:
        return torch.stack(results)  # The view is taken from `fake` or `forward`.
    if not (first.numel() and any(shared_results.sources(operator, flat, result) for result in results)):
        return torch.stack(results)
    if not transformed_views.can_be_views(results):
        return torch.stack([copied_views.copy(operator, flat, result) for result in results])
    if subclasses.among(inner):
        if traced_views.declared(operator, sample) is None:
            raise traced_views.error_for_subclass(operator, first)
        return torch.stack(results)
    steps = {after.storage_offset() - before.storage_offset() for before, after in itertools.pairwise(inner)} or {0}
    layouts = {(memory.storage_identity(tensor), tensor.stride()) for tensor in inner}
    if len(layouts) > 1 or len(steps) > 1 or min(steps) < 0:
        raise operator.missing(
            "cannot return this View under vmap",
            "the samples' views are not evenly spaced in one argument",
            "Annotate that result Tensor, so that it is copied",
        )
    with autograd.modes(False, False):
        view = _repeated(first, len(results), int(steps.pop()))
    if may_differentiate(results):
        transformed_views.share_history(view, torch.stack(results))
    return view


def _repeated(tensor: Tensor, count: int, step: int) -> Tensor:
    """With a new first dimension of this size and stride, through all the transforms."""
    if not transforms.active():
        return tensor.detach().as_strided((count, *tensor.shape), (step, *tensor.stride())).detach()
    level = transforms.TransformLevel()
    inner, dim = level.unbatch(tensor) if level.kind == "Vmap" else (level.unwrap(tensor), None)
    with level.lowered():
        view = _repeated(inner, count, step)
        if dim is not None:
            return level.batch(view.movedim(dim + 1, 0))
    return view if level.kind == "Vmap" else level.wrap(view)
