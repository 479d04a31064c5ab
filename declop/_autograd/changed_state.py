"""The derived backward pass of a call whose outside state may have changed. See `_dispatch/state_snapshots.py`.

The old values of a tensor that has been overwritten are gone, so a gradient that is computed from it raises, as it
would in plain code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import kernel_checks, state_snapshots
from .._dispatch.operator import Operator
from .._dispatch.state_snapshots import StateSnapshot
from .._torch import autograd
from . import derived
from .call_record import CallRecord
from .dependence import Dependence
from .first_outputs import FirstOutputs
from .function import Gradients


class CallState:
    """Make it just before `forward` runs. The slots may name Opaque objects."""

    __slots__ = ("first_outputs", "operator", "snapshot")

    def __init__(self, operator: Operator, slots: Sequence[object] = ()) -> None:
        self.operator = operator
        self.snapshot: StateSnapshot | None = _snapshot(operator, slots)
        self.first_outputs: FirstOutputs | None = None

    def end_forward_pass(self, outputs: Iterable[Tensor | None]) -> None:
        assert self.snapshot is not None
        self.snapshot = self.snapshot.after_forward_pass()
        if self.snapshot.paths.steps or self.operator.python_call or self.operator.definition.takes_opaque:
            self.first_outputs = FirstOutputs.of(self.operator, outputs)

    def is_repeated_by(self, outputs: Iterable[Tensor | None]) -> bool:
        """If not, the backward pass must go through `gradients`."""
        return self.first_outputs is None or self.first_outputs.match(outputs)

    def has_changed(self) -> bool:
        """If it has, the backward pass must go through `gradients`."""
        if self.snapshot is not None and any(self.snapshot.changes()):
            return True
        self._release()
        return False

    def _release(self) -> None:
        """As autograd frees saved tensors. An old value may hold an earlier graph, and that the one before."""
        if not autograd.keeps_graph():
            self.snapshot = None

    def gradients(self, record: CallRecord, compute: Callable[[], Gradients]) -> Gradients:
        """`compute` runs `forward` again, with the old values of `record.assigned`."""
        assigned, overwritten = ([], []) if self.snapshot is None else self.snapshot.changes()
        self._release()
        # Outputs may depend on an overwritten tensor although the gradients do not.
        record.first_outputs = None if overwritten else self.first_outputs
        if not (assigned or overwritten):
            return compute()
        record.assigned, dependence = assigned, Dependence(overwritten, _read_by)
        try:
            with dependence.following():
                found = compute()
        finally:
            record.assigned = ()
        if sources := dependence.sources_behind(found):
            raise record.operator.missing(
                derived.REVERSE.what,
                f"its derivative runs forward again, but that reads a tensor of shape {tuple(sources[0].shape)} "
                "outside its arguments, which has been modified by an inplace operation since the call",
                "Write to that tensor after the backward pass, or replace it with a new one",
            )
        return found


def _snapshot(operator: Operator, slots: Sequence[object]) -> StateSnapshot:
    # The function of a higher-order op has a snapshot of its own.
    objects = kernel_checks.objects_in(list(slots)) if slots and operator.python_call is None else ()
    return state_snapshots.reader_for(operator).snapshot(objects)


def _read_by(operator: Operator, slots: Sequence[object]) -> list[Any]:
    return _snapshot(operator, slots).values
