"""Letting a function that runs again in the backward pass read what it read in the forward pass.

Python looks up a closure variable when the function runs, so by then a loop variable has its last value. Such
variables get their old values back for the length of the run. A constant tensor that has been overwritten raises.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._dispatch import extra_runs
from .._dispatch.mentioned import Mentioned
from .._torch import tracing, transforms


def _version(tensor: Tensor) -> int:
    return tracing.version_of(transforms.innermost(tensor))


class OutsideState:
    """Make it before the function first runs."""

    def __init__(self, mentioned: Mentioned) -> None:
        self.variables, self.modules = mentioned.variables_read(), mentioned.modules()
        self.versions: Any = WeakIdKeyDictionary()
        self.updated_buffer: Tensor | None = None
        """One that the function wrote to in the forward pass."""

    def note(self, tensor: Tensor) -> None:
        self.versions.setdefault(tensor, _version(tensor))

    def end_forward_pass(self) -> None:
        """What the function changes by itself, such as a counter, is left to it."""
        self.variables = [variable for variable in self.variables if variable.get() is variable.before]
        for tensor in list(filter(self.was_overwritten, self.versions)):
            del self.versions[tensor]
            if any(tensor is buffer for module in self.modules for buffer in module.buffers(recurse=False)):
                self.updated_buffer = tensor

    def was_overwritten(self, tensor: Tensor) -> bool:
        return tensor in self.versions and self.versions[tensor] != _version(tensor)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        return extra_runs.with_old_values(self.variables)
