"""What graphs assume about an op's results.

`_compile` fills this in as it traces an op. It lives here so that eager calls can consult it without loading anything
that tracing needs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from .._lower.signature import Flat
from .operator import Operator


class GraphExpectations:
    def __init__(self) -> None:
        self.check: Callable[[Operator, Flat, Flat], None] | None = None
        """Raises if the returns of a kernel are not what its fake promised."""
        self.restride: Callable[[Operator, Flat, Flat], Flat] | None = None
        """Gives those returns the strides of the derived fake."""
        self.contiguous: set[bool] = set()
        """For each result that the derived fake has given, whether it was contiguous."""

    def enforce(self, operator: Operator, flat: Flat, returns: Flat) -> Flat:
        if self.check is not None:
            self.check(operator, flat, returns)
        return returns if self.restride is None else self.restride(operator, flat, returns)


_known: weakref.WeakKeyDictionary[Operator, GraphExpectations] = weakref.WeakKeyDictionary()


def of(operator: Operator) -> GraphExpectations:
    return _known.get(operator) or _known.setdefault(operator, GraphExpectations())
