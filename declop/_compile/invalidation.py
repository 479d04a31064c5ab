"""Dropping compiled code when an op that it was traced from changes."""

from __future__ import annotations

import weakref

from .._dispatch.operator import Operator
from .._torch import tracing

_traced: weakref.WeakSet[Operator] = weakref.WeakSet()


def note_traced(operator: Operator) -> None:
    _traced.add(operator)


def was_traced(operator: Operator) -> bool:
    return operator in _traced


def invalidate(operator: Operator) -> None:
    if operator in _traced:
        tracing.reset_dynamo()
