"""Kernels that are forced by name: `declop.use`, and `DECLOP_USE`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from .._errors import ArgumentError, suggest
from .._read.definition import Method
from .operator import Operator


class _Forced(threading.local):
    def __init__(self) -> None:
        self.names: dict[str, str] = {}


_forced = _Forced()


@functools.cache
def _parse(setting: str) -> dict[str, str]:
    entries = [entry.strip().partition("=") for entry in setting.split(",") if entry.strip()]
    for qualname, _, name in entries:
        if "::" not in qualname or not name:
            raise ArgumentError(f"DECLOP_USE={setting!r} must have the form 'namespace::name=kernel,...'.")
    return {qualname.strip(): name.strip() for qualname, _, name in entries}


_SETTING = os.environ.get("DECLOP_USE", "")


def forced_name(operator: Operator) -> str | None:
    return _forced.names.get(operator.qualname) or (_parse(_SETTING).get(operator.qualname) if _SETTING else None)


def may_be_forced(operator: Operator) -> bool:
    return operator.was_forced or forced_name(operator) is not None


def method_named(operator: Operator, name: str) -> Method:
    methods = {kernel.method.name: kernel.method for kernel in operator.kernels}
    if operator.definition.has_body:
        methods["forward"] = operator.definition.forward
    if name not in methods:
        raise ArgumentError(
            f"{operator.title} has no kernel called {name!r}. It has: {', '.join(methods)}.{suggest(name, methods)}"
        )
    return methods[name]


@contextlib.contextmanager
def forcing(operator: Operator, name: str) -> Iterator[None]:
    method_named(operator, name)
    if not operator.was_forced:
        operator.was_forced = True
        operator.changed()
    before = _forced.names
    _forced.names = {**before, operator.qualname: name}
    try:
        yield
    finally:
        _forced.names = before
