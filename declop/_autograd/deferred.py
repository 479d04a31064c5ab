"""Backward passes that cannot be traced, and so wait for run time.

A compiler traces the backward pass with the forward pass, whether or not it will run. So a missing derivative goes into
the graph, and raises when a gradient really arrives. A derived one that needs data goes there as one opaque op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dispatch import aliasing, first_calls, numerics, synchronization
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._torch import keys, patches, tracing, transforms
from . import derived, serialized_backward
from .call_record import CallRecord
from .function import Gradients
from .rerun_checks import FirstRun


def run_derived_backward(
    operator: Operator, grads: list[Tensor], saved: list[Tensor], sizes: list[int], text: str
) -> list[Tensor]:
    """The kernel of `declop::derived_backward`."""
    record, output_grads = serialized_backward.deserialize(operator, None, grads, sizes, text)

    def run() -> Gradients:
        if first_calls.of(operator).is_endless:  # The graph keeps no results, so one more run stands in for the first.
            arguments = derived.saved_arguments(record, saved, derived.REVERSE)
            outputs = derived.ForwardAsFunction(operator, record.flat, derived.REVERSE)(*arguments)
            record.first_run = FirstRun(operator, record.flat, outputs, is_first_call=False)
        return derived.gradients(record, saved, output_grads)

    return unless_all_zero(run, record, grads, saved)


def unless_all_zero(
    run: Callable[[], Gradients], record: CallRecord, grads: Sequence[Tensor], saved: Sequence[Tensor]
) -> list[Tensor]:
    """Run a backward pass inside a helper op. A graph passes zeros for unused results, and those need no derivative."""
    wanted = record.wanted()
    try:
        with keys.as_kernel(), torch.no_grad():
            found = run()
    except MissingRuleError as error:
        synchronization.raise_if(record.operator, numerics.any_of([grad.any() for grad in grads]), error)
        found = [None] * len(wanted)
    return aliasing.clone_if_aliased(serialized_backward.as_declared(found, wanted), [*grads, *saved])


def can_wait(grads: Sequence[Tensor]) -> bool:
    """Not where the gradient is itself differentiated: a graph might keep the derivative, and drop the check."""
    return tracing.has_no_data(grads) and not (transforms.active() or torch.is_grad_enabled() or grads[0].is_meta)


def zero_or_raise(grads: Sequence[Tensor], error: MissingRuleError) -> Tensor:
    """A zero, whose computation raises unless all the gradients are zero."""
    zeros = [torch.ops.declop.missing_rule.default(grad.detach(), str(error)).to(grads[0].device) for grad in grads]
    total: Tensor = functools.reduce(torch.add, zeros)
    return total


def plus(tensor: Tensor, zero: Tensor) -> Tensor:
    return tensor + zero.to(tensor.device, tensor.dtype)


def plus_each(tensors: Sequence[Tensor], zero: Tensor | None) -> list[Tensor]:
    return [tensor if zero is None else plus(tensor, zero) for tensor in tensors]


def times_one_plus(tensors: Sequence[Tensor], zero: Tensor | None) -> list[Tensor]:
    """Like `plus_each`, but the zero stays in the derivatives of the tensors, too."""
    return [tensor if zero is None else tensor * (1 + zero.to(tensor.device, tensor.dtype)) for tensor in tensors]


def fits_in_graph(record: CallRecord) -> bool:
    """Whether `in_graph` can take this call. A graph cannot carry what `save` returns, unless that is annotated."""
    return not (record.plan.takes_saved and record.operator.definition.saved is None)


def in_graph(helper: str, record: CallRecord, saved: Sequence[Tensor], grads: Gradients) -> list[Tensor]:
    """The gradients from `declop::<helper>`, an op that runs a backward pass where a compiler does not look."""
    came, saved, sizes, text = serialized_backward.serialize(record, saved, grads)
    came, saved = ([t if transforms.is_legacy_batched(t) else t.detach() for t in group] for group in (came, saved))
    overload = getattr(torch.ops.declop, helper).default
    patches.never_merge(overload)  # Drawing random numbers and changing state are among the reasons to run eagerly.
    return list(overload(came, saved, sizes, text, record.operator.qualname))
