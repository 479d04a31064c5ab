"""Replacing an op by its `forward` in an exported program, so that the program runs without the op's library.

torch applies a table of decompositions beneath functionalization. There an op that writes is already wrapped in
another, and in-place code in `forward` would stay in the graph. So the table's entries are applied from above.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from .._dispatch import aliasing, escape_detection, subclasses
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, tensors_in
from .._read.keywords import TORCH_NAMESPACES
from .._torch import export, tracing


class _Expansion(threading.local):
    is_expanding = False
    """Ops that an expanded `forward` calls are expanded too: the result must not need them."""


_state = _Expansion()


class Decomposition:
    """An entry of the table."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def __call__(self, *args: object, **kwargs: object) -> Any:
        signature = self.operator.signature
        flat = signature.bind(args, kwargs)
        return signature.to_dispatcher(expand(self.operator, flat), flat)


def check(operator: Operator) -> None:
    if not operator.definition.has_body:
        raise _refuse(operator, "forward has no body")
    if operator.definition.options.effects:
        raise operator.missing(
            "cannot be decomposed",
            "it has effects, which a graph of torch ops would lose",
            "Leave it out of the table, and import its module where the program runs",
        )


def _refuse(operator: Operator, reason: str) -> MissingRuleError:
    remedy = "Write forward in traceable torch code, and move the rest to a kernel such as `cpu`"
    return operator.missing("cannot be decomposed", reason, remedy)


def expand(operator: Operator, flat: Flat) -> Flat:
    check(operator)
    before, _state.is_expanding = _state.is_expanding, True
    try:
        with subclasses.as_kernel(), escape_detection.watching():
            return aliasing.clone_if_aliased(operator.run(operator.definition.forward, flat), tensors_in(flat))
    except Exception as error:
        if isinstance(error, MissingRuleError) or not (
            escape_detection.leaves_torch(error) or tracing.is_data_dependent(error)
        ):
            raise
        raise _refuse(operator, f"forward cannot be traced ({escape_detection.summary(error)})") from error
    finally:
        _state.is_expanding = before


def is_foreign_to_torch(operator: Operator) -> bool:
    """False for a class that is attached to one of torch's own ops, which every process has."""
    return operator.definition.identity.namespace not in TORCH_NAMESPACES


def is_wanted(operator: Operator) -> bool:
    if _state.is_expanding:
        return is_foreign_to_torch(operator)
    return isinstance(export.decomposition_table().get(operator.overload), Decomposition)


def at_functional(operator: Operator, mode: contextlib.AbstractContextManager[object], flat: Flat) -> Flat | None:
    if not is_wanted(operator):
        return None
    with mode:
        return expand(operator, flat)
