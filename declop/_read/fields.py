"""Making a class's annotated attributes into attrs fields, which gives instances equality, hashing and a repr."""

from __future__ import annotations

import inspect
from typing import Any

import attrs

from .._errors import DefinitionError
from .inheritance import is_method_name

_SPECIFIER = type(attrs.field())


def make_fields(cls: Any) -> None:
    annotations = dict(inspect.get_annotations(cls))
    inherited = {field.name: field for base in cls.__mro__[:0:-1] for field in vars(base).get("__attrs_attrs__", ())}
    for name, value in list(vars(cls).items()):
        if name in inherited and name not in annotations:  # a new default, written without the type
            field = inherited[name]
            annotations[name] = field.type
            if type(value) is not _SPECIFIER:
                setattr(cls, name, attrs.field(default=value, validator=field.validator, converter=field.converter))
    for name, annotation in annotations.items():
        if (is_method_name(name) or name == "apply") and "ClassVar" not in str(annotation):
            raise DefinitionError(f"{cls.__name__}: a field cannot be called {name}, which names a method. Rename it.")
    if not (annotations or inherited or _SPECIFIER in map(type, vars(cls).values())) and attrs.has(cls):
        return  # attrs would compile the very methods that the class inherits
    cls.__annotations__ = annotations
    try:
        attrs.define(cls, frozen=True, kw_only=True, slots=False, init=False, auto_attribs=True, unsafe_hash=False)
    except (ValueError, TypeError, attrs.exceptions.UnannotatedAttributeError) as error:
        raise DefinitionError(f"{cls.__name__} has fields that attrs refuses: {error}") from None
