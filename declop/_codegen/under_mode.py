"""A call that needs no gradient, under a dispatch mode.

The mode must see the op, so the call goes through the dispatcher. But it can leave out the autograd key, where it
would enter Python only to find that there is nothing to record.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import fast_path, first_calls
from .._dispatch.operator import Operator
from .._torch import autograd, guards, keys, library
from .._types.kind import tupled
from .source import Module

_PAST_AUTOGRAD = """
    if _d_dispatch_modes() and not ($is_watched_otherwise) and ($tests):
        _d_tensors = $tensors
        _d_guard, _d_redispatch, _d_unless_registered, _d_requires_grad = $known.last.get($len(_d_tensors), $not_found)
        if not _d_guard(*_d_tensors):
            _d_guard, _d_redispatch, _d_unless_registered, _d_requires_grad = $known.find(_d_tensors)
        _d_was_enabled = $is_grad_enabled()
        if _d_redispatch and not (_d_was_enabled and _d_requires_grad) and $registered.isdisjoint(_d_unless_registered):
            try:
                $set_grad_enabled(False)
                return _d_redispatch($slots)
            finally:
                $set_grad_enabled(_d_was_enabled)
"""

_Found = tuple[Callable[..., bool], Callable[..., Any] | None, frozenset[str], bool]
_NOT_FOUND: _Found = guards.never, None, frozenset(), True
_REMEMBERED = 8


class _CallsUnderModes:
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.last: dict[int, _Found] = {}
        """By the number of tensors, which a guard needs to be the same."""
        self.known: list[tuple[int, _Found]] = []

    def find(self, tensors: Sequence[Tensor]) -> _Found:
        if not (tensors and all(map(guards.is_plain, tensors))):
            return _NOT_FOUND
        fitting = (found for count, found in self.known if count == len(tensors) and found[0](*tensors))
        found = self.last[len(tensors)] = next(fitting, None) or self._learn(tensors)
        return found

    def _learn(self, tensors: Sequence[Tensor]) -> _Found:
        if len(self.known) == _REMEMBERED or not guards.can_guard(tensors):
            return _NOT_FOUND
        key_set = keys.of_call(tensors)
        direct = fast_path.direct_call(self.operator, key_set - keys.key_set("Python", "PythonTLSSnapshot"))
        if direct is None or direct.autocast or not keys.has_autograd(key_set):
            return _NOT_FOUND
        redispatch = functools.partial(library.redispatcher(self.operator.overload), keys.without_autograd(key_set))
        requires_grad = first_calls.of(self.operator).may_hold_parameters or any(t.requires_grad for t in tensors)
        found = guards.tensor_guard(tensors), redispatch, direct.unless_registered, requires_grad
        self.known.append((len(tensors), found))
        return found


def lines(operator: Operator, module: Module, tests: str, tensors: Sequence[str], slots: Sequence[str]) -> list[str]:
    """Lines that take such a call, if its slots pass their `tests`. An op that writes has versions to count."""
    if operator.signature.mutable:
        return []
    return module.fill(
        _PAST_AUTOGRAD,
        is_watched_otherwise=guards.WATCHED_APART_FROM_DISPATCH_MODES,
        tests=tests or "True",
        known=module.name(_CallsUnderModes(operator), "calls_under_modes"),
        tensors=tupled(tensors),
        not_found=module.name(_NOT_FOUND, "not_found"),
        registered=library.FOREIGN,
        set_grad_enabled=autograd.set_grad_enabled,
        slots=", ".join(slots),
    )
