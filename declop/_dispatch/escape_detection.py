"""Seeing where a method leaves torch.

Autograd, `vmap` and tracers follow only torch ops. Values that escape to NumPy, a raw pointer or a Python number are
lost to them, sometimes with an error and sometimes in silence. The modes here notice both.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import DeclopError
from .._torch import autograd, tracing, transforms

_MEMORY_ESCAPES = frozenset({"numpy", "data_ptr", "__array__", "__dlpack__"})
ESCAPES = {getattr(Tensor, name): name for name in (*_MEMORY_ESCAPES, "tolist", "item", "__float__", "__complex__")}

_OPAQUE = re.compile(
    r"numpy\(\)|to numpy|data pointer|have storage|export tensors that require|out=\.\.\. arguments|"
    r"derivative for .* is not implemented|forward AD with|meta tensor|Meta' backend|with Meta tensors|"
    r"register_meta function|Attempting to use FunctionalTensor on its own|already associated to a python object|"
    r"NYI SymInt equality|"
    r"attempting to call Tensor.requires_grad_|but got SymInt"
)


class LeftTorch(RuntimeError):
    """Code asked for the data of a tensor that has none."""


def leaves_torch(error: BaseException) -> bool:
    """Whether this is how torch says that some code cannot be traced, batched or differentiated."""
    return isinstance(error, LeftTorch) or (
        isinstance(error, RuntimeError | TypeError) and _OPAQUE.search(str(error)) is not None
    )


def needs_data(error: BaseException) -> bool:
    """Whether code failed for want of a fake tensor's data."""
    names = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
    return type(error).__name__ in names


def reads_batched_value(error: BaseException) -> bool:
    return str(error).startswith("vmap: It looks like") and "data-dependent control flow" in str(error)


def is_untraceable(error: BaseException) -> bool:
    """Whether this is torch's complaint about such code, which declop should explain."""
    return not isinstance(error, DeclopError) and (leaves_torch(error) or needs_data(error))


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200]


class EscapeMode(TorchFunctionMode):
    """Notes the functions that are called. It stops code that would read memory that is not there."""

    def __init__(self, detaching: bool = False) -> None:
        super().__init__()
        self.detaching = detaching
        self.had_forward_mode = autograd.is_forward_enabled()
        self.called: set[object] = set()
        self.value_escape: str | None = None
        """The method through which floating values left torch."""
        self.memory_escape: str | None = None
        """The same, if it hands out memory, as for NumPy or a kernel."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.called.add(func)
        name = ESCAPES.get(func)
        if name in _MEMORY_ESCAPES and (tracing.has_no_data(args[:1]) or transforms.is_functionalized(args[0])):
            raise LeftTorch(f"it calls Tensor.{name}()")
        # Forward mode is off inside an autograd Function, which has a derivative of its own.
        if name and autograd.is_inexact(args[0]) and autograd.is_forward_enabled() >= self.had_forward_mode:
            self.value_escape, self.memory_escape = name, name if name in _MEMORY_ESCAPES else self.memory_escape
        if self.detaching and name in _MEMORY_ESCAPES:
            args = args[0].detach(), *args[1:]
        return func(*args, **(kwargs or {}))


@contextmanager
def watching(detaching: bool = False) -> Iterator[EscapeMode]:
    """With `detaching`, NumPy may read a tensor that autograd follows, as it may in a kernel."""
    mode = EscapeMode(detaching)
    with tracing.function_modes_enabled(), mode:
        yield mode


class StaticShapeMode(tracing.DispatchMode):
    """Stops code that takes a number or a size from the data, though a tracer might be able to follow that."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tags = getattr(func, "tags", ())
        is_dynamic = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        if func is torch.ops.aten.index.Tensor:
            is_dynamic = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if is_dynamic:
            raise LeftTorch(f"it calls {func}")
        return func(*args, **(kwargs or {}))
