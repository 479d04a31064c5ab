"""Whether a call may skip the dispatcher, or a part of it.

The dispatcher costs several microseconds, most of them in boxing arguments for Python. A call may go straight to its
kernel only if nobody could tell: no other kernel lies on its way, and this torch is one whose private names behave as
declop expects. Every shortcut asks this module, so turning it off here turns off all of them.
"""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .. import _torch
from .._lower.signature import Flat, tensors_in
from .._torch import guards, keys, library, memory, tables, tracing, transforms  # noqa: F401 (importing them fills MISSING)
from . import first_calls, kernels, observers
from .operator import Operator, cached_per_operator

DEBUG = os.environ.get("DECLOP_DEBUG", "") not in ("", "0")
_DIRECT = os.environ.get("DECLOP_DIRECT", "1") != "0"

_traced_with_tangents: weakref.WeakSet[Operator] = weakref.WeakSet()


@functools.cache
def _torch_is_as_expected() -> bool:
    problems = [f"it lacks torch.{name}" for name in _torch.MISSING]
    if not problems and _torch.VERSION > _torch.NEWEST_TESTED:
        from .._torch import selftest

        problems = selftest.failures()
    if problems:
        warnings.warn(
            f"declop sends every call through the dispatcher, which is slower, since torch {torch.__version__} is not "
            f"as it expects: {'; '.join(problems)}. Results are the same. A newer declop may know this torch.",
            stacklevel=2,
        )
    return not problems


def may_generate_kernels(operator: Operator) -> bool:
    """An existing op has kernels that declop does not know. Debug checks and modules need the general rules."""
    needs_general_rules = operator.definition.identity.existing or DEBUG or operator.signature.in_modules
    return not needs_general_rules and _torch_is_as_expected()


def may_skip_dispatcher(operator: Operator) -> bool:
    return _DIRECT and may_generate_kernels(operator)


def graphs_may_hold_tangents(operator: Operator) -> bool:
    """Compiled code enters no dual level. So once an op is traced in forward mode, each call looks for tangents."""
    return operator in _traced_with_tangents


def note_traced_with_tangents(operator: Operator) -> None:
    if operator not in _traced_with_tangents:
        _traced_with_tangents.add(operator)
        operator.changed()


class DirectCall(NamedTuple):
    """How calls with some set of dispatch keys reach their kernel without the dispatcher."""

    backend: str
    autocast: str | None
    """The device type whose autocast is on."""
    unless_registered: frozenset[str]
    """Kernels that would lie on the way. They may be added to `library.FOREIGN` at any time, so each call checks."""


def direct_call(operator: Operator, key_set: keys.KeySet) -> DirectCall | None:
    """None if a call with these keys needs the dispatcher."""
    return _direct_call(operator, key_set.raw_repr())


@cached_per_operator
def _direct_call(operator: Operator, raw_keys: int) -> DirectCall | None:
    key_set = keys.from_raw(raw_keys)
    backend = keys.plain_backend(key_set)
    if backend is None or not (operator.is_current and may_generate_kernels(operator)):
        return None
    if first_calls.of(operator).checks_kernel or observers.active:
        return None
    above = keys.on_the_way(key_set, backend)
    passed = [*above, backend, *keys.COMPOSITES]
    if _has_kernel_for(operator, above) or not tables.registered_in_cpp(operator.qualname).isdisjoint(passed):
        return None
    names = frozenset(library.foreign_name(operator.qualname, key) for key in passed)
    return DirectCall(backend, keys.autocast_device(key_set), names)


def direct_backend(operator: Operator, key_set: keys.KeySet) -> str | None:
    """The backend whose kernel the general rules may call themselves, in place of a redispatch with these keys."""
    found = direct_call(operator, key_set) if _DIRECT else None
    return found.backend if found and library.FOREIGN.isdisjoint(found.unless_registered) else None


def _has_kernel_for(operator: Operator, stops: Iterable[str | type]) -> bool:
    return any(kernels.candidates(operator, stop) for stop in stops)


def forward_is_all(operator: Operator, flat: Flat) -> bool:
    """Whether `forward` could run as plain code in place of this call, and pass over nothing that the class says."""
    definition, tensors = operator.definition, tensors_in(flat)
    if not definition.has_body or definition.has_written_derivative or definition.options.effects:
        return False
    if (definition.vmap and transforms.active()) or (definition.flops and tracing.dispatch_modes()):
        return False
    if definition.fake and tracing.is_faking(tensors):
        return False
    if not operator.kernels:
        return True
    backend = keys.backend_of(tensors)
    stops: list[str | type] = [type(each) for each in (*tracing.dispatch_modes(), *tensors)]
    stops += keys.on_the_way(keys.of_call(tensors), backend)
    return not _has_kernel_for(operator, stops) and kernels.choose(operator, backend, flat) is None
