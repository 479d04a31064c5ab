"""The metaclass, which runs a class statement through the five steps."""

from __future__ import annotations

import abc
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

import attrs
from typing_extensions import dataclass_transform

from ._call.install import install
from ._errors import DefinitionError, Place, suggest
from ._lower.lowering import lower
from ._markers import WithResiduals
from ._read import keywords as class_keywords
from ._read.body import Statement, read_class
from ._read.inheritance import is_method_name
from ._read.spelling import check_spelling
from ._register import registry
from ._rules.operator import Operator
from ._torch import tracing

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class HasForward(Protocol[P, R_co]):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Locals(dict[str, Any]):
    """The local names around a class statement. It remembers those that annotations use, for subclasses."""

    def __init__(self, frame: FrameType | None, qualname: str) -> None:
        self.available: dict[str, Any] = {}
        enclosing = set(qualname.split(".")[:-1])
        while frame is not None:
            if frame.f_locals is not frame.f_globals and (not self.available or frame.f_code.co_name in enclosing):
                self.available = {**frame.f_locals, **self.available}
            enclosing.discard(frame.f_code.co_name)
            frame = frame.f_back if enclosing - {"<locals>"} else None

    def __contains__(self, name: object) -> bool:
        return name in self.available or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.available[name])


def _statement_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_back is not None:
        if frame.f_code.co_name not in ("__new__", "new_class") and not frame.f_code.co_name.startswith("<generic"):
            break
        frame = frame.f_back
    return frame


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class OpMeta(abc.ABCMeta):
    _declop: Operator | None
    """None for an abstract class."""
    _declop_keywords: dict[str, Any]
    """Those that its own statement passes on to subclasses."""
    _declop_locals: Locals

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any) -> OpMeta:
        ours = {key: keywords.pop(key) for key in class_keywords.KEYWORDS & keywords.keys()}
        _check_keywords(name, bases, keywords)
        frame = _statement_frame()
        if frame is not None:
            body.setdefault("__module__", frame.f_globals.get("__name__", "builtins"))
        cls = super().__new__(mcs, name, bases, body, **keywords)
        cls._declop = None
        cls._declop_keywords = {k: v for k, v in ours.items() if k in class_keywords.OPTIONS or k == "namespace"}
        cls._declop_locals = Locals(frame, cls.__qualname__)
        if any(isinstance(base, OpMeta) for base in bases):
            check_spelling(cls)
            _make_fields(cls)
            _define(cls, ours, Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place("<unknown>", 0))
        if cls._declop is not None:
            cls._declop_locals.available = {}
        install(cls)
        return cls

    def __init__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any) -> None:
        super().__init__(name, bases, body)

    def _declop_register(cls, statement: Statement) -> None:
        definition = read_class(statement)
        cls._declop = Operator(cls, definition, lower(definition))
        registry.register(cls._declop)

    if TYPE_CHECKING:

        @overload
        def apply(
            cls: Callable[[], HasForward[P, WithResiduals[R, object]]], /, *args: P.args, **kwargs: P.kwargs
        ) -> R: ...
        @overload
        def apply(cls: Callable[[], HasForward[P, R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Call the op with every field at its default."""

    else:
        # An ABC would ask each of its subclasses, of which there may be thousands.
        __instancecheck__ = type.__instancecheck__
        __subclasscheck__ = type.__subclasscheck__

        if tracing.TRACES_METACLASSES:
            apply = property(operator.attrgetter("_declop_apply"), doc="Call the op with every field at its default.")

        @property
        def __signature__(cls):
            fields = attrs.fields(cls) if attrs.has(cls) else ()
            defaults = [inspect.Parameter.empty if f.default is attrs.NOTHING else f.default for f in fields]
            return inspect.Signature(
                inspect.Parameter(field.alias, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=field.type)
                for field, default in zip(fields, defaults)
                if field.init
            )


def _check_keywords(name: str, bases: tuple[type, ...], unknown: Mapping[str, object]) -> None:
    owners = [owner for base in bases for owner in base.__mro__ if owner.__module__ not in ("builtins", "typing")]
    if unknown and not any("__init_subclass__" in vars(owner) for owner in owners):
        key = next(iter(unknown))
        hint = (
            " Mark written arguments with Mut[...]." if key == "mutates_args" else suggest(key, class_keywords.KEYWORDS)
        )
        raise DefinitionError(
            f"{name}: {key}= is not a class keyword.{hint}\nThe keywords are: {', '.join(sorted(class_keywords.KEYWORDS))}."
        )


def _make_fields(cls: OpMeta) -> None:
    annotations = dict(inspect.get_annotations(cls))
    inherited = {field.name: field for base in cls.__mro__[:0:-1] for field in vars(base).get("__attrs_attrs__", ())}
    for name, value in list(vars(cls).items()):
        if name in inherited and name not in annotations:  # a new default, written without the type
            field = inherited[name]
            annotations[name] = field.type
            if type(value) is not type(attrs.field()):
                setattr(cls, name, attrs.field(default=value, validator=field.validator, converter=field.converter))
    for name, annotation in annotations.items():
        if (is_method_name(name) or name == "apply") and "ClassVar" not in str(annotation):
            raise DefinitionError(f"{cls.__name__}: a field cannot be called {name}, which names a method. Rename it.")
    cls.__annotations__ = annotations
    try:
        attrs.define(cls, frozen=True, kw_only=True, slots=False, init=False, auto_attribs=True, unsafe_hash=False)
    except (ValueError, TypeError, attrs.exceptions.UnannotatedAttributeError) as error:
        raise DefinitionError(f"{cls.__name__} has fields that attrs refuses: {error}") from None


def _define(cls: OpMeta, keywords: Mapping[str, Any], place: Place) -> None:
    family = [base for base in cls.__mro__ if isinstance(base, OpMeta)]
    inherited = {key: value for base in family[::-1] for key, value in base._declop_keywords.items()}
    options = class_keywords.read_options(cls.__name__, inherited)
    package = class_keywords.package_of(cls)
    namespaces = (
        base._declop_keywords.get("namespace") for base in family if class_keywords.package_of(base) == package
    )
    namespace = next(filter(None, namespaces), None)
    is_complete = getattr(cls, "forward", None) is not None and not cls.__abstractmethods__
    abstract = keywords.get("abstract")
    if abstract or (abstract is None and not is_complete):
        if namespace is not None:
            class_keywords.check_name(cls.__name__, "namespace", namespace)
        for key in ("name", "overload", "schema", "existing"):
            if keywords.get(key) and abstract is None:
                raise DefinitionError(f"{cls.__name__} ({place}) has {key}=, but no forward. Write a forward method.")
        return
    if not is_complete:
        raise DefinitionError(f"{cls.__name__} ({place}) has abstract=False, but lacks forward or an abstract method.")
    identity = class_keywords.read_identity(cls, keywords, namespace)
    if identity.schema is not None and "::" in keywords["schema"].partition("(")[0]:
        cls._declop_keywords["namespace"] = identity.namespace
    concrete = [base for base in family[1:] if base._declop is not None]
    names = tuple(base._declop_locals for base in family)
    cls._declop_register(Statement(cls, place, identity, options, concrete, names))
