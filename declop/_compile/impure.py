"""Tracing an op that is random or has effects.

Tracers take an op for a pure function. They would merge equal calls, recompute one to save memory, or run it at
compile time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick, tensors_in
from .._read.definition import Definition
from .._torch import compilers, library, patches


def concerns(definition: Definition, kind: type) -> bool:
    """Whether this kind of mode would treat the op as a pure function."""
    is_tracer = issubclass(kind, compilers.FakeMode) or compilers.is_proxy_mode(kind)
    return is_tracer and (definition.is_random or definition.options.effects)


@contextlib.contextmanager
def traced(
    definition: Definition, overload: library.Overload, mode: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]
) -> Iterator[None]:
    patches.constrain_wrapped_op(overload)
    with contextlib.ExitStack() as stack:
        if definition.options.effects:
            stack.enter_context(patches.hide_constants(mode, tensors, written))
        if definition.is_random and compilers.is_proxy_mode(type(mode)):
            patches.never_merge(overload)
            stack.enter_context(compilers.never_recomputed(mode, in_checkpoint=False))
        yield


def unless_replayable(operator: Operator, flat: Flat) -> contextlib.AbstractContextManager[None]:
    """A compiled checkpoint replays a draw on the device of the first tensor argument. It cannot replay an effect."""
    definition = operator.definition
    has_device = any(isinstance(slot, Tensor) for slot in flat[: operator.signature.positional])
    must_save = definition.options.effects or (definition.is_random and not has_device)
    return compilers.never_recomputed(in_checkpoint=True) if must_save else contextlib.nullcontext()


def in_checkpoint(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    """A checkpoint marks its nodes either before they are functionalized, or afterwards, from a mode of its own."""
    with unless_replayable(operator, flat):
        return subclasses.hand_to(mode, operator, flat)


def trace(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    with traced(operator.definition, operator.overload, mode, tensors_in(flat), pick(flat, operator.signature.mutable)):
        return subclasses.hand_to(mode, operator, flat)
