"""The rough form of a type: enough to see that two annotations cannot describe the same value.

A `Kind` says exactly what an op carries, and refuses what it does not know. A form keeps only whether a value is a
tensor, a plain value, None or a container, and takes whatever it does not know, such as a NumPy array, for anything.
"""

from __future__ import annotations

import enum
import types
import typing
from collections import abc
from typing import Any, NamedTuple, get_args, get_origin

import attrs
from torch import Tensor

from .._markers import Mark, WithResiduals
from . import leaves
from .collections import Entries, Items, OptionalItems
from .kind import Kind
from .records import Keys, Object, Tuple
from .site import Site, UnknownType, peel
from .unions import Union


class Sort(enum.Enum):
    ANY = enum.auto()
    TENSOR = enum.auto()
    PLAIN = enum.auto()
    """A number or a string."""
    NONE = enum.auto()
    NAMED = enum.auto()
    """A dict, or an object with fields."""
    SEQUENCE = enum.auto()
    """Of any length. Its one part is the form of its items."""
    TUPLE = enum.auto()
    WITH_RESIDUALS = enum.auto()
    UNION = enum.auto()


class Form(NamedTuple):
    sort: Sort
    parts: tuple[Form, ...] = ()

    def __or__(self, other: Form) -> Form:
        return Form(Sort.UNION, (self, other))


ANY, TENSOR, PLAIN, NONE, NAMED = map(Form, (Sort.ANY, Sort.TENSOR, Sort.PLAIN, Sort.NONE, Sort.NAMED))

_SEQUENCES = (list, tuple, abc.Sequence, abc.MutableSequence)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


def overlap(one: Form, other: Form) -> bool:
    """Whether some value may have both forms. A list and a tuple can stand for each other."""
    if one is other or one.sort is Sort.ANY or other.sort is Sort.ANY:
        return True
    for first, second in ((one, other), (other, one)):
        if first.sort is Sort.UNION:
            return any(overlap(option, second) for option in first.parts)
        if first.sort is Sort.SEQUENCE and second.sort is Sort.TUPLE:
            return all(overlap(first.parts[0], part) for part in second.parts)
    is_alike = one.sort is other.sort and len(one.parts) == len(other.parts)
    return is_alike and all(map(overlap, one.parts, other.parts))


def of_kind(kind: Kind, gradient: bool = False) -> Form:
    """The form of its values, or of their gradients. Any part of a gradient may be None."""
    if gradient and not kind.differentiable:
        return ANY
    parts = tuple(of_kind(member, gradient) for member in kind.members)
    if isinstance(kind, leaves.TensorKind):
        form = TENSOR | NONE if kind.columns[0].has_optional_items else TENSOR
    elif isinstance(kind, leaves.Atom | leaves.Scalar | leaves.Choice):
        form = PLAIN
    elif isinstance(kind, leaves.Nothing):
        form = NONE
    elif isinstance(kind, Union | OptionalItems):
        options = [part for part, member in zip(parts, kind.members) if member.differentiable or not gradient]
        form = Form(Sort.UNION, tuple(options))
    elif isinstance(kind, Items | Tuple):
        form = Form(Sort.SEQUENCE if isinstance(kind, Items) else Sort.TUPLE, parts)
        form = form | NAMED if gradient and getattr(kind, "cls", tuple) is not tuple else form
    else:
        form = NAMED if isinstance(kind, Entries | Keys | Object) else ANY
    return form | NONE if gradient else form


def of_annotation(annotation: Any, site: Site, plain: Form = PLAIN) -> Form:
    """`plain` is what a number or a string counts as."""
    if annotation is Tensor:
        return TENSOR
    try:
        annotation, site = peel(annotation, site)
        cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if Mark.OPAQUE in site.marks:
            return ANY
        sort = _container(cls, arguments)
        if sort is not None:
            return Form(sort, tuple(of_annotation(each, site.at(""), plain) for each in arguments if each is not ...))
    except UnknownType:
        return ANY
    cls = getattr(cls, "array_type", cls)  # jaxtyping
    if not isinstance(cls, type) or isinstance(cls, types.GenericAlias):
        return ANY
    if issubclass(cls, Tensor):
        return TENSOR
    if cls in (int, float, bool, complex, str, type(None)):
        return NONE if cls is type(None) else plain
    if cls in _SEQUENCES or cls is WithResiduals:
        return Form(Sort.WITH_RESIDUALS, (ANY, ANY)) if cls is WithResiduals else Form(Sort.SEQUENCE, (ANY,))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Form(Sort.TUPLE, (ANY,) * len(cls._fields)) | NAMED
    has_fields = issubclass(cls, dict) or attrs.has(cls) or "__dataclass_fields__" in dir(cls)
    return NAMED if cls in _MAPPINGS or has_fields else ANY


def _container(cls: object, arguments: tuple[Any, ...]) -> Sort | None:
    """The sort of a generic type whose arguments are its parts."""
    if not arguments or arguments == ((),) or any(map(_is_unpacked, arguments)):
        return None
    if cls is typing.Union or cls is types.UnionType:
        return Sort.UNION
    if cls is tuple and arguments[-1] is not ...:
        return Sort.TUPLE
    if cls is WithResiduals:
        return Sort.WITH_RESIDUALS
    return Sort.SEQUENCE if cls in _SEQUENCES else None


def _is_unpacked(argument: object) -> bool:
    """As in `tuple[Tensor, *tuple[Tensor, ...]]`."""
    return getattr(argument, "__unpacked__", False) is True or getattr(get_origin(argument), "_name", "") == "Unpack"
