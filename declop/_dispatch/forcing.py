"""What overrides the priorities of kernels: `use`, `prefer` and tunings, as `with` blocks or from the environment.

The open blocks are kept in torch's state for the thread, so that they also hold where autograd runs a backward pass on
a thread of its own. Reading that state takes time, so an op starts to look there only once some block may concern it.
`request_for` says what the blocks ask of one op, and `kernels.ranked` turns that into an order of kernels.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol, TypeAlias

import torch

from .._errors import ArgumentError, suggest
from .._torch import compilers, library, thread_state, tracing
from . import registry
from .operator import Operator, cached_per_operator

KEY = "declop.blocks"
Chooser: TypeAlias = Callable[..., str | None]
"""Takes the values of a flat call, and gives the name of a kernel, "forward", or None."""


class TuningTable(Protocol):
    def chooser(self, operator: Operator) -> Chooser | None:
        """It is asked once for each op. None says that the tuning has nothing for that op."""


class KernelRequest(NamedTuple):
    """What is asked of one op. Each field wins over those after it."""

    forced: str | None = None
    preferred: tuple[str, ...] = ()
    """Only names that the op has."""
    strict: bool = False
    chooser: Chooser | None = None


BY_PRIORITY = KernelRequest()


class Block(contextlib.ContextDecorator):
    """It holds no state of its own, so threads may share it."""

    def __enter__(self) -> None:
        outside_graphs()
        _open(self)

    def __exit__(self, *error: object) -> None:
        outside_graphs()
        _close(self)

    def prepare(self) -> None:
        """Make the ops that this block concerns look for it."""


class Forcing(Block):
    """What `declop.use` returns."""

    def __init__(self, qualname: str, name: str) -> None:
        self.qualname, self.name = qualname, name


class Preferring(Block):
    """What `declop.prefer` returns."""

    def __init__(self, names: Iterable[str], strict: bool) -> None:
        self.names, self.strict = tuple(names), strict

    def prepare(self) -> None:
        if not _seen.preferred.issuperset(self.names):
            _start_looking(lambda: _seen.preferred.update(self.names))


class Tuned(Block):
    """Makes a tuning active. Any block for the same table can close it."""

    def __init__(self, table: TuningTable) -> None:
        self.table = table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tuned) and other.table is self.table

    def __hash__(self) -> int:
        return id(self.table)

    def prepare(self) -> None:
        if not _seen.has_tuning:
            _start_looking(lambda: setattr(_seen, "has_tuning", True))


class OpenBlocks:
    """It never changes, so generated code may remember what it found under one."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = list(blocks)
        """From the outermost."""
        self.forced = {block.qualname: block.name for block in self.blocks if isinstance(block, Forcing)}
        self.preferring = next((block for block in self.blocks[::-1] if isinstance(block, Preferring)), None)
        self.table = next((block.table for block in self.blocks[::-1] if isinstance(block, Tuned)), None)


_NO_BLOCKS = OpenBlocks(())
open_anywhere: list[None] = []
"""An item for each open block of any thread. Testing this is quicker than asking torch."""


class _OpenedHere(threading.local):
    """The same as torch's state for the thread, while that thread has a block of its own. This is quicker to read."""

    count = 0
    blocks: OpenBlocks | None = None


opened_here = _OpenedHere()


def inherited() -> OpenBlocks | None:
    """On one of autograd's threads, the blocks of the thread that called `backward`."""
    blocks: OpenBlocks | None = thread_state.stashed(KEY)
    return blocks


def open_blocks() -> OpenBlocks:
    return opened_here.blocks or inherited() or _NO_BLOCKS


def _set_blocks(blocks: list[Block], change: int) -> None:
    state = OpenBlocks(blocks) if blocks else None
    thread_state.stash(KEY, state)
    opened_here.count += change
    opened_here.blocks = state if opened_here.count else None


@tracing.skip_dynamo
def _open(block: Block) -> None:
    with registry.lock:
        block.prepare()
    open_anywhere.append(None)
    _set_blocks([*open_blocks().blocks, block], 1)


