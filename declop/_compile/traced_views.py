"""`View` results for tracers, and under `vmap`, where the kernel's own view cannot be handed on.

A functional graph has no op whose result aliases an argument, except ATen's views. So the call goes into it as its
functional variant, which leaves those results out, and beside that go the view ops of `fake` or `forward`. When the
graph runs, `check_outputs` compares the kernel's views with them. If nothing else needs the call, it is dropped.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._dispatch import escape_detection, shared_results, subclasses
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, fill, map_slots, pick
from .._torch import tracing, transforms

WRITE_A_FAKE = "Write a `fake` that takes it with torch's view ops"


def error_for_subclass(operator: Operator, result: Tensor) -> Exception:
    what = f"cannot return this View of a {type(transforms.innermost(result)).__name__}"
    reason = "its strides do not say where the data lies, and a copy would miss later writes"
    return operator.missing(what, reason, WRITE_A_FAKE)


def declared(operator: Operator, flat: Flat) -> list[Tensor | None] | None:
    """For each `View` tensor, the view that `fake` or `forward` takes of these arguments, if it takes one.

    None if neither can be asked: `forward` is opaque, draws or has effects.
    """
    definition, signature = operator.definition, operator.signature
    may_run = definition.has_body and not (definition.is_random or definition.options.effects)
    method = definition.fake or (definition.forward if may_run else None)
    if method is None:
        return None
    try:
        with subclasses.as_kernel(), tracing.private_sizes(()), escape_detection.watching():
            stand_ins = map_slots(torch.empty_like, flat, signature.mutable)
            returns = signature.pack(operator.invoke(method, stand_ins), None, method.name)
            return [
                shared_results.view_result(operator, stand_ins, position, tensor)
                for position in signature.views
                for tensor in pick(returns, [position])
            ]
    except ContractError:
        raise
    except Exception:  # It needs data, or is no code that vmap takes.
        return None


def with_views(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    """`returns`, in which each `View` tensor has only the right layout, with true views of the arguments.

    Unless `forward` shows otherwise, a tensor that is laid out as an argument is, as from `empty_like`, stands for it.
    """
    signature, views = operator.signature, declared(operator, flat)
    is_certain = views is not None and operator.definition.fake is None
    places = [(position, tensor) for position in signature.views for tensor in pick(returns, [position])]
    found = []
    for (position, tensor), view in zip(places, views or [None] * len(places)):
        alike = (each for each in pick(flat, signature.read_only) if shared_results.has_same_layout(tensor, each))
        if view is None and not is_certain and (argument := next(alike, None)) is not None:
            with subclasses.as_kernel():
                view = shared_results.view_result(operator, flat, position, argument)
        found.append(tensor if view is None else view)
    return fill(returns, found, signature.views)


def left_out(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    """For the functional variant: the returns, with an empty tensor in place of each view of an argument."""

    def placeholder(tensor: Tensor) -> Tensor:
        return tensor.new_empty(0) if shared_results.sources(operator, flat, tensor) else tensor

    return map_slots(placeholder, returns, operator.signature.views)


def layouts(operator: Operator, flat: Flat, returns: Flat) -> list[Any]:
    """For each `View` tensor that is a view, its shape and strides. For any other, None."""
    return [
        (tensor.shape, tensor.stride()) if shared_results.sources(operator, flat, tensor) else None
        for tensor in pick(returns, operator.signature.views)
    ]


def put_back(operator: Operator, flat: Flat, returns: Flat, left: list[Any]) -> Flat:
    """The inverse of `left_out`, given the `layouts` from before it."""
    views = operator.signature.views
    with tracing.unrecorded():  # The fake worked out these sizes and strides, so the graph has no nodes for them.
        tensors = [
            tensor if layout is None else tensor.new_empty_strided(*layout)
            for tensor, layout in zip(pick(returns, views), left)
        ]
    found = with_views(operator, flat, fill(returns, tensors, views))
    for tensor, layout in zip(pick(found, views), left):
        if layout is not None and not shared_results.sources(operator, flat, tensor):
            reason = "the view that it returns cannot be taken again in a graph"
            raise operator.missing("cannot be compiled", reason, WRITE_A_FAKE)
    return found
