"""The checks, one to a file. A file that decorates a function with `@check` adds one.

A check takes a `Trial`, which is one sample of one op, and yields `Passed`, `Skipped` and `Failed`.

The function, the command and the plug-in all find it by its name. A new check needs an op that fails it in
tests/checking/zoo.py.

A check builds only on code that has passed the more basic ones, so one fault gets one name. For example, a wrong fake
skips `compile` and `export`.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import TypeAlias

from .._report import Finding
from .._trial import Trial

Check: TypeAlias = Callable[[Trial], Iterable[Finding]]

_ranks: dict[Check, int] = {}


def check(rank: int) -> Callable[[Check], Check]:
    """The function's name is the check's. Reports list checks by rank."""

    def register(function: Check) -> Check:
        _ranks[function] = rank
        return function

    return register


@functools.cache
def load() -> dict[str, Check]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f".{module.name}", __name__)
    return {function.__name__: function for function in sorted(_ranks, key=_ranks.__getitem__)}
