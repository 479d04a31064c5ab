"""Making the annotated attributes of an op class into frozen attrs fields."""

from __future__ import annotations

from typing import Any, NoReturn

import attrs

from ._errors import DeclopError, DefinitionError
from ._types.lazy_annotations import annotations_of

_SPECIFIER = type(attrs.field())


class FrozenOpError(DeclopError, attrs.exceptions.FrozenInstanceError):
    """An assignment to an attribute of an op."""

    def __init__(self, message: str) -> None:
        AttributeError.__init__(self, message)


def make_fields(cls: Any) -> None:
    """attrs also gives instances their equality and repr."""
    annotations = dict(annotations_of(cls))
    inherited = {field.name: field for base in cls.__mro__[:0:-1] for field in vars(base).get("__attrs_attrs__", ())}
    for name, value in list(vars(cls).items()):
        if name in inherited and name not in annotations:  # a new default, written without the type
            field = inherited[name]
            annotations[name] = field.type
            if type(value) is not _SPECIFIER:
                setattr(cls, name, attrs.field(default=value, validator=field.validator, converter=field.converter))
    if not (annotations or inherited or _SPECIFIER in map(type, vars(cls).values())) and attrs.has(cls):
        return  # attrs would compile the very methods that the class inherits
    cls.__annotations__ = annotations
    try:
        attrs.define(cls, frozen=True, kw_only=True, slots=False, init=False, auto_attribs=True, unsafe_hash=False)
    except (ValueError, TypeError, attrs.exceptions.UnannotatedAttributeError) as error:
        raise DefinitionError(f"{cls.__name__} has fields that attrs refuses: {error}") from None
    cls.__setattr__ = _frozen_setattrs
    # attrs gives its methods a copy of the module's globals, with more names, which Dynamo would seek in the module.
    if getattr(cls.__repr__, "__code__", None) and cls.__repr__.__code__.co_filename.startswith("<attrs"):
        cls.__repr__.__globals__.pop("__name__", None)


def required_fields(cls: Any) -> list[str]:
    """The keywords that the constructor cannot do without."""
    return [field.alias for field in attrs.fields(cls) if field.init and field.default is attrs.NOTHING]


# It takes the place of attrs' function of this name, by which frozen classes are recognised.
def _frozen_setattrs(op: Any, name: str, value: object) -> NoReturn:
    from ._read.function_habits import why_frozen

    raise FrozenOpError(why_frozen(type(op), name))