@tracing.skip_dynamo
def _close(block: Block) -> None:
    blocks = open_blocks().blocks[::-1]
    if block in blocks:  # generators may close their blocks in any order
        blocks.remove(block)
        del open_anywhere[-1:]
        _set_blocks(blocks[::-1], -1)


def outside_graphs() -> None:
    """A block that Dynamo traced through would be over by the time that the graph runs the op."""
    if torch.compiler.is_dynamo_compiling():
        library.break_graph(
            "declop.use, declop.prefer and tunings cannot be compiled. "
            "Put the `with` block around the call of the compiled code."
        )


# The environment

_USE = os.environ.get("DECLOP_USE", "")
_PREFER = os.environ.get("DECLOP_PREFER", "")
_TUNING = os.environ.get("DECLOP_TUNING", "")

load_tuning: Callable[[], TuningTable | None] = lambda: None  # noqa: E731
"""Reads the file that DECLOP_TUNING names. `_functions` sets this, since tunings belong to a higher layer."""


@functools.cache
def _parse_use(setting: str) -> dict[str, str]:
    entries = [entry.partition("=") for entry in setting.split(",") if entry.strip()]
    for qualname, _, name in entries:
        if "::" not in qualname or not name.strip():
            raise ArgumentError(f"DECLOP_USE={setting!r} must have the form 'namespace::name=kernel,...'.")
    return {qualname.strip().removesuffix(".default"): name.strip() for qualname, _, name in entries}


@functools.cache
def _parse_prefer(setting: str) -> Preferring:
    words = [word.strip() for word in setting.split(",") if word.strip()]
    names = [word for word in words if word not in ("strict=0", "strict=1")]
    if not all(name.isidentifier() for name in names):
        raise ArgumentError(f"DECLOP_PREFER={setting!r} must have the form 'kernel,...' or 'kernel,...,strict=1'.")
    return Preferring(names, "strict=1" in words)


@functools.cache
def _default_table() -> TuningTable | None:
    return load_tuning() if _TUNING else None


# Which ops look at the blocks


class _Seen:
    """What any block has asked for so far, on any thread."""

    def __init__(self) -> None:
        self.forced: set[str] = set()
        """Ops, by name, so that an open block holds for a new definition too."""
        self.preferred: set[str] = set()
        self.has_tuning = bool(_TUNING)


_seen = _Seen()


def _start_looking(note: Callable[[], None], operators: Iterable[Operator] | None = None) -> None:
    """`note` adds to what has been seen. Hold the registry's lock."""
    others = operators or [each for each in registry.operators() if not _is_concerned(each)]
    note()
    for operator in filter(_is_concerned, others):
        for member in filter(None, (operator.backward_op, operator)):
            member.changed()
        registry.registrations[operator.qualname].update_keys()


def was_named(operator: Operator) -> bool:
    """Whether `use` or DECLOP_USE has named this op. Nothing less makes declop take over an existing op's kernels."""
    return operator.qualname in _seen.forced or _forced_by_environment(operator) is not None


def forget(operator: Operator) -> None:
    _seen.forced.discard(operator.qualname)


def _is_concerned(operator: Operator) -> bool:
    if was_named(operator):
        return True
    if not (operator.kernels or operator.backward_op):
        return False
    preferred = [*_seen.preferred, *_parse_prefer(_PREFER).names]
    if any(_own_names(member, preferred) for member in (operator, operator.backward_op) if member):
        return True
    return _seen.has_tuning


@cached_per_operator
def may_be_forced(operator: Operator) -> bool:
    """Only such an op looks at the blocks on each call, so that all others pay nothing."""
    return _is_concerned(operator.forward_op or operator)


# What is asked of an op


def request_for(operator: Operator) -> KernelRequest:
    if not may_be_forced(operator):
        return BY_PRIORITY
    blocks = open_blocks()
    forced = blocks.forced.get(operator.qualname) or _forced_by_environment(operator)
    if forced is not None and _is_backward_kernel(operator, forced):
        forced = None
    elif forced is None and operator.forward_op is not None:
        name = _forced_by_environment(operator.forward_op)
        forced = name if name and _is_backward_kernel(operator.forward_op, name) else None
    if forced is not None:
        return KernelRequest(forced)
    preferring = blocks.preferring or _parse_prefer(_PREFER)
    preferred = _own_names(operator, preferring.names)
    table = _default_table() if blocks.table is None else blocks.table
    return KernelRequest(None, preferred, preferring.strict and bool(preferred), _chooser(operator, table))


