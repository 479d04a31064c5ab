"""Adding to the keys of Inductor's and AOTAutograd's disk caches.

torch's own means, `cache_key_tag`, belongs to a thread and not to a graph. It would leak into the keys of later graphs,
and be missing where a backward graph is compiled on another thread.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from .compilers import op_name

_MODULE = "torch._inductor.codecache"


class KeyExtension:
    """Puts `describe(names of the ops in a graph)` into that graph's key, unless it is empty."""

    def __init__(self, describe: Callable[[set[str]], object]) -> None:
        self._describe = describe
        self._lock = threading.Lock()
        self._is_installed = self._is_waiting = False

    def install(self) -> None:
        """If the caches are not loaded yet, which takes seconds, this waits for whoever imports them."""
        if self._is_installed:
            return
        with self._lock:
            details = getattr(sys.modules.get(_MODULE), "FxGraphHashDetails", None)
            if details is not None and not self._is_installed:
                self._is_installed = True
                self._wrap(details)
            elif details is None and not self._is_waiting:
                self._is_waiting = True
                sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != _MODULE:
            return None
        # A new list, since the import system is going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        execute = getattr(loader, "exec_module", None)

        def execute_and_install(module: types.ModuleType) -> None:
            assert execute is not None
            execute(module)
            self.install()

        if execute is not None:
            with contextlib.suppress(AttributeError):
                loader.exec_module = execute_and_install
        return spec

    def _wrap(self, details: Any) -> None:
        """The class of AOTAutograd's key is a subclass of this one."""
        plain = details.__init__

        @functools.wraps(plain)
        def __init__(key: Any, gm: object, *args: object, **kwargs: object) -> None:
            plain(key, gm, *args, **kwargs)
            description = self._describe(_ops_in(gm))
            if description:
                key.declop_ops = description

        details.__init__ = __init__


def _ops_in(root: object) -> set[str]:
    modules = root.modules() if isinstance(root, torch.nn.Module) else ()
    nodes = (node for module in modules if isinstance(module, torch.fx.GraphModule) for node in module.graph.nodes)
    # A higher-order op, such as auto_functionalized, has the op among its arguments.
    return {name for node in nodes for value in (node.target, *node.args) if (name := op_name(value))}
