"""Lets a written `backward` ask `x.requires_grad`, as many do.

In a plain backward pass the answer says whether `x` needs a gradient. Under `torch.func` and in compiled code the rule
gets another tensor with the same values, which may deny it, and the rule would then skip a gradient that is needed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator, cached_per_operator
from .._read.definition import Function, Rule
from .._torch import tracing
from .call_record import CallRecord

_UNCHANGED = contextlib.nullcontext()


class _RequiresGradMode(TorchFunctionMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_asked = getattr(func, "__self__", None) is Tensor.requires_grad and func.__name__ == "__get__"
        return True if is_asked and any(args[0] is each for each in self.tensors) else func(*args, **(kwargs or {}))


@cached_per_operator
def _asks(operator: Operator, function: Function) -> bool:
    return "requires_grad" in Mentioned(operator.cls, [function]).names


def as_in_eager_mode(record: CallRecord, rule: Rule, saved: Sequence[Tensor]) -> AbstractContextManager[None]:
    if not _asks(record.operator, rule.function):
        return _UNCHANGED
    return _claiming([saved[meta.saved_index] for meta in record.wanted() if meta.saved_index is not None])


@contextlib.contextmanager
def _claiming(wanted: Sequence[Tensor]) -> Iterator[None]:
    if all(tensor.requires_grad for tensor in wanted):
        yield
    else:
        with tracing.function_modes_enabled(), _RequiresGradMode(wanted):
            yield
