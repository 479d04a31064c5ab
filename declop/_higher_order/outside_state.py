"""Letting a function that runs again in the backward pass read what it read in the forward pass.

Python looks up a closure variable when the function runs, so by then a loop variable has its last value. Such
variables get their old values back for the length of the run. A constant tensor that has been overwritten raises.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._dispatch import extra_runs, state_snapshots
from .._dispatch.operator import Operator
from .._torch import tracing, transforms


def _version(tensor: Tensor) -> int:
    return tracing.version_of(transforms.innermost(tensor))


class OutsideState:
    """Make it before the function first runs."""

    def __init__(self, operator: Operator, function: object) -> None:
        self.snapshot = state_snapshots.reader_for(operator).snapshot([function])
        self.versions: Any = WeakIdKeyDictionary()
        self.updated_buffer: Tensor | None = None
        """One that the function wrote to in the forward pass."""

    def note(self, tensor: Tensor) -> None:
        self.versions.setdefault(tensor, _version(tensor))

    def end_forward_pass(self, modules: Iterable[nn.Module]) -> None:
        """What the function changes by itself, such as a counter, is left to it."""
        self.snapshot = self.snapshot.after_forward_pass()
        buffers = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
        for tensor in list(filter(self.was_overwritten, self.versions)):
            del self.versions[tensor]
            if id(tensor) in buffers:
                self.updated_buffer = tensor

    def was_overwritten(self, tensor: Tensor) -> bool:
        return tensor in self.versions and self.versions[tensor] != _version(tensor)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        return extra_runs.with_old_values(self.snapshot.changes()[0])
