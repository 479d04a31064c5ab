"""Sending an op that a script, a notebook or a function has defined to another process, by cloudpickle.

cloudpickle sends such a class by value: it makes an empty class at the other end, and then sets each attribute. The
metaclass leaves that empty class alone, and ignores those assignments. Instead, one attribute, `_declop_functions`,
pickles as a call of `define`, with all that the author wrote. The other attributes that declop has added to the class
pickle as placeholders. Like all of cloudpickle's output, this is not meant to be stored.
"""

from __future__ import annotations

import inspect
import re
import sys
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._codegen.install import install
from .._dispatch import registry
from .._read.code import functions_in
from .._read.statement import Locals
from .._register import reassignment, registration
from .._types.lazy_annotations import annotations_of
from .callers import is_sent_by_value

_STATEMENT = ("_declop_header", "_declop_keywords", "_declop_plugins")
_MADE = ("__init__", "__call__", "apply", "_abc_impl", "__dict__", "__weakref__", "__annotate_func__")


class SentClass(NamedTuple):
    qualname: str
    members: dict[str, object]
    names: dict[str, object]
    """Those that its annotations use, where these are strings. cloudpickle sends only the names that code uses."""
    is_current: bool
    successor: Any
    """If it is not current, the class that has replaced it."""


def _members(cls: type) -> dict[str, Any]:
    members = vars(cls).items()
    return {name: value for name, value in members if name in _STATEMENT or not _is_made(name)}


def _is_made(name: str) -> bool:
    return name in _MADE or name.startswith("_declop")


def reduce_class(cls: Any) -> tuple[Any, ...]:
    operator = cls._declop
    is_current = operator is None or (operator.is_current and operator.cls is cls)
    successor = None if is_current else registry.current(operator.qualname)
    names: dict[str, object] = {}
    for base in filter(is_sent_by_value, cls.__mro__):
        _add_annotation_names(base, vars(base).get("_declop_locals", {}), names)
    return define, (cls, SentClass(cls.__qualname__, _members(cls), names, is_current, successor and successor.cls))


def _add_annotation_names(cls: type, local: Mapping[str, Any], found: dict[str, object]) -> None:
    functions = [function for member in _members(cls).values() for function in functions_in(member)]
    owners: list[Any] = [cls, *functions]
    for owner in owners:
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        _add_names_in(annotations_of(owner), local, getattr(inspect.unwrap(owner), "__globals__", module), found)


def _add_names_in(value: object, local: Mapping[str, Any], module: dict[str, Any], found: dict[str, object]) -> None:
    """It follows aliases, and the annotations of records such as dataclasses."""
    text = repr(list(value.values()) if isinstance(value, dict) else value)
    for name in re.findall(r"(?<![\w.])\w+", text):
        if name in found or not (name in local or name in module):
            continue
        meaning = local[name] if name in local else module[name]
        is_alias = isinstance(meaning, str) or typing.get_origin(meaning) is not None
        if not (is_alias or isinstance(meaning, type) or inspect.ismodule(meaning) or _is_of_typing(meaning)):
            continue
        found[name] = meaning
        if isinstance(meaning, type) and is_sent_by_value(meaning):
            for base in meaning.__mro__:
                _add_names_in(annotations_of(base), local, module, found)
        elif is_alias:
            _add_names_in(meaning, local, module, found)


def _is_of_typing(value: object) -> bool:
    return type(value).__module__ in ("typing", "typing_extensions")


def define(cls: Any, sent: SentClass) -> None:
    """cloudpickle gives the same class each time that it arrives, but its methods may see other globals by now."""
    if not vars(cls).get("_declop_is_copy"):
        return  # It has come back to where it was defined.
    with registry.lock:
        for name in _members(cls).keys() - sent.members.keys():
            reassignment.set_plainly(cls, name, reassignment.ABSENT)
        for name, value in {**sent.members, "__qualname__": sent.qualname}.items():
            reassignment.set_plainly(cls, name, value)
        cls._declop_locals = Locals(None, sent.qualname)
        cls._declop_locals.update(sent.names)
        cls._declop_sent = sent
        for each in reassignment.family(cls):  # a subclass that this class mentions has arrived before it
            copies = [base for base in each.__mro__ if vars(base).get("_declop_is_copy")]
            is_waiting = each is cls or "_declop_functions" not in vars(each)
            if is_waiting and each in copies and all("_declop_sent" in vars(base) for base in copies):
                _register(each)


def _register(cls: Any) -> None:
    if "_declop_functions" in vars(cls):
        reassignment.read_again(cls)
    else:
        cls._declop_define()
        install(cls)
    sent: SentClass = cls._declop_sent
    if sent.successor is not None:
        if "_declop_functions" in vars(sent.successor):
            reassignment.read_again(sent.successor)
    elif not sent.is_current:
        registration.unregister(cls._declop)


def instance(cls: Any, fields: dict[str, object]) -> object:
    if cls._declop is not None:
        return cls._declop.with_fields(fields)
    op = object.__new__(cls)  # The class has not arrived yet, since one of its methods mentions this instance.
    vars(op).update(fields)
    return op
