"""Reading an annotation into a `Kind`. This is where a type is recognised, or refused with a remedy."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import numbers
import types
import typing
from collections import abc
from collections.abc import Sequence
from typing import Any, get_args, get_origin

import attrs
import torch
import typing_extensions
from torch import Tensor

from .._markers import Mark
from . import leaves
from .collections import Entries, Items, OptionalItems
from .custom import CONVERSIONS, Converted
from .handles import GroupKind, OpaqueKind
from .kept_objects import KeptObject
from .kind import Arity, Column, Kind
from .lazy_annotations import annotations_of
from .records import AbsentKey, Keys, Object, Tuple
from .scope import Unresolved
from .site import Site, UnknownType, peel
from .unions import Union, word_for

__all__ = ["MAX_SLOTS", "Site", "UnknownType", "peel", "read", "read_union"]

MAX_SLOTS = 64
"""The dispatcher's limit on the arguments of one op."""

_ATOMS: dict[type, tuple[type[leaves.Atom], str]] = {
    int: (leaves.Int, "SymInt"),
    float: (leaves.Float, "float"),
    bool: (leaves.Bool, "bool"),
    str: (leaves.Text, "str"),
    torch.device: (leaves.Device, "Device"),
    torch.dtype: (leaves.Numbered, "ScalarType"),
    torch.layout: (leaves.Numbered, "Layout"),
    torch.memory_format: (leaves.Numbered, "MemoryFormat"),
}
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_SEQUENCES = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


def read(annotation: object, site: Site) -> Kind:
    annotation, inner = peel(annotation, site)
    kind = _read(annotation, inner)
    for mark in (inner.marks - site.marks) & {Mark.VIEW, Mark.SCRATCH}:
        if not kind.holds_tensors:
            raise UnknownType(f"{site.path} is marked {mark!r}, but holds no tensor. Drop the mark.")
    if len(kind.columns) > MAX_SLOTS:
        problem = f"{site.path} flattens to {len(kind.columns)} slots or more, and the dispatcher takes {MAX_SLOTS}"
        remedy = "Gather like values in a list, which takes one slot, or pass settings as Opaque[...]."
        raise UnknownType(f"{problem}. {remedy}")
    return kind


def _read(annotation: Any, site: Site) -> Kind:
    if Mark.OPAQUE in site.marks:
        return _by_identity(site, object)
    if annotation is Tensor and Tensor not in CONVERSIONS:
        return _tensor_kind(site)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is typing.Union or origin is types.UnionType:
        return read_union(arguments, site)
    if origin is typing.Literal or origin is typing_extensions.Literal:
        return read_union([annotation], site) if None in arguments else leaves.literal(site.path, site.arity, arguments)
    if isinstance(origin, Unresolved):
        remedy = "Import it outside `if TYPE_CHECKING:`, or define it earlier."
        raise UnknownType(f"{site.path}: the name {origin.__name__} is not defined when the class is made. {remedy}")
    kind = None
    if isinstance(origin, type):
        kind = _leaf(origin, site) or _collection(annotation, origin, arguments, site)
        kind = kind or _record(origin, arguments, site) or _module(origin, site)
    if kind is None:
        name = inspect.formatannotation(annotation).replace("collections.abc.", "")
        if origin in (*_SEQUENCES, *_MAPPINGS, tuple) and not arguments:
            remedy = "Say what it holds, as in list[Tensor]."
        elif site.is_residual:
            remedy = f"Write Opaque[{name}] to keep the object itself for backward."
        elif site.is_result:
            remedy = "Use a supported type, or add this one with declop.register_type."
        else:
            remedy = f"Write Opaque[{name}] to pass it by identity, or add the type with declop.register_type."
        raise UnknownType(f"{site.path}: {name} is not a type that a schema can carry. {remedy}")
    return kind


def _by_identity(site: Site, cls: type) -> Kind:
    if site.is_residual:
        return KeptObject(site.path, site.arity)
    if site.is_result:
        remedy = "Return its data; or, if it is for backward, return it as a residual, with WithResiduals."
        raise UnknownType(f"{site.path}: an object that is passed by identity cannot be returned. {remedy}")
    return OpaqueKind(site.path, site.arity, cls)


def _module(cls: type, site: Site) -> Kind | None:
    if not issubclass(cls, torch.nn.Module) or site.is_residual:
        return None
    if site.is_result:
        raise UnknownType(f"{site.path}: an nn.Module can be an argument, but cannot be returned. Return its tensors.")
    if not site.marks.isdisjoint({Mark.VIEW, Mark.SCRATCH}):
        raise UnknownType(f"{site.path}: an nn.Module can be neither a View nor Scratch. Drop the mark.")
    from .modules import ModuleKind

    return ModuleKind(site.path, site.arity, cls, Mark.NO_GRAD not in site.marks, Mark.MUT in site.marks)


