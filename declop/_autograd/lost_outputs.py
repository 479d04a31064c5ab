"""The outputs of a `forward` that ran under autograd, where autograd has lost track of them, as it does in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from .._dispatch import shared_results
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, pick
from .._torch import autograd, writes
from . import derived
from .attach_derivative import attach_derivative, refusing


def with_known_views(operator: Operator, returns: Flat, flat: Flat) -> tuple[Flat, list[Tensor]]:
    """The returns, and the outputs that should have a gradient. A `View` of an argument that has none is left out.

    A later write may bring a gradient into that argument, so autograd must know the result for a view of it.
    """
    constants: set[int] = set()
    for position in operator.signature.views:

        def known(result: Tensor, position: int = position) -> Tensor:
            shared = shared_results.in_storage_of_argument(flat, result)
            shared_results.refuse_view_of_written(operator, flat, shared)
            found = shared_results.sources(operator, flat, shared)
            if not found or autograd.is_tracked(found[0]):
                return result
            view = shared_results.view_result(operator, flat, position, shared)
            view = result.clone() if view is None else view
            constants.add(id(view))
            return view

        returns = map_slots(known, returns, [position])
    return returns, [output for output in derived.outputs_of(operator, returns, flat) if id(output) not in constants]


def refuse_derivative(
    operator: Operator,
    returns: Flat,
    lost: Sequence[Tensor],
    inputs: Sequence[Tensor],
    error: Callable[[], Exception],
    written: Sequence[Tensor] = (),
) -> Flat:
    """Make the backward pass of the `lost` outputs raise. They are among the returns and the `written` arguments."""
    written_ids = set(map(id, written))
    values, inputs = ([t.clone() if id(t) in written_ids else t for t in group] for group in (lost, inputs))
    tied = dict(zip(map(id, lost), attach_derivative(values, refusing(error), inputs)))
    for tensor in written:
        if id(tensor) in tied:
            tensor.copy_(tied[id(tensor)])
    for result in pick(returns, operator.signature.views):
        if id(result) in tied:  # A write through it would change the argument, and not the argument's history.
            tied[id(result)] = view = tied[id(result)].view_as(result)
            writes.set_restricted(view, True)
    return map_slots(lambda tensor: tied.get(id(tensor), tensor), returns)
