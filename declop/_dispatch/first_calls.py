"""Which calls of an op are checked for mistakes that would otherwise give a wrong gradient in silence.

Most such mistakes are made on every call. So only an op's first recorded calls are checked, and these go through the
general rules. Later ones take the generated code and pay nothing. A call counts as a first one again when other tensors
require gradients than before, or when it is given an `Opaque` object that the op has not met.

The checks themselves are in `kernel_checks` (the first run), and in `_autograd/rerun_checks.py` (the second).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable

from torch import Tensor

from .._errors import Place, warn
from .._types.handles import OpaqueKind
from .mentioned import Mentioned
from .operator import Operator

_CALLS = 2
_PATTERNS, _OBJECTS = 8, 64
"""So many patterns of `requires_grad`, and so many Opaque objects, get first calls of their own."""


class FirstCalls:
    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        functions = [definition.forward.function, *(kernel.method.function for kernel in operator.kernels)]
        mentioned = Mentioned(operator.cls, functions)
        kinds = (kind for parameter in definition.parameters + definition.fields for kind in parameter.kind.walk())
        has_objects = any(isinstance(kind, OpaqueKind) for kind in kinds)
        self.may_hold_parameters = operator.python_call is None and (
            has_objects or not definition.options.recompute or bool(mentioned.parameters())
        )
        """A call may use a tensor that requires a gradient although none of its arguments does."""
        self.remaining = _CALLS
        self.is_endless = not definition.is_random and mentioned.has_generator()
        """A generator may be used on some calls only, as by dropout in training, so every rerun is compared."""
        self.checks_kernel = False
        """The next run of a kernel on real tensors goes through `kernel_checks`."""
        self.listeners: list[Callable[[], None]] = []
        """Called when calls start or stop being checked."""
        self._patterns: set[Hashable] = set()
        self._objects: set[int] = set()
        self._warned: set[str] = set()
        self._occasions = 0

    def is_due(self) -> bool:
        return self.remaining > 0

    def is_next_check(self) -> bool:
        """For a check that is made on the first four occasions, and then on the 8th, the 16th and so on."""
        self._occasions += 1
        return self._occasions <= 4 or self._occasions.bit_count() == 1

    def keep_comparing(self) -> None:
        if not self.is_endless:
            self.is_endless = True
            self._notify()

    def count(self) -> None:
        self._set_remaining(self.remaining - 1)

    def _set_remaining(self, count: int) -> None:
        was_due, self.remaining = self.is_due(), count
        if was_due != self.is_due():
            self._notify()

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()

    def meet_tensors(self, tensors: Iterable[Tensor]) -> None:
        pattern = tuple([tensor.requires_grad for tensor in tensors])
        if pattern not in self._patterns and len(self._patterns) < _PATTERNS:
            self._patterns.add(pattern)
            self._set_remaining(max(self.remaining, 1))

    def meet_objects(self, *objects: object) -> bool:
        """Whether the call is to be checked."""
        for value in objects:
            if id(value) not in self._objects and len(self._objects) < _OBJECTS:
                self._objects.add(id(value))
                self._set_remaining(max(self.remaining, 1))
        return self.remaining > 0

    def warn(self, cause: str, place: Place, message: str) -> None:
        """Once for each op and cause."""
        if cause not in self._warned:
            self._warned.add(cause)
            warn(place, message)


_known: weakref.WeakKeyDictionary[Operator, FirstCalls] = weakref.WeakKeyDictionary()


def of(operator: Operator) -> FirstCalls:
    return _known.get(operator) or _known.setdefault(operator, FirstCalls(operator))


def compares_reruns(operator: Operator, is_first_call: bool = False) -> bool:
    """Whether a call keeps some of its outputs, to compare a second run of `forward` with them."""
    definition = operator.definition
    may_rerun = definition.has_body and not (definition.backward or definition.is_random or definition.options.effects)
    return may_rerun and not definition.backward_kernels and (is_first_call or of(operator).is_endless)