def _tensor(cls: Any, site: Site, optional_items: bool = False) -> Kind | None:
    shape = cls if hasattr(cls, "array_type") and hasattr(cls, "dims") else None
    cls = cls.array_type if shape else cls
    if cls is torch.nn.Parameter or cls is torch.nn.Buffer or type(cls) is type(torch.FloatTensor):
        cls = Tensor
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        return None
    return _tensor_kind(site, optional_items, None if cls is Tensor else cls, shape)


def _tensor_kind(site: Site, optional_items: bool = False, subclass: type | None = None, shape: object = None) -> Kind:
    is_view, is_scratch = Mark.VIEW in site.marks, Mark.SCRATCH in site.marks
    if is_view and not site.is_result:
        raise UnknownType(f"{site.path}: View belongs on a result of forward. Drop it here, and write -> View[Tensor].")
    if is_view and Mark.MUT in site.marks:
        raise UnknownType(f"{site.path} is marked both View and Mut. To return a written argument, keep only Mut.")
    if is_scratch and site.is_result:
        raise UnknownType(
            f"{site.path}: Scratch belongs on an argument, since its contents mean nothing. Drop it here."
        )
    mutable, differentiable = Mark.MUT in site.marks or is_scratch, not (Mark.NO_GRAD in site.marks or is_scratch)
    column = Column(
        "", "Tensor", site.arity, optional_items, mutable, differentiable, False, subclass, shape, is_view, is_scratch
    )
    return leaves.TensorKind(site.path, column, site.is_result)


def _leaf(cls: Any, site: Site) -> Kind | None:
    path, arity = site.path, site.arity
    if conversion := CONVERSIONS.get(cls):
        return Converted(cls, conversion, read(conversion.annotation, site.entering(cls, ())))
    cls = _SYMBOLIC.get(cls, cls)
    if cls is int and site.has_long_ints:
        return leaves.LongInt(path, arity)
    if cls in _ATOMS:
        kind, base = _ATOMS[cls]
        return kind(path, arity, cls, base)
    if cls is type(None):
        return leaves.Nothing(path)
    if cls in (complex, numbers.Number, numbers.Real):
        return leaves.Scalar(path, arity, cls is not numbers.Real)
    if cls is torch.Generator:
        return leaves.Atom(path, arity, cls, "Generator") if site.has_schema else _by_identity(site, cls)
    if cls is getattr(torch.distributed, "ProcessGroup", None):
        return GroupKind(path, arity)
    if issubclass(cls, enum.Flag):
        return leaves.Flags(path, arity, cls)
    if getattr(cls, "__members__", None):  # an Enum, of Python's or of a C++ extension's
        return leaves.enumeration(path, arity, cls)
    return _tensor(cls, site)


def _collection(annotation: Any, cls: type, arguments: Sequence[Any], site: Site) -> Kind | None:
    if cls is torch.Size:
        return _items(int, site, cls)
    if cls in _SEQUENCES and arguments:
        return _items(arguments[0], site, list)
    if cls is tuple and len(arguments) == 2 and arguments[1] is ...:
        return _items(arguments[0], site, tuple)
    if cls is tuple and hasattr(annotation, "__args__"):
        members = [argument for argument in arguments if argument != ()]
        return Tuple(site.path, [read(member, site.at(f"[{index}]")) for index, member in enumerate(members)])
    if cls in _MAPPINGS and arguments:
        key = read(arguments[0], site.at(".keys()", Arity.MANY))
        if not isinstance(key, leaves.Leaf) or key.holds_tensors:
            raise UnknownType(f"{site.path}: the keys of a dict must be strings, ints or Enums. Use a list of pairs.")
        return Entries(site.path, site.arity, key, read(arguments[1], site.at("[key]", Arity.MANY)))
    return None


def _items(annotation: object, site: Site, container: type) -> Kind:
    item = read(annotation, site.at("[i]", Arity.MANY))
    if site.arity is Arity.MAYBE and isinstance(item, leaves.Leaf) and not item.holds_tensors and not site.is_result:
        return OptionalItems(Items(site.path, Arity.ONE, item, container))
    return Items(site.path, site.arity, item, container)


def _record(cls: Any, arguments: Sequence[Any], site: Site) -> Kind | None:
    if hasattr(cls, "__dataclass_fields__"):
        names, frozen = [field.name for field in dataclasses.fields(cls)], getattr(cls, "__dataclass_params__", None)
        return Object(site.path, cls, _members(cls, arguments, names, site), bool(frozen and frozen.frozen))
    if attrs.has(cls):
        frozen = cls.__setattr__.__name__ == "_frozen_setattrs"
        return Object(site.path, cls, _members(cls, arguments, [a.name for a in attrs.fields(cls)], site), frozen)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Tuple(site.path, list(_members(cls, arguments, cls._fields, site).values()), cls)
    if typing_extensions.is_typeddict(cls):
        inside = site.entering(cls, arguments)
        required = [name for name in annotations_of(cls) if _is_required(cls, name, inside)]
        members = {}
        for name, annotation in annotations_of(cls).items():
            members[name] = read_union([annotation], inside.at(f"[{name!r}]"), or_absent=name not in required)
        return Keys(site.path, members, required)
    return None


