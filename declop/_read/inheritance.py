"""Which kernels and rules a class has: its own, and those that it may inherit.

A parent's kernel computes the parent's `forward`. If a subclass overrides `forward`, or a helper or a constant that
`forward` uses, that kernel would silently be wrong, so it is not inherited. Bytecode shows what `forward` uses.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .._torch import keys
from .code import functions_in, names_in
from .marks import marked, marks_of

RULES = ("forward", "fake", "backward", "save", "jvp", "vmap", "flops", "sharding", "samples")
_MISSING = object()
_PLAIN = (bool, int, float, str, bytes, tuple, frozenset, type(None))


class Member(NamedTuple):
    value: Any
    owner: type


def is_method_name(name: str) -> bool:
    return name in RULES or keys.method_key(name.removeprefix("backward_")) is not None


def _is_authors(name: str) -> bool:
    return not name.startswith(("__", "_declop", "_abc_")) and name != "apply"


def _lookup(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _MISSING)


def uses_of(variable: str, code: types.CodeType) -> tuple[set[str], bool]:
    """The attributes that code reads from a variable, and whether it also lets other code have the variable."""
    read, escapes = set(), False
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for before, step, after in zip(steps[-1:] + steps, steps, steps[1:]):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if not (("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and variable in loaded):
            continue
        if variable in code.co_cellvars and step.opname != "LOAD_DEREF":  # it goes into a closure, which is read below
            continue
        if loaded[-1] == variable and after.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            read.add(after.argval)
        elif before.argval != "type":
            escapes = True
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and variable in inner.co_freevars:
            more, also = uses_of(variable, inner)
            read, escapes = read | more, escapes or also
    return read, escapes


def _reach(cls: type, start: Iterable[object]) -> tuple[set[str], bool]:
    """The attributes of a class that some functions use, however indirectly, and whether they may use yet others."""
    found: set[str] = set()
    seen: set[types.FunctionType] = set()
    pending, is_open = [(member, True) for member in start], False
    while pending:
        member, is_method = pending.pop()
        for function in set(functions_in(member)) - seen:
            seen.add(function)
            code, own = function.__code__, set[str]()
            if is_method and code.co_argcount and not isinstance(member, staticmethod):
                own, escapes = uses_of(code.co_varnames[0], code)
                written: Any = member.fget if isinstance(member, property) else member
                is_open |= escapes and function is inspect.unwrap(written)
            for name in filter(_is_authors, names_in(code)):
                is_known = _lookup(cls, name) is not _MISSING
                # `x.cpu()` mentions the name of a kernel, and does not use that kernel.
                if name in own or (is_known and (name == "forward" or not is_method_name(name))):
                    found.add(name)
                    pending += [(vars(base)[name], True) for base in cls.__mro__ if name in vars(base)]
                nearby = function.__globals__.get(name)
                if isinstance(nearby, types.FunctionType) and nearby.__globals__ is function.__globals__:
                    pending.append((nearby, False))
    return found, is_open


def _meaning(cls: type) -> set[str]:
    """`forward`, and every attribute of the class that it may use."""
    used, is_open = _reach(cls, [_lookup(cls, "forward")])
    if is_open:  # It hands `self` to code that cannot be read. That may use any helper but the kernels' own.
        members = {name: _lookup(cls, name) for base in cls.__mro__ for name in vars(base) if _is_authors(name)}
        rules = {name: member for name, member in members.items() if is_method_name(name) or marks_of(member)}
        whens = [mark.when for member in rules.values() for mark in marks_of(member)]
        used |= members.keys() - rules.keys() - _reach(cls, [*rules.values(), *whens])[0]
    return used | {"forward"}


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) in _PLAIN and type(one) is type(other) and repr(one) == repr(other))


def _fields(cls: type) -> set[str]:
    return {field.name for field in getattr(cls, "__attrs_attrs__", ())}


def means_the_same(cls: type, parent: type) -> bool:
    """Whether a subclass leaves alone `forward` and all that it uses. The value of a field is no part of that."""
    names = {name for base in cls.__mro__ if base not in parent.__mro__ for name in vars(base) if _is_authors(name)}
    changed = {name for name in names - _fields(parent) if not _is_same(_lookup(cls, name), _lookup(parent, name))}
    changed |= _fields(cls) - _fields(parent)  # a constant has become a field, which the kernels may not read
    return not changed or ("forward" not in changed and changed.isdisjoint(_meaning(parent)))


def _content(value: object) -> object:
    """The content of code, without its file and line numbers, so that two definitions can be compared."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_varnames, [_content(constant) for constant in value.co_consts]
    if isinstance(value, frozenset):
        return value
    return sorted(repr(_content(function.__code__)) for function in functions_in(value)) or repr(value)


def has_same_code(one: type, other: type) -> bool:
    """Whether two runs of a class statement wrote the same `forward`, with the same helpers."""
    names = _meaning(one)
    return names == _meaning(other) and all(_content(_lookup(one, n)) == _content(_lookup(other, n)) for n in names)


def methods_of(cls: type, concrete: Collection[type]) -> dict[str, Member]:
    """Kernels and rules by name. Those of a `concrete` parent that computes something else are left out."""
    stale = {parent for parent in concrete if not means_the_same(cls, parent)}
    members: dict[str, Member] = {}
    hidden: set[str] = set()
    for index, owner in enumerate(cls.__mro__[:-1]):
        for name, value in vars(owner).items():
            if name in hidden or not _is_authors(name):
                continue
            if owner in stale and value is not None and name not in ("forward", "samples"):
                continue
            hidden.add(name)
            if value is not None and (is_method_name(name) or marks_of(value)):
                members[name] = Member(value, owner)
            elif isinstance(value, types.FunctionType):  # It may override a method that is marked as a kernel.
                marks = next(filter(None, (marks_of(vars(base).get(name)) for base in cls.__mro__[index:])), ())
                if marks:
                    members[name] = Member(marked(value, marks), owner)
    return members
