"""Showing each call of each op to an observer, for `declop.record`.

While there is an observer, no call skips the dispatcher, so the dispatcher's handlers see them all. Generated code has
no test for observers, and costs the same whether or not a program ever has one.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TypeAlias

from .._lower.signature import Flat, tensors_in
from .._torch import guards, keys, tracing
from . import registry
from .operator import Operator

Observer: TypeAlias = Callable[[Operator, Flat], None]
_Rule: TypeAlias = Callable[[Operator, keys.KeySet, Flat], Flat]

active: list[Observer] = []
"""They see the calls of every thread, since autograd runs a backward pass on threads of its own."""


class _ShownAtAutograd(threading.local):
    operator: Operator | None = None
    """The op whose call has been shown, and is on its way down to a backend."""


_shown = _ShownAtAutograd()


def add(observer: Observer) -> None:
    with registry.lock:
        active.append(observer)
        _forget_shortcuts()


def remove(observer: Observer) -> None:
    with registry.lock:
        active.remove(observer)
        _forget_shortcuts()


def _forget_shortcuts() -> None:
    for registration in list(registry.registrations.values()):
        registration.operator.changed()


def show(operator: Operator, flat: Flat, rule: _Rule, at_autograd: bool) -> _Rule:
    """Show a call that has reached an autograd key or else a backend, once. Gives the rule to go on with.

    A call is shown at autograd if it can be, since grad mode is off further down, and an op that runs only once never
    gets there. A call in inference mode, under a transform or on a Tensor subclass is shown at its backend.
    """
    tensors = tensors_in(flat)
    is_due = bool(tensors) and guards.are_plain(tensors) if at_autograd else _shown.operator is not operator
    if is_due and not tracing.is_faking(tensors):
        for observer in list(active):
            observer(operator, flat)
    return functools.partial(_run_marked, operator if is_due and at_autograd else None, rule)


def _run_marked(shown: Operator | None, rule: _Rule, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    outer, _shown.operator = _shown.operator, shown
    try:
        return rule(operator, key_set, flat)
    finally:
        _shown.operator = outer
