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
import sys
import types
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._lower.signature import Flat
from .._torch import compilers, constants, guards, memory, patches, tracing
from .._types import handles
from .escape_detection import LeftTorch
from .reached_state import ReachedState, ReachedVariable, is_authors

_BY_VALUE = (int, float, complex, str, bytes)


def _active_state() -> ReachedState | None:
    state = getattr(sys.gettrace(), "__self__", None)
    return state if isinstance(state, ReachedState) else None


def _is_in_method(frame: types.FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == ReachedState.__module__ or (_active_state() is not None and is_authors(module))


@contextlib.contextmanager
def traced(title: str, function: object, flat: Flat) -> Iterator[None]:
    """The block calls `function`, with the arguments in `flat`. One inside another shares the outer one's state."""
    patches.hash_symints(_is_in_method)
    outer, debugger = _active_state(), sys.gettrace()
    state, is_recorded = outer or ReachedState(), tracing.records_ops()
    sys.settrace(None)
    try:
        state.add([function, *(token.value for token in handles.keep_alive(flat))])
        with constants.lifting(LeftTorch if is_recorded else None) as lifted:
            sys.settrace(state.on_call)
            yield
    finally:
        sys.settrace(debugger)
        drew = outer is None and state.undo_draws()
        if outer is None:
            # What a method rebinds is its own state, such as a count of calls, unless that was a first use.
            own = [variable for variable in state.changed_variables() if variable.before is not None]
            state.remove_fakes()
            for key, variable in state.read.items():
                if variable not in own and variable.name not in state.names.counters:
                    subject = f"{variable.name}, which {title} reads"
                    compilers.recompile_unless(_is_unchanged(variable, is_recorded), subject, (key, is_recorded))
    if drew and is_recorded:
        raise LeftTorch("it draws from a generator that is not torch's, and a graph would repeat that draw")
    for tensor in lifted.baked_in.values():
        compilers.recompile_unless(_is_unwritten(tensor), f"the values of a tensor that {title} reads", id(tensor))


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
    with tracing.real_tensors():
        before = tracing.version_of(tensor), memory.storage_identity(tensor)
    return lambda: (tracing.version_of(tensor), memory.storage_identity(tensor)) == before
