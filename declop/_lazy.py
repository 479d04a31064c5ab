"""Keeping `import declop` quick. Most programs need few of the rules, so their modules load on first use."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import types
from collections.abc import Callable, Iterator


class _Unloaded(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        value = vars(self)[name] = getattr(importlib.import_module(self.__name__), name)
        return value


def modules_of(package: str) -> Callable[[str], types.ModuleType]:
    """A `__getattr__` for a package, with which `from package import module` loads nothing yet.

    `from package.module import name` loads it at once, as ever.
    """

    def find(name: str) -> types.ModuleType:
        if name.startswith("__") or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return _Unloaded(f"{package}.{name}")

    return find


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Importing makes no garbage, and a full collection walks all of torch, which takes longer than the import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
