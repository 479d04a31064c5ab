"""Running an op's methods on fake tensors.

A method may reach more than its arguments: globals, class attributes, caches. Dynamo sees none of that, since it does
not look inside an op. So, around each such run:

- Real tensors that the method uses become constants of the graph.
- Dynamo gets a guard on each variable that the method has read.
- Fake tensors that the method has stored, as in a table that is filled on first use, are taken out again.
- A draw from Python's or NumPy's generators is undone. It would be a constant of the graph, so it fails the trace.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._lower.signature import Flat
from .._torch import compilers, constants, guards, memory, patches, tracing
from .._types import handles
from .escape_detection import LeftTorch
from .reached_state import ReachedState, ReachedVariable, is_authors, without_collection

_BY_VALUE = (int, float, complex, str, bytes)
_COMPARED_BYTES = 16384


def _active_state() -> ReachedState | None:
    state = getattr(sys.gettrace(), "__self__", None)
    return state if isinstance(state, ReachedState) else None


def _is_in_method(frame: types.FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == ReachedState.__module__ or (_active_state() is not None and is_authors(module))


@contextlib.contextmanager
def traced(
    title: str, function: object, flat: Flat, objection: Callable[[ReachedState], str | None] | None = None
) -> Iterator[None]:
    """The block calls `function`, with the arguments in `flat`. One inside another shares the outer one's state.

    A caller that can run the block eagerly instead passes `objection`, which may give a reason to reject the trace.
    That raises `LeftTorch`. All that a rejected or failed run has stored is undone, as the eager run will store it.
    """
    patches.hash_symints(_is_in_method)
    outer, debugger = _active_state(), sys.gettrace()
    state, is_recorded = outer or ReachedState(), tracing.records_ops()
    may_reject, is_accepted = objection is not None and is_recorded and outer is None, False

    def check() -> None:
        if may_reject and objection and (reason := objection(state)):
            raise LeftTorch(reason)

    if may_reject:  # Code that would reseed a real generator, or take a branch that eager mode does not, never runs.
        state.before_recording = check
    sys.settrace(None)
    try:
        state.add([function, *(token.value for token in handles.keep_alive(flat))])
        with without_collection(), constants.lifting(LeftTorch if is_recorded else None) as lifted:
            sys.settrace(state.on_call)
            try:
                yield
            finally:
                sys.settrace(None)
                state.has_lost_write |= lifted.has_written()
        if outer is None and state.undo_draws() and is_recorded:
            raise LeftTorch("it draws from a generator that is not torch's, and a graph would repeat that draw")
        check()
        is_accepted = True
    finally:
        sys.settrace(debugger)
        if outer is None:
            state.undo_draws()
            # What a method rebinds is its own state, such as a count of calls, unless that was a first use.
            own = [variable for variable in state.changed_variables() if variable.before is not None]
            state.remove_fakes()
            if may_reject and not is_accepted:
                state.undo_stores()
            else:
                _guard_reads(title, state, own, is_recorded)
    for tensor in lifted.baked_in.values():
        compilers.recompile_unless(_is_unwritten(tensor), f"the values of a tensor that {title} reads", id(tensor))


def _guard_reads(title: str, state: ReachedState, own: list[ReachedVariable], is_recorded: bool) -> None:
    state.add_cached_values()
    for key, variable in state.read.items():
        if variable not in own and variable.name not in state.names.counters:
            subject = f"{variable.name}, which {title} reads"
            compilers.recompile_unless(_is_unchanged(variable, is_recorded), subject, (key, is_recorded))
    for owner, names in state.absent_names():
        subject = f"the names that {title} looks for and does not find"
        compilers.recompile_unless(functools.partial(owner.keys().isdisjoint, names), subject, (id(owner), names))


def _is_unchanged(variable: ReachedVariable, is_recorded: bool) -> Callable[[], bool]:
    get, old = variable.get, variable.get()
    return lambda: get() is old or _is_equivalent(get(), old, is_recorded)


def _is_equivalent(new: object, old: object, is_recorded: bool) -> bool:
    """A fake depends only on the metadata of a tensor."""
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(a is b or _is_equivalent(a, b, is_recorded) for a, b in zip(new, old))
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return (
            not is_recorded
            and guards.is_plain(new)
            and new.layout is torch.strided
            and _metadata(new) == _metadata(old)
        )
    return type(new) in _BY_VALUE and repr(new) == repr(old)


def _metadata(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_unwritten(tensor: Tensor) -> Callable[[], bool]:
    """A write through `.data` or NumPy leaves the version as it is, so the bytes are compared where that is cheap."""
    with tracing.real_tensors():
        storage = tensor.untyped_storage() if tensor.is_cpu and tensor.layout is torch.strided else None

    def contents() -> bytes | None:
        if storage is None or storage.nbytes() > _COMPARED_BYTES:
            return None
        return ctypes.string_at(storage.data_ptr(), storage.nbytes())

    with tracing.real_tensors():
        before = tracing.version_of(tensor), memory.storage_identity(tensor), contents()
    return lambda: (tracing.version_of(tensor), memory.storage_identity(tensor), contents()) == before
