"""Assigning a kernel or a rule to a class that exists, or deleting one.

An op is read once, at its class statement. So such a change has the class read again, and with it each subclass, just
as if their statements had run again. Helper methods and constants need none of this: they are looked up on each call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._codegen.install import reinstall
from .._dispatch import registry
from .._errors import Place, warn
from .._read.inheritance import is_method_name
from .._read.marks import marks_of

ABSENT = object()
"""The value of an attribute that is deleted."""


def family(cls: Any) -> list[Any]:
    """A class and all its subclasses, each after its parents."""
    return sorted(set(_descendants(cls)), key=lambda each: len(each.__mro__))


def _descendants(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _descendants(subclass)


def assign(cls: Any, name: str, value: object, place: Place) -> None:
    """All or nothing: if one of the classes is no longer a valid op, the attribute is as it was."""
    if any(field.name == name for field in getattr(cls, "__attrs_attrs__", ())) and value is not ABSENT:
        problem = f"{name} is a field of {cls.__name__}, so assigning to the class changes no instance and no default"
        warn(place, f"{problem}.\nWrite {cls.__name__}({name}=...), or give {name} another default in a subclass.")
    members = [value, *(vars(base).get(name) for base in cls.__mro__)]
    if not (is_method_name(name) or any(map(marks_of, members))):
        set_plainly(cls, name, value)
        return
    operator = cls._declop
    if operator is not None and not operator.is_current and registry.successor(operator):
        problem = f"This {cls.__name__} runs a later definition of {operator.qualname}, which keeps its own {name}"
        warn(place, f"{problem}.\nAssign to the new class, which is declop.lookup({operator.qualname!r}).")
    elif operator is not None and operator.cls is not cls:  # %autoreload has made this class stand for that one
        assign(operator.cls, name, value, place)
    with registry.lock, contextlib.ExitStack() as undo:
        before, done = vars(cls).get(name, ABSENT), list[Any]()
        set_plainly(cls, name, value)
        undo.callback(_restore, cls, name, before, done)
        for each in family(cls):
            if each._declop is not None and each._declop.is_current and each._declop.cls is each:
                read_again(each)
                done.append(each)
        undo.pop_all()


def set_plainly(cls: type, name: str, value: object) -> None:
    if value is ABSENT:
        type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)


def _restore(cls: type, name: str, value: object, changed: list[Any]) -> None:
    set_plainly(cls, name, value)
    for each in changed:
        read_again(each)


def read_again(cls: Any) -> None:
    with registry.lock:
        operator = cls._declop
        try:
            cls._declop_define()
        except BaseException:
            cls._declop = operator
            raise
        reinstall(cls, cls._declop_functions)
