"""What `@declop.kernel` leaves on a method, for the class statement to find."""

from __future__ import annotations

import types
from typing import NamedTuple

import torch

from .._errors import DefinitionError, suggest
from .._torch import keys, tracing
from .definition import Function

ATTRIBUTE = "_declop_kernel"


class KernelMark(NamedTuple):
    target: str | type
    priority: int
    when: Function | None


def marks_of(member: object) -> tuple[KernelMark, ...]:
    if not isinstance(member, types.FunctionType | staticmethod | classmethod):
        return ()
    marks: tuple[KernelMark, ...] = getattr(member, ATTRIBUTE, ()) or getattr(
        getattr(member, "__func__", None), ATTRIBUTE, ()
    )
    return marks


def read_target(target: object) -> str | type:
    """A dispatch key for a device or a key, and a class for a class."""
    if isinstance(target, type) and issubclass(target, torch.Tensor | tracing.DispatchMode):
        return target
    if isinstance(target, torch.device):
        target = target.type
    name = target.name if isinstance(target, torch.DispatchKey) else target
    if isinstance(name, str):
        key = keys.method_key(name) or {"meta": "Meta"}.get(name) or name
        if keys.parse(key) is not None and key != "Undefined":
            return key
    raise DefinitionError(
        f"declop.kernel: {target!r} is not a device, a dispatch key, a Tensor subclass or a TorchDispatchMode class."
        + suggest(str(name), [*keys.METHOD_KEYS, *torch.DispatchKey.__members__])
    )
