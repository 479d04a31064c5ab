"""Dropping the compiled code that was traced from an op, when that op is redefined or gets other kernels.

Such code would mix the new kernels with the old rules. Each compile that meets an op gets one Dynamo guard, which
fails once any of its ops has changed. Code that never met the op is left alone.
"""

from __future__ import annotations

import weakref

from .._dispatch.operator import Operator
from .._torch import compilers

_guards: weakref.WeakKeyDictionary[Operator, weakref.WeakSet[compilers.CompileGuard]] = weakref.WeakKeyDictionary()
_unguarded: weakref.WeakSet[Operator] = weakref.WeakSet()


def note_traced(operator: Operator) -> None:
    guards = _guards.setdefault(operator, weakref.WeakSet())
    guard = compilers.current_compile()
    if guard is not None:
        guards.add(guard.installed(operator.qualname))


def note_unguarded(operator: Operator) -> None:
    """Say that an existing op is traced where declop cannot see it. Any compiled function may then hold it."""
    _unguarded.add(operator)
    note_traced(operator)


def invalidate(operator: Operator) -> None:
    if operator in _unguarded:
        compilers.reset_dynamo()
    for guard in list(_guards.get(operator, ())):
        guard.expire()
