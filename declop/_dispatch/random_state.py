"""Noticing that code draws random numbers, and undoing a draw."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import tracing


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


def generators(tensors: Sequence[Tensor]) -> list[torch.Generator]:
    """The default generators that code on these tensors would draw from."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
    found = [torch.default_generator]
    for device in devices:
        found += getattr(getattr(torch, device.type, None), "default_generators", ())[device.index or 0 :][:1]
    return found


def current(tensors: Sequence[Tensor], others: Sequence[torch.Generator] = ()) -> list[bytes]:
    with tracing.real_tensors():
        return states([*generators(tensors), *others])


def states(generators: Sequence[torch.Generator]) -> list[bytes]:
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