def _forced_by_environment(operator: Operator) -> str | None:
    return _parse_use(_USE).get(operator.qualname) if _USE else None


def _is_backward_kernel(operator: Operator, name: str) -> bool:
    return name in backward_names(operator) and name not in kernel_names(operator)


def _own_names(operator: Operator, preferred: Iterable[str]) -> tuple[str, ...]:
    """A preferred name stands for the backward kernel that is named after it too, and "forward" for `backward`."""
    if operator.forward_op is None:
        wanted, known = list(preferred), kernel_names(operator)
    else:
        wanted, known = [], (*kernel_names(operator), "backward", "forward")
        for name in preferred:
            wanted += ["backward", name] if name == "forward" else [name, f"{name}_backward", f"backward_{name}"]
    return tuple(name for name in dict.fromkeys(wanted) if name in known)


def _choosers(operator: Operator) -> dict[int, tuple[TuningTable, Chooser | None]]:
    """By the id of a table, which is held so that no other gets that id."""
    return {}


def _chooser(operator: Operator, table: TuningTable | None) -> Chooser | None:
    if table is None:
        return None
    known = operator.kept(_choosers)
    if id(table) not in known:
        known[id(table)] = table, table.chooser(operator)
    return known[id(table)][1]


def forced_name(operator: Operator) -> str | None:
    return request_for(operator).forced


def asks_for_forward(operator: Operator) -> bool:
    """Whether `forward` is to run where no kernel of the class does, even in place of an existing op's own kernel."""
    asked = request_for(operator)
    return asked.forced == "forward" or ("forward" in asked.preferred and bool(operator.kernels))


def forced_by(operator: Operator) -> str:
    return "declop.use" if operator.qualname in open_blocks().forced else "DECLOP_USE"


def preferred_by() -> str:
    return "declop.prefer" if open_blocks().preferring else "DECLOP_PREFER"


def keep_graph_while(operator: Operator, decision: Callable[[], object], key: Hashable) -> None:
    """A graph reads the blocks as it runs. Where tracing itself has asked them, other answers need another graph."""
    if compilers.current_compile() is None:
        return
    made = decision()

    def holds() -> bool:
        try:
            return decision() == made
        except ArgumentError:  # The next trace reports it.
            return False

    compilers.recompile_unless(holds, f"the choice of a kernel for {operator.qualname}", (operator, key))


# Names


@cached_per_operator
def kernel_names(operator: Operator) -> tuple[str, ...]:
    names = [kernel.method.name for kernel in operator.kernels]
    if operator.definition.has_body:
        names.append("forward")
    return tuple(dict.fromkeys(names))


def backward_names(operator: Operator) -> tuple[str, ...]:
    """The backward kernels, and `backward` where there are such kernels beside it."""
    if operator.backward_op is None or not operator.backward_op.kernels:
        return ()
    names = [name for name in kernel_names(operator.backward_op) if name not in ("backward", "forward")]
    return (*names, "backward") if operator.definition.backward else tuple(names)


def check_name(operator: Operator, name: str) -> None:
    names = (*kernel_names(operator), *backward_names(operator.forward_op or operator))
    if name not in names:
        raise ArgumentError(
            f"{operator.title} has no kernel called {name!r} to force. It has: {', '.join(names) or 'none'}."
            + suggest(str(name), names)
        )


def use(operator: Operator, name: str) -> Forcing:
    check_name(operator, name)
    with registry.lock:
        if operator.qualname not in _seen.forced:
            _start_looking(lambda: _seen.forced.add(operator.qualname), [operator])
    backward_op = operator.backward_op if _is_backward_kernel(operator, name) else None
    return Forcing((backward_op or operator).qualname, name)
