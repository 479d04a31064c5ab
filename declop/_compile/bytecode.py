"""What a code object does and reads, in a form that does not depend on where it stands in its file."""

from __future__ import annotations

import dis
import functools
import hashlib
import itertools
import types
from typing import NamedTuple

from .._read.code import names_in

_ADDING = frozenset({"append", "appendleft", "extend", "add"})


class Summary(NamedTuple):
    digest: str
    names: frozenset[str]
    strings: tuple[str, ...]
    loaded: tuple[tuple[str, bool], ...]
    """The globals and free variables that it reads, and whether that is in order to add to them, as to a log."""
    stored: frozenset[str]
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]


@functools.lru_cache(maxsize=4096)
def summarise(code: types.CodeType) -> Summary:
    inner = [summarise(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loaded = [
        (step.argval, following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _ADDING)
        for step, following in itertools.pairwise(steps)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
    ]
    imports = [
        (step.argval, level.argval, wanted.argval or ())
        for level, wanted, step in zip(steps, steps[1:], steps[2:])
        if step.opname == "IMPORT_NAME"
    ]
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")} - set(code.co_cellvars)
    shape = code.co_code, getattr(code, "co_exceptiontable", b""), code.co_argcount, code.co_kwonlyargcount
    text = repr((shape, code.co_names, code.co_varnames, code.co_freevars, _constant(code.co_consts)))
    return Summary(
        hashlib.sha256(text.encode()).hexdigest(),
        frozenset(names_in(code)),
        (*(c for c in code.co_consts if isinstance(c, str)), *(text for part in inner for text in part.strings)),
        tuple(dict.fromkeys([*loaded, *(name for part in inner for name in part.loaded)])),
        frozenset(stored.union(*(part.stored for part in inner))),
        (*imports, *(entry for part in inner for entry in part.imports)),
    )


def _constant(value: object) -> str:
    if isinstance(value, tuple | frozenset):
        items = list(map(_constant, value))
        return repr(items if isinstance(value, tuple) else ("set", sorted(items)))
    return summarise(value).digest if isinstance(value, types.CodeType) else repr(value)
