"""Seeing where `forward` leaves torch, or draws random numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import tracing

_EXITS = {getattr(Tensor, name): name for name in ("numpy", "data_ptr", "__array__", "__dlpack__", "tolist", "item")}
_RAW = ("numpy", "data_ptr", "__array__", "__dlpack__")

_OPAQUE = re.compile(
    r"numpy\(\)|to numpy|data pointer|have storage|export tensors that require|out=\.\.\. arguments|"
    r"derivative for .* is not implemented|forward AD with|meta tensor|Meta' backend|with Meta tensors|"
    r"register_meta function"
)


class LeftTorch(RuntimeError):
    """Code asked for the data of a tensor that has none."""


def leaves_torch(error: BaseException) -> bool:
    """Whether this is how torch says that some code cannot be traced, batched or differentiated."""
    return isinstance(error, LeftTorch) or (
        isinstance(error, RuntimeError | TypeError) and _OPAQUE.search(str(error)) is not None
    )


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200]


class Watcher(TorchFunctionMode):
    """Notes the functions that are called. It stops code that would read memory that is not there."""

    def __init__(self) -> None:
        super().__init__()
        self.called: set[object] = set()
        self.exit: str | None = None
        """The method through which floating values left torch."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.called.add(func)
        name = _EXITS.get(func)
        if name in _RAW and tracing.has_no_data(args[:1]):
            raise LeftTorch(f"it calls Tensor.{name}()")
        if name and (args[0].is_floating_point() or args[0].is_complex()):
            self.exit = name
        return func(*args, **(kwargs or {}))


@contextmanager
def watching() -> Iterator[Watcher]:
    watcher = Watcher()
    with tracing.function_modes_enabled(), watcher:
        yield watcher


class Draws(tracing.DispatchMode):
    """Notes random ops where no generator would show them: on fake tensors."""

    drew = False
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            given = tracing.schema_arguments(func, args, kwargs or {})
            off = any(given.get(name, 1) in (0, False) for name in ("dropout_p", "dropout", "train", "training"))
            self.drew |= not off and given.get("generator") is None
        return func(*args, **(kwargs or {}))


def generators(tensors: Sequence[Tensor]) -> list[torch.Generator]:
    """The default generators that code on these tensors would draw from."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
    found = [torch.default_generator]
    for device in devices:
        found += getattr(getattr(torch, device.type, None), "default_generators", ())[device.index or 0 :][:1]
    return found


def random_state(tensors: Sequence[Tensor]) -> list[bytes]:
    with tracing.real_tensors():
        return [tracing.as_bytes(generator.get_state()) for generator in generators(tensors)]
