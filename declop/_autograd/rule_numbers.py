"""Noticing that a written `backward` or `jvp` computes with numbers from `.item()` or `.tolist()`.

A higher derivative would take those for constants, so such a rule counts as opaque. One that only logs a number, or
ends a loop by it, does not. Telling the two apart takes extra runs, so it is done ever more rarely.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .._dispatch import extra_runs, first_calls
from .._dispatch.operator import Operator
from .._read.definition import Rule
from .._torch import autograd, tracing
from . import agreement, written_backward, written_jvp
from .call_record import CallRecord
from .function import Gradients
from .rerun_mode import RerunMode, depends_on_escaped


class _Verdicts:
    """What is known of one op's rules. Each key has a flag for each tensor: whether autograd follows it."""

    def __init__(self, operator: Operator) -> None:
        self.occasions = collections.Counter[tuple[bool, ...]]()
        self.opaque: set[tuple[bool, ...]] = set()


def loses_derivative(record: CallRecord, rule: Rule, saved: Sequence[Tensor], grads: Gradients) -> bool:
    """For a rule that has just turned a tensor into numbers. For `jvp`, `grads` holds the tangents."""
    tensors, verdicts = [*saved, *(grad for grad in grads if grad is not None)], record.operator.kept(_Verdicts)
    if tracing.has_no_data(tensors) or not record.operator.definition.is_pure:
        return False
    if not any(tracked := tuple(map(autograd.is_tracked, tensors))):
        return False
    verdicts.occasions[tracked] += 1
    is_due = tracked not in verdicts.opaque and first_calls.is_checked(verdicts.occasions[tracked])
    if is_due and _depends_on_numbers(record, rule, tensors, grads, tracked):
        verdicts.opaque.add(tracked)
    return tracked in verdicts.opaque


def _depends_on_numbers(
    record: CallRecord, rule: Rule, tensors: Sequence[Tensor], grads: Gradients, tracked: Sequence[bool]
) -> bool:
    count = len(tensors) - sum(grad is not None for grad in grads)

    def run(given: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(given[count:])
        saved = written_backward.with_copied_residuals(record, given[:count]) if rule.consumes else given[:count]
        with extra_runs.undone(rule.function):
            if rule is record.operator.definition.jvp:
                found = written_jvp.run(record, rule, saved, given[count:])
            else:
                found = written_backward.run(record, rule, saved, [g if g is None else next(remaining) for g in grads])
        return [grad for grad in found if grad is not None]

    # The rule may refuse these tensors, as when it takes only a subclass.
    with contextlib.suppress(Exception), agreement.outside_transforms(tensors) as plain:
        leaves = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(plain, tracked)]
        with torch.enable_grad(), tracing.function_modes_enabled(), (mode := RerunMode(leaves)):
            run(leaves)
        return mode.first_escape is not None and depends_on_escaped(run, plain, tracked, mode.escaped)
    return False
