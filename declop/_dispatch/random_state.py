"""Noticing that code draws random numbers, and undoing a draw."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._torch import accelerators, tracing


class RandomOpMode(tracing.DispatchMode):
    """Notes random ops where no generator would show them: on fake tensors."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drew = False

    def __enter__(self) -> RandomOpMode:
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            given = tracing.schema_arguments(func, args, kwargs or {})
            off = any(given.get(name, 1) in (0, False) for name in ("dropout_p", "dropout", "train", "training"))
            self.drew |= not off and given.get("generator") is None
        return func(*args, **(kwargs or {}))


class HasState(Protocol):
    """A `torch.Generator`, or a `_DeviceState`."""

    def get_state(self) -> Tensor: ...

    def set_state(self, state: Tensor, /) -> object: ...


class _DeviceState:
    """The default generator of a backend that does not hand it out, such as MPS."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.module = device, accelerators.module_of(device)

    def get_state(self) -> Tensor:
        state: Tensor = self.module.get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        self.module.set_rng_state(state, self.device)


def generators(tensors: Sequence[Tensor]) -> list[HasState]:
    """The default generators that code on these tensors would draw from."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
    found: list[HasState] = [torch.default_generator]
    for device in devices:
        module = accelerators.module_of(device)
        if hasattr(module, "default_generators"):
            found += module.default_generators[device.index or 0 :][:1]
        elif hasattr(module, "get_rng_state") and module.is_available():  # A fake tensor needs no real device.
            found.append(_DeviceState(device))
    return found


def current(tensors: Sequence[Tensor], others: Sequence[torch.Generator] = ()) -> list[bytes]:
    with tracing.real_tensors():
        return states([*generators(tensors), *others])


def states(generators: Sequence[HasState]) -> list[bytes]:
    """No tracer or transform may be active."""
    return [tracing.as_bytes(generator.get_state()) for generator in generators]


@contextlib.contextmanager
def restored(tensors: Sequence[Tensor], others: Sequence[torch.Generator] = (), always: bool = True) -> Iterator[None]:
    """Put the generators back as they were before a block; unless `always`, only if it raises."""
    with tracing.real_tensors():
        before = [(generator, generator.get_state()) for generator in (*generators(tensors), *others)]
    try:
        yield
        if not always:
            before = []
    finally:
        with tracing.real_tensors():
            for generator, state in before:
                generator.set_state(state)
