"""The metaclass, which turns a class statement into an op.

It makes the fields (`_fields`), reads the body (`_read`), infers the schema (`_lower`), registers the op (`_register`),
and gives the class its `__init__`, `__call__` and `apply` (`_codegen/install.py`).
"""

from __future__ import annotations

import abc
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload

import attrs
from torch import nn
from typing_extensions import dataclass_transform

from ._codegen.install import install
from ._dispatch.operator import Operator
from ._errors import DefinitionError, Place, suggest
from ._fields import make_fields
from ._lower.lowering import lower
from ._markers import WithResiduals
from ._read import function_habits
from ._read import keywords as class_keywords
from ._read.body import Statement, read_class
from ._read.check_names import check_names
from ._read.statement import Locals, statement_frame
from ._register import reassignment, registration
from ._tools import callers, signatures
from ._torch import tracing

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class HasForward(Protocol[P, R_co]):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class ClassHeader(NamedTuple):
    """The first line of a class statement. It is kept so that the class can be read again."""

    keywords: Mapping[str, Any]
    place: Place


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class OpMeta(abc.ABCMeta):
    _declop: Operator | None
    """None for an abstract class."""
    _declop_keywords: dict[str, Any]
    """Those that its own statement passes on to subclasses."""
    _declop_locals: Locals
    _declop_header: ClassHeader
    _declop_is_copy: bool

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any) -> OpMeta:
        ours = {key: keywords.pop(key) for key in class_keywords.KEYWORDS & keywords.keys()}
        _check_bases(name, bases)
        _check_keywords(name, bases, keywords)
        frame = statement_frame()
        body.setdefault("__module__", frame.f_globals.get("__name__", "builtins"))
        cls = super().__new__(mcs, name, bases, body, **keywords)
        cls._declop = None
        if callers.is_cloudpickle(frame):  # an empty class, which `_tools/by_value.py` fills
            cls._declop_is_copy, cls._declop_keywords = True, {}
            return cls
        cls._declop_keywords = {k: v for k, v in ours.items() if k in class_keywords.OPTIONS or k == "namespace"}
        cls._declop_locals = Locals(frame, cls.__qualname__)
        cls._declop_header = ClassHeader(ours, Place(frame.f_code.co_filename, frame.f_lineno))
        if any(isinstance(base, OpMeta) for base in bases):
            check_names(cls)
            make_fields(cls)
            function_habits.warn_of_leftovers(cls)
            cls._declop_define()
            _watch_autoreload(cls)
        else:
            make_fields(cls)
        cls._declop_locals.close(cls, is_read=cls._declop is not None)
        install(cls)
        return cls

    def __init__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any) -> None:
        super().__init__(name, bases, body)

    def _declop_define(cls) -> None:
        with function_habits.explaining(cls):
            _define(cls, *cls._declop_header)

    def _declop_register(cls, statement: Statement) -> None:
        definition = read_class(statement)
        cls._declop = Operator(cls, definition, lower(definition))
        if definition.options.gufunc is not None:
            from ._gufunc import signature

            signature.of(cls._declop)  # raises if it does not fit
        registration.register(cls._declop)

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
            return inspect.Signature(signatures.of_fields(cls))

        def __setattr__(cls, name, value):
            _assign(cls, name, value, sys._getframe(1))

        def __delattr__(cls, name):
            _assign(cls, name, reassignment.ABSENT, sys._getframe(1))


def _assign(cls: OpMeta, name: str, value: object, caller: FrameType) -> None:
    if callers.is_cloudpickle(caller):
        return
    is_complete = "_declop_functions" in vars(cls)
    if is_complete and not name.startswith("_declop") and not callers.is_autoreload(caller):
        reassignment.assign(cls, name, value, Place(caller.f_code.co_filename, caller.f_lineno))
    else:
        reassignment.set_plainly(cls, name, value)


def _watch_autoreload(cls: OpMeta) -> None:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_ipython is not None and get_ipython() is not None:
        from ._tools import autoreload

        autoreload.watch([base for base in cls.__mro__ if isinstance(base, OpMeta)][-1])


def _check_bases(name: str, bases: tuple[type, ...]) -> None:
    if any(issubclass(base, nn.Module) for base in bases):
        raise DefinitionError(
            f"{name} cannot be both an Op and an nn.Module: an op is a frozen value, and holds no tensors.\n"
            f"Make its parameters arguments of forward, and write declop.as_module({name}(), weight=...)."
        )


def _check_keywords(name: str, bases: tuple[type, ...], unknown: Mapping[str, object]) -> None:
    owners = [owner for base in bases for owner in base.__mro__ if owner.__module__ not in ("builtins", "typing")]
    if unknown and not any("__init_subclass__" in vars(owner) for owner in owners):
        key = next(iter(unknown))
        known = class_keywords.KEYWORDS
        hint = " Mark written arguments with Mut[...]." if key == "mutates_args" else suggest(key, known)
        raise DefinitionError(f"{name}: {key}= is not a class keyword.{hint}\nThey are: {', '.join(sorted(known))}.")


def _define(cls: OpMeta, keywords: Mapping[str, Any], place: Place) -> None:
    family = [base for base in cls.__mro__ if isinstance(base, OpMeta)]
    inherited = {key: value for base in family[::-1] for key, value in base._declop_keywords.items()}
    options = class_keywords.read_options(cls.__name__, inherited)
    relatives = [base for base in family if class_keywords.package_of(base) == class_keywords.package_of(cls)]
    namespace = next(filter(None, (base._declop_keywords.get("namespace") for base in relatives)), None)
    is_complete = getattr(cls, "forward", None) is not None and not cls.__abstractmethods__
    abstract = keywords.get("abstract")
    if cls._declop is not None and not is_complete:
        raise DefinitionError(f"{cls.__name__} ({place}) would have no forward. To remove it, call declop.unregister.")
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
