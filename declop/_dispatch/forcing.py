"""Kernels that are forced by name: `declop.use`, and `DECLOP_USE`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref

import torch

from .._errors import ArgumentError, suggest
from .._torch import library
from .._types.kind import Namer
from .operator import Operator


class _Forced(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Forcing] = []
        """The `with` blocks that are open, from the outermost."""
        self.names: dict[str, str] = {}


_forced = _Forced()
_ever_forced: weakref.WeakSet[Operator] = weakref.WeakSet()


@functools.cache
def _parse(setting: str) -> dict[str, str]:
    entries = [entry.partition("=") for entry in setting.split(",") if entry.strip()]
    for qualname, _, name in entries:
        if "::" not in qualname or not name.strip():
            raise ArgumentError(f"DECLOP_USE={setting!r} must have the form 'namespace::name=kernel,...'.")
    return {qualname.strip().removesuffix(".default"): name.strip() for qualname, _, name in entries}


_SETTING = os.environ.get("DECLOP_USE", "")


def forced_name(operator: Operator) -> str | None:
    return _forced.names.get(operator.qualname) or (_parse(_SETTING).get(operator.qualname) if _SETTING else None)


def forced_by(operator: Operator) -> str:
    return "declop.use" if operator.qualname in _forced.names else "DECLOP_USE"


def allow(operator: Operator) -> None:
    _ever_forced.add(operator)


def may_be_forced(operator: Operator) -> bool:
    """Only such an op looks for a forced kernel on each call, so that all others pay nothing."""
    return operator in _ever_forced or forced_name(operator) is not None


def is_fixed_by_tracing(operator: Operator) -> bool:
    """Whether a traced graph depends on the forced name. Otherwise the op reads that name each time that it runs."""
    return bool(operator.definition.backward_kernels) or operator.definition.options.inline


def guarding(operator: Operator, name: Namer) -> list[str]:
    """Lines that do nothing. Where Dynamo traces them, it keeps the graph for calls under the same forced name only."""
    return [f"if {name(_forced, 'forced')}.names.get({operator.qualname!r}) == 'forward':", "    pass"]


def kernel_names(operator: Operator) -> tuple[str, ...]:
    names = [kernel.method.name for kernel in operator.kernels]
    if operator.definition.has_body:
        names.append("forward")
    return tuple(dict.fromkeys(names))


def check_name(operator: Operator, name: str) -> None:
    names = kernel_names(operator)
    if name not in names:
        raise ArgumentError(
            f"{operator.title} has no kernel called {name!r} to force. It has: {', '.join(names) or 'none'}."
            + suggest(str(name), names)
        )


def outside_graphs() -> None:
    """A block that Dynamo traced through would be over by the time that the graph runs the op."""
    if torch.compiler.is_dynamo_compiling():
        library.break_graph("declop.use cannot be compiled. Put the `with` block around the call of the compiled code.")


class Forcing(contextlib.ContextDecorator):
    """It holds no state of its own, so threads may share it."""

    def __init__(self, qualname: str, name: str) -> None:
        self.qualname, self.name = qualname, name

    def __enter__(self) -> None:
        outside_graphs()
        _open([*_forced.blocks, self])

    def __exit__(self, *error: object) -> None:
        outside_graphs()
        blocks = _forced.blocks[::-1]
        if self in blocks:  # generators may close their blocks in any order
            blocks.remove(self)
        _open(blocks[::-1])


def _open(blocks: list[Forcing]) -> None:
    _forced.blocks, _forced.names = blocks, {block.qualname: block.name for block in blocks}
