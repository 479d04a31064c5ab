"""An op under an eager selective checkpoint whose policy saves its results.

The recomputation then takes those results from a cache, and skips the op. That is wrong where the op does more than
return them: where it writes to, or returns a view of, a tensor that the recomputation has made anew, or calls a
function whose tensors autograd has to meet again. Such an op runs after all. One that writes only to a buffer from
outside the region does not, since that write has been made.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._dispatch import subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, pick, tensors_in
from .._torch import checking, guards, tracing

_used: weakref.WeakSet[object] = weakref.WeakSet()
"""The storages that were written or viewed in the first pass of a checkpoint."""


class _AlreadyRun(checking.LightMode):
    """Answers a call of the op with the result that it has just given."""

    def __init__(self, overload: object, result: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.overload, self.result = overload, result

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return self.result if func is self.overload else func(*args, **(kwargs or {}))


def concerns(operator: Operator) -> bool:
    may_repeat_views = operator.signature.views and not operator.definition.options.effects
    return bool(operator.signature.mutable or may_repeat_views or operator.python_call)


def _storages(operator: Operator, flat: Flat) -> list[object]:
    """Those that the op writes to or, if it writes nothing, those that it may view. A write must not be repeated."""
    tensors = pick(flat, operator.signature.mutable) if operator.signature.mutable else tensors_in(flat)
    return [tensor.untyped_storage() for tensor in tensors if guards.is_plain(tensor) and checking.has_storage(tensor)]


def in_first_pass(operator: Operator, mode: object, flat: Flat) -> None:
    _used.update(_storages(operator, flat))


def in_recomputation(operator: Operator, mode: object, flat: Flat) -> Flat | None:
    if tracing.is_faking() or not (operator.python_call or any(s not in _used for s in _storages(operator, flat))):
        return None
    # The op runs before the mode counts the call, since the first pass does not count a call that is interrupted.
    signature, returns = operator.signature, operator.call(flat)
    with _AlreadyRun(operator.overload, signature.to_dispatcher(returns, flat)):
        saved = subclasses.hand_to(mode, operator, flat)
    return saved and fill(saved, pick(returns, signature.views), signature.views)
