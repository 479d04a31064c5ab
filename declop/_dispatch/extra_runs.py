"""Undoing a run of a method that was made only for a check, so that the check does not change what the op does.

Variables, containers, generators, tensors and arrays that the method reaches are put back. What it prints or writes to
a file cannot be; an op for which that matters has `effects=True`, and is never given an extra run.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._torch import tracing
from .reached_state import ReachedState, ReachedVariable, without_collection


class UndoableState(ReachedState):
    """It also copies tensors and arrays. An object that cannot be inspected or restored is left alone."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[Any, Any]] = []

    @tracing.skip_dynamo
    def on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        with contextlib.suppress(Exception):  # It would be raised inside the author's code.
            return super().on_call(frame, event, argument)
        return None

    def _open(self, value: Any) -> None:
        with contextlib.suppress(Exception):
            super()._open(value)
            if type(value) is Tensor:  # Parameters are left out: they are large, and it is buffers that methods write.
                with tracing.real_tensors():
                    self._copies.append((value, value.detach().clone()))
            elif type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.flags.writeable:
                self._copies.append((value, value.copy()))

    def has_written(self) -> bool:
        """Whether a tensor that was reached, such as a module's buffer, has other values now."""
        tensors = [pair for pair in self._copies if isinstance(pair[0], Tensor) and pair[0].layout is torch.strided]
        return any(not (now.is_meta or before.isnan().any() or torch.equal(now, before)) for now, before in tensors)

    def undo(self) -> None:
        with contextlib.suppress(Exception):
            self.undo_draws()
            self.undo_stores()
        for value, before in self._copies:
            with contextlib.suppress(Exception), tracing.real_tensors():
                if not isinstance(value, Tensor):
                    value[...] = before
                elif not torch.equal(value, before):
                    value.data = value.data.copy_(before) if value.shape == before.shape else before


_after_undoing: ContextVar[contextlib.ExitStack | None] = ContextVar("after_undoing", default=None)


@contextlib.contextmanager
def undone(*roots: object) -> Iterator[UndoableState]:
    """The roots are the function that the block runs, and the objects that it is given."""
    state, debugger = UndoableState(), sys.gettrace()
    token = _after_undoing.set(afterwards := contextlib.ExitStack())
    sys.settrace(None)
    try:
        with contextlib.suppress(Exception):
            state.add(roots)
        # `traced_methods` would take the bound method for that of a trace, and leave its guards to this state.
        with without_collection():
            sys.settrace(functools.partial(state.on_call))
            yield state
    finally:
        sys.settrace(debugger)
        state.undo()
        _after_undoing.reset(token)
        afterwards.close()


@contextlib.contextmanager
def with_old_values(variables: Iterable[ReachedVariable]) -> Iterator[None]:
    """For the length of a block, each variable holds what it did when it was noted.

    Inside `undone` that lasts until the undoing is over, which would otherwise take the old values for the right ones.
    """

    def put_back(now: ReachedVariable, lent: object) -> None:
        if now.get() is lent:  # Otherwise another thread has assigned to it meanwhile.
            now.restore()

    with contextlib.ExitStack() as own:
        afterwards = _after_undoing.get() or own
        for variable in variables:
            if variable.get() is not variable.before:
                afterwards.callback(put_back, ReachedVariable(variable.owner, variable.name), variable.before)
                variable.restore()
        yield