def _is_required(cls: Any, key: str, site: Site) -> bool:
    """A TypedDict does not see `Required` and `NotRequired` in annotations that are strings."""
    try:
        annotation = site.scope.evaluate(annotations_of(cls)[key])
    except Exception:  # reading it will say what is wrong
        return True
    while get_origin(annotation) is typing.Annotated or getattr(get_origin(annotation), "_name", "") == "ReadOnly":
        annotation = get_args(annotation)[0]
    qualifier = getattr(get_origin(annotation), "_name", None)
    return qualifier == "Required" or (qualifier != "NotRequired" and key in cls.__required_keys__)


def _members(cls: type, arguments: Sequence[Any], names: Sequence[str], site: Site) -> dict[str, Kind]:
    inside = site.entering(cls, arguments)
    members = {}
    for name in names:
        owner = next((base for base in cls.__mro__ if name in annotations_of(base)), None)
        if owner is None:
            raise UnknownType(f"{site.path}.{name} has no annotation. Annotate it in {cls.__name__}.")
        members[name] = read(annotations_of(owner)[name], inside.in_base(cls, owner).at(f".{name}"))
    return members


def _options(annotations: Sequence[Any], site: Site) -> list[tuple[Any, Site]]:
    options: list[tuple[Any, Site]] = []
    for written in annotations:
        annotation, inner = peel(written, site)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if Mark.OPAQUE in inner.marks:
            options.append((annotation, inner))
        elif origin is typing.Union or origin is types.UnionType:
            options += _options(arguments, inner.at(""))
        elif origin is typing.Literal and None in arguments:
            rest = tuple(value for value in arguments if value is not None)
            if rest:
                options.append((typing.Literal[rest], inner))
            options.append((type(None), inner))
        else:
            options.append((_SYMBOLIC.get(annotation, annotation) if origin is None else annotation, inner))
    distinct: list[tuple[Any, Site]] = []
    for annotation, inner in options:
        same = [other for seen, other in distinct if seen == annotation and other.variables is inner.variables]
        if same and same[0].marks != inner.marks and annotation is not type(None):
            problem = "two options differ only in a mark, so no value tells them apart"
            raise UnknownType(f"{site.path}: {problem}. Keep one.")
        distinct += [] if same else [(annotation, inner)]
    return distinct


def _rank(kind: Kind) -> tuple[Any, ...]:
    """Tensors first, and last whatever takes any object."""
    is_opaque = isinstance(kind, KeptObject) or (isinstance(kind, OpaqueKind) and kind.cls is object)
    parts = [
        sorted(map(repr, part.slots)) if isinstance(part, leaves.Choice) else [part.label.partition(" ")[2]]
        for part in kind.walk()
    ]
    return is_opaque, not kind.holds_tensors, word_for(kind), [column.type for column in kind.columns], parts


def read_union(annotations: Sequence[Any], site: Site, or_absent: bool = False) -> Kind:
    options = _options(annotations, site)
    nullable = any(annotation is type(None) for annotation, _ in options)
    options = [option for option in options if option[0] is not type(None)]
    number = [annotation for annotation, _ in options if annotation in (int, float, bool, complex)]
    # Export cannot store a `Scalar[]` that mixes ints and floats, so that is kept for a list of `Number` alone.
    if int in number and float in number and (site.arity is not Arity.MANY or len(number) > 2):
        options = [option for option in options if option[0] not in number]
        options.append((numbers.Number if complex in number else numbers.Real, site))
    if len(options) + nullable + or_absent == 1:
        return read(*options[0]) if options else leaves.Nothing(site.path)
    if len(options) == 1 and site.arity is Arity.MANY and not (site.is_result or or_absent):
        tensors = Mark.OPAQUE not in options[0][1].marks and _tensor(*options[0], optional_items=True)
        if tensors:
            return tensors
    arity = Arity.MANY if site.arity is Arity.MANY else Arity.MAYBE
    kinds = [read(annotation, inner._replace(arity=arity)) for annotation, inner in options]
    # Python takes `A | B` and `B | A` for one type, and its caches hand back either. The schema must not vary.
    kinds.sort(key=_rank)
    if nullable:
        kinds.append(leaves.Nothing(site.path))
    if or_absent:
        kinds.append(AbsentKey(site.path))
    return Union(site.path, site.arity, kinds)
