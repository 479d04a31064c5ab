"""Replacing an op by its `forward` in an exported program, so that the program runs without the op's library.

torch applies a table of decompositions beneath functionalization. There an op that writes is already wrapped in
another, and in-place code in `forward` would stay in the graph. So the table's entries are applied from above.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

from .._dispatch import escape_detection, shared_results, subclasses
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat
from .._read.keywords import TORCH_NAMESPACES
from .._torch import export, tracing

_LARGEST_CONSTANT = 1024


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


class _ConstantsAsOps(tracing.DispatchMode):
    """`run_decompositions` cannot add a constant to a program, so a constant tensor is built from its numbers."""

    supports_higher_order_operators = True

    def __init__(self, operator: Operator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operator = operator

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.lift_fresh.default or tracing.has_no_data(args):
            return func(*args, **(kwargs or {}))
        [constant] = args
        if constant.numel() > _LARGEST_CONSTANT:
            reason = (
                f"forward uses a constant tensor of {constant.numel()} elements, which torch cannot add to a program"
            )
            raise self.operator.missing("cannot be decomposed", reason, "Pass that tensor as an argument")
        with tracing.real_tensors():
            numbers = constant.flatten().tolist()
        like = {"dtype": constant.dtype, "device": constant.device}
        items = [torch.full((1,), number, **like) for number in numbers] or [torch.empty(0, **like)]
        return torch.cat(items).view(constant.shape).clone()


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
        with subclasses.as_kernel(), escape_detection.watching(), _ConstantsAsOps(operator):
            return shared_results.as_promised(operator, operator.run(operator.definition.forward, flat), flat)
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
