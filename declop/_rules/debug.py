"""`DECLOP_DEBUG=1`: the cheap checks, on every real call. When it is off, the hooks here are the plain functions."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._lower.signature import Flat
from .._read.definition import Method
from .operator import Operator

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

ENABLED = os.environ.get("DECLOP_DEBUG", "") not in ("", "0")


def _run_checked(operator: Operator, method: Method, flat: Flat) -> Flat:
    from . import audit  # it uses the rules that use this module

    return audit.run_kernel(operator, method, flat)


run_kernel: Callable[[Operator, Method, Flat], Flat] = _run_checked if ENABLED else Operator.run


def checked_backward(run_rule: _Rule) -> _Rule:
    """For a function that takes a record, a written rule, the saved tensors and the gradients, and runs that rule."""
    if not ENABLED:
        return run_rule

    def checked(record: Any, rule: Any, kept: Any, grads: Any, *rest: Any, **keywords: Any) -> Any:
        from . import audit

        with audit.backward(record, rule, kept, grads):
            return run_rule(record, rule, kept, grads, *rest, **keywords)

    return cast(_Rule, checked)
