"""Which buffers a module may update when it is called, as far as the bytecode of its `forward` shows.

A graph has to know that before the call. Taking every buffer for written would make constant ones, such as masks, an
error under `torch.func`. A write that this look misses is found after the call (`_dispatch/module_calls.py`).
"""

from __future__ import annotations

import dis
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_NORMALIZATIONS = {"batch_norm", "instance_norm", "native_batch_norm"}
"""These write to their running statistics, and do not count that in the tensors' versions."""


class _Updates(NamedTuple):
    in_training: frozenset[str]
    in_eval: frozenset[str]


_by_class: weakref.WeakKeyDictionary[type, _Updates] = weakref.WeakKeyDictionary()


def may_update(module: nn.Module, buffer: str) -> bool:
    cls = type(module)
    if cls not in _by_class:
        codes = _reached_from_forward(cls)
        names = frozenset(name for code in codes for name in _written_attributes(code))
        if _uses_data(cls, codes):  # Such a write could not be found afterwards, so no chance is taken.
            in_eval = names = frozenset(name for code in codes for name in code.co_names)
        else:
            in_eval = frozenset() if any("training" in code.co_names for code in codes) else names
        _by_class[cls] = _Updates(names, in_eval)
    return buffer in (_by_class[cls].in_training if module.training else _by_class[cls].in_eval)


def _uses_data(cls: type, codes: list[types.CodeType]) -> bool:
    """Whether the code, or a global function that it calls, mentions `Tensor.data`, which hides writes."""
    names = {name for code in codes for name in code.co_names}
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)]
    homes = [getattr(forward, "__globals__", {}) for forward in forwards]
    found = [home[name] for home in homes for name in names if isinstance(home.get(name), types.FunctionType)]
    helpers = [each for each in map(inspect.unwrap, found) if isinstance(each, types.FunctionType)]
    return "data" in names or any("data" in helper.__code__.co_names for helper in helpers)


def _reached_from_forward(cls: type) -> list[types.CodeType]:
    """The code of `forward`, and of the methods that it mentions."""
    bases = [vars(base) for base in cls.__mro__ if base not in (nn.Module, object)]

    def methods(name: str) -> list[types.CodeType]:
        functions = [base[name] for base in bases if isinstance(base.get(name), types.FunctionType)]
        return [code for function in functions if (code := getattr(inspect.unwrap(function), "__code__", None))]

    codes = methods("forward")
    for code in codes:
        inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        codes += {*inner, *(method for name in code.co_names for method in methods(name))}.difference(codes)
    return codes


def _written_attributes(code: types.CodeType) -> Iterator[str]:
    """Those that are assigned to, or that are followed by an in-place method."""
    if not _NORMALIZATIONS.isdisjoint(code.co_names):
        yield from code.co_names
    loaded = None
    for step in dis.get_instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        if step.opname == "STORE_ATTR":
            yield step.argval
        if loaded and is_attribute and step.argval.endswith("_"):
            yield loaded
        if step.opname != "EXTENDED_ARG":
            loaded = step.argval if is_attribute else None
