"""Telling a call that a graph makes from an eager one.

Both reach an op through `torch.ops` with the same arguments and the same dispatch keys, so only the Python stack shows
the difference.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

_T = TypeVar("_T")
_GRAPH_FILES = ("<eval_with_key>", "fx_generated_")
_GRAPH_MODULES = ("torch.fx.interpreter", "torch._inductor.", "torch.export.", "torch._export")
"""Inductor's generated modules are named after it, and an AOTInductor package is run from one of the last two."""
_HANDLERS = ("__torch_dispatch__", "__torch_function__")

_is_graph: dict[str, bool | None] = {}
"""By file name. None is for torch and declop, which pass on the calls of others."""


def is_called_by_graph() -> bool:
    """Whether the op that is running was called by a graph, and not by its class or by other eager code."""
    return _caller(sys._getframe(2)) is True


def is_called_by_class() -> bool:
    """Whether it was called by its class with these very tensors, and not through `torch.ops` or by a subclass."""
    return _caller(sys._getframe(1), through_subclass.__code__) is None


def through_subclass(call: Callable[[], _T]) -> _T:
    """Make a call in which a subclass may run the op on its inner tensors. Autograd counts no writes to those."""
    return call()


def _caller(frame: FrameType | None, last: CodeType | None = None) -> bool | None:
    """True for a graph, False for other code, and None for the class. The search ends at a frame that runs `last`."""
    while frame is not None and frame.f_code is not last:
        code = frame.f_code
        try:
            is_graph = _is_graph[code.co_filename]
        except KeyError:
            is_graph = _is_graph[code.co_filename] = _classify(code.co_filename, frame.f_globals.get("__name__") or "")
        if is_graph is not None and code.co_name not in _HANDLERS:
            return is_graph
        if code.co_name == "_d_dispatched":
            return None
        frame = frame.f_back
    return False


def _classify(file: str, module: str) -> bool | None:
    if file.startswith(_GRAPH_FILES) or module.startswith(_GRAPH_MODULES):
        return True
    return None if file.startswith("<declop") or module.startswith(("declop.", "torch.")) else False
