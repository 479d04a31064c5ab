"""Keeping ops right under IPython's %autoreload.

%autoreload has two ways to apply an edit, and both swap the code inside functions that an op has already read.

- If only functions changed, it does nothing else. A `backward` that now names `result` would still be passed `x`, and
  compiled code would keep the old rule. So a module that has part of an op is never reloaded in this way.
- Otherwise it runs the module again, which defines its ops anew, and then copies each new class into the old one.
  After that, the old classes get calls of their own again, and ops that inherit from them are read again.

IPython has no hook for either, so two of its functions are wrapped once an op is defined under a running IPython.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._codegen.install import reinstall
from .._dispatch import registry
from .._dispatch.operator import Operator
from .._errors import DefinitionError
from .._register import reassignment, registration


@functools.cache
def watch(base: type) -> None:
    """`base` is the class `Op`."""
    autoreload: Any = importlib.import_module("IPython.extensions.autoreload")
    autoreload.superreload = functools.partial(_reload, base, autoreload.superreload)
    patcher = getattr(autoreload, "DeduperReloader", None)  # from IPython 9 on
    if patcher is not None:
        patch_functions = patcher.maybe_reload_module

        def maybe_reload_module(self: object, module: ModuleType) -> bool:
            has_ops = any(module.__name__ in _modules_of(operator) for operator in registry.operators())
            return not has_ops and bool(patch_functions(self, module))

        patcher.maybe_reload_module = maybe_reload_module


def _modules_of(operator: Operator) -> set[str | None]:
    definition = operator.definition
    rules = [definition.forward, definition.fake, definition.backward, definition.save, definition.jvp, definition.vmap]
    methods = [*filter(None, rules), *(kernel.method for kernel in operator.all_kernels())]
    owners = [*operator.cls.__mro__, *(method.function for method in methods)]
    return {getattr(owner, "__module__", None) for owner in owners}


def _reload(base: type, superreload: Callable[..., Any], module: ModuleType, *args: object, **kwargs: object) -> Any:
    name = module.__name__
    classes = [cls for cls in reassignment.family(base) if cls.__module__ == name]
    functions = {cls: vars(cls).get("_declop_functions") for cls in classes}
    users = [operator for operator in registry.operators() if name in _modules_of(operator)]
    reloaded = superreload(module, *args, **kwargs)
    for cls, own in functions.items():
        if own is not None and cls._declop_functions is not own:
            reinstall(cls, own)
    errors = []
    for operator in users:
        if operator.is_current and operator.cls.__module__ != name and operator.cls.__module__ in sys.modules:
            try:
                reassignment.read_again(operator.cls)
            except DefinitionError as error:
                registration.unregister(operator)  # its functions no longer are what it has read
                errors.append(error)
    if errors:
        raise errors[0]
    return reloaded
