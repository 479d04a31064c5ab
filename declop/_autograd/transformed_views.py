"""Results and residuals that share memory with an argument, under `torch.func` or inside a Tensor subclass.

A transform or a subclass wraps each tensor that an op gives it anew, so autograd does not know that one is a view. It
would miss a write to that view or to its base, and give a wrong gradient. So the view is taken again of the wrapped
argument, through all the transforms and with no history, and then gets the history of the op's own result at each of
them. That makes it a view from a Function everywhere, on which torch refuses such writes.

Where that cannot be done, the result is a copy. In forward mode it never can (`copied_views.py`).

A call that nothing differentiates has no history to keep. Its view is an ordinary one, which every transform follows if
a later write brings a gradient or a tangent. A surrogate's is not, since that would bypass its derivative.
"""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor

from .._compile import traced_views
from .._dispatch import shared_results, subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, map_slots, pick, tensors_in
from .._torch import autograd, tracing, transforms
from . import copied_views
from .function import AutogradFunction, may_differentiate


@functools.cache
def _function() -> AutogradFunction:
    return AutogradFunction("DeclopView")


def can_be_views(tensors: list[Tensor]) -> bool:
    kinds = transforms.kinds()
    if "Jvp" in kinds or autograd.in_dual_level():
        return False
    return not ("Functionalize" in kinds and may_differentiate(tensors))


def at_this_level(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    """`returns` come from the transforms further out, and `flat` holds the arguments as the innermost one sees them."""
    signature = operator.signature
    places = [(position, tensor) for position in signature.views for tensor in pick(returns, [position])]
    declared = functools.cache(lambda: traced_views.declared(operator, flat))
    is_ordinary = not (operator.definition.options.surrogate or any(map(autograd.is_tracked, tensors_in(flat))))
    is_possible, found = can_be_views([tensor for _, tensor in places]), []
    is_batched = "Vmap" in transforms.kinds()
    for index, (position, tensor) in enumerate(places):
        view, is_shared = None, _hides_memory(tensor) or bool(shared_results.sources(operator, flat, tensor))
        if is_possible or (is_ordinary and is_shared):
            with contextlib.nullcontext() if is_ordinary else autograd.modes(False, False):
                # A detached tensor is no known view, so this takes a new one.
                view = shared_results.view_result(operator, flat, position, tensor.detach())
            lacks_strides = is_batched or (is_shared and _is_subclass(tensor))
            if view is None and lacks_strides and (views := declared()):
                view = views[index]
        if view is not None and _can_stand_for(view, tensor, is_shared):
            share_history(view, tensor)
            found.append(view)
        elif is_possible and is_shared and _is_subclass(tensor):
            raise traced_views.error_for_subclass(operator, tensor)
        elif is_possible and is_shared and is_batched:
            remedy = traced_views.WRITE_A_FAKE if view is None else "Give its argument a batch dimension too"
            raise operator.missing("cannot return this View under vmap", "torch cannot take it of the batch", remedy)
        else:
            # After a loop over the samples, the result is a stack of their copies, and so shares no memory.
            is_copy = is_shared or (is_batched and not is_possible)
            found.append(copied_views.copy(operator, flat, tensor) if is_copy else tensor)
    return fill(returns, found, signature.views)


def _is_subclass(tensor: Tensor) -> bool:
    return bool(subclasses.among([transforms.innermost(tensor)]))


def _hides_memory(tensor: Tensor) -> bool:
    """A subclass that shows no inner tensor may share any memory."""
    return _is_subclass(tensor) and not shared_results.inner_tensors(transforms.innermost(tensor))


def _can_stand_for(view: Tensor, result: Tensor, is_shared: bool) -> bool:
    """The view must have the result's placements, and be batched as the result is, unless that has no history."""
    levels, own = transforms.batch_levels(view), transforms.batch_levels(result)
    if view.shape != result.shape or not (levels == own or (levels < own and not autograd.is_tracked(result))):
        return False
    can_tell = is_shared and tracing.is_wrapper(transforms.innermost(result))
    return not can_tell or shared_results.is_same_view(view, result)


def share_history(view: Tensor, result: Tensor) -> None:
    if transforms.active():
        level = transforms.TransformLevel()
        if level.kind == "Vmap":
            (inner_view, dim), (inner, own_dim) = level.unbatch(view), level.unbatch(result)
        else:
            inner_view, inner, dim, own_dim = level.unwrap(view), level.unwrap(result), None, None
        with level.lowered():
            share_history(inner_view, inner if dim is None or own_dim is None else inner.movedim(own_dim, dim))
        if level.kind != "Grad" or not level.owns(result):
            return
    if torch.is_grad_enabled() and result.requires_grad:
        _function().attach([result], [view], (), lambda saved, grads: grads, lambda tangents: tangents)


def with_known_residuals(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    """Each residual that shares an argument's memory gets that argument's version counter at this level too."""

    def known(tensor: Tensor) -> Tensor:
        if not shared_results.sources(operator, flat, tensor):
            return tensor
        with autograd.modes(False, False):
            shared = shared_results.shared_residual(operator, flat, tensor)
            return tensor.clone() if shared is None else shared

    return map_slots(known, returns, range(len(operator.signature.result.columns), len(returns)))
