"""The context in which an annotation is read, and `peel`, which looks through aliases, strings and `Annotated`."""

from __future__ import annotations

import itertools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_origin

from .._markers import Mark
from .kind import Arity
from .scope import Scope

MAX_DEPTH = 32
MAX_STEPS = 4096
"""A bound on the parts of one type. The limit on slots is not enough, since some types, such as None, take none."""

_FLATTEN = "Use a flat list, or pass it as Opaque[...]."
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class UnknownType(Exception):
    """An annotation cannot be lowered. Whoever catches it adds the names of the op and the method."""


class TypeArgument(NamedTuple):
    """The argument of a generic type. It means what it meant where it was written."""

    annotation: object
    site: Site


class Site(NamedTuple):
    """Where an annotation stands, and what surrounds it."""

    path: str
    scope: Scope
    variables: Mapping[object, object] = types.MappingProxyType({})
    """What each TypeVar stands for."""
    is_result: bool = False
    is_residual: bool = False
    has_schema: bool = False
    """The schema is given and not inferred, so a Generator is the dispatcher's own."""
    has_long_ints: bool = False
    arity: Arity = Arity.ONE
    marks: frozenset[Mark] = frozenset()
    enclosing: tuple[object, ...] = ()
    """The classes and aliases that it is inside."""
    depth: int = 0
    steps: Iterator[int] | None = None
    """Counts the parts of the outermost type."""

    def at(self, step: str, arity: Arity | None = None) -> Site:
        steps = self.steps or itertools.count()
        if self.depth > MAX_DEPTH or next(steps) > MAX_STEPS:
            problem = f"nests deeper than {MAX_DEPTH} levels" if self.depth > MAX_DEPTH else "has too many parts"
            raise UnknownType(f"{self.path}: the type is recursive, or {problem}. {_FLATTEN}")
        wider = self.arity if arity is None or self.arity is Arity.MANY else arity
        return self._replace(path=self.path + step, arity=wider, depth=self.depth + 1, steps=steps)

    def entering(self, definition: Any, arguments: Sequence[object] = (), name: str = "") -> Site:
        """The site inside a named type: a class or an alias."""
        if any(definition is outer for outer in self.enclosing):
            problem = f"{name or definition.__name__} is recursive, and a schema has a fixed number of slots"
            raise UnknownType(f"{self.path}: {problem}. {_FLATTEN}")
        scope = self.scope if name else self.scope.inside(definition)
        inside = self._replace(scope=scope, enclosing=(*self.enclosing, definition))
        return inside.binding(definition, arguments, self)

    def binding(self, generic: Any, arguments: Sequence[object], written_at: Site) -> Site:
        """This site, with the TypeVars of a generic type and of its bases given their meanings."""
        parameters = getattr(generic, "__type_params__", ()) or getattr(generic, "__parameters__", ())
        given = {parameter: TypeArgument(value, written_at) for parameter, value in zip(parameters, arguments)}
        return self._replace(variables={**self.variables, **given}) if given else self

    def in_base(self, cls: type, owner: type) -> Site:
        """From the site inside a class, that inside one of its bases."""
        for base in vars(cls).get("__orig_bases__", cls.__bases__) if cls is not owner else ():
            origin = get_origin(base) or base
            if isinstance(origin, type) and owner in origin.__mro__:
                return self.binding(origin, get_args(base), self).in_base(origin, owner)
        return self._replace(scope=self.scope.inside(owner))


def peel(annotation: Any, site: Site) -> tuple[Any, Site]:
    """Look through strings, aliases, `Annotated`, `NewType` and `TypeVar`."""
    for _ in range(8 * MAX_DEPTH):
        if type(annotation) is type:
            break
        origin = get_origin(annotation)
        if origin is typing.Annotated:
            marks = {mark for mark in annotation.__metadata__ if isinstance(mark, Mark)}
            annotation, site = annotation.__origin__, site._replace(marks=site.marks | marks)
        elif getattr(origin, "_name", None) in _QUALIFIERS:
            annotation = get_args(annotation)[0]
        elif Mark.OPAQUE in site.marks:
            break
        elif isinstance(annotation, str | typing.ForwardRef):
            annotation, site = _evaluated(getattr(annotation, "__forward_arg__", annotation), site)
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif type(origin or annotation).__name__ == "TypeAliasType":
            alias = origin or annotation
            site = site.entering(alias, get_args(annotation))
            try:
                annotation = alias.__value__
            except NameError as error:
                raise UnknownType(f"{site.path}: {alias.__name__} cannot be evaluated ({error}). Correct it.") from None
        elif origin is None and isinstance(annotation, typing.TypeVar):  # on Python 3.10, Unpack[...] poses as one
            annotation, site = _meaning(annotation, site)
        elif type(annotation) is tuple:  # `-> (Tensor, Tensor)`
            annotation = tuple[annotation]
        else:
            break
    return type(None) if annotation is None else annotation, site


def _evaluated(text: Any, site: Site) -> tuple[Any, Site]:
    try:
        annotation = site.scope.evaluate(text)
    except Exception as error:
        raise UnknownType(f"{site.path}: {text!r} cannot be evaluated ({error}). Correct it.") from error
    is_alias = text.isidentifier() and get_origin(annotation) is not None
    return annotation, site.entering(annotation, name=text) if is_alias else site


def _meaning(variable: Any, site: Site) -> tuple[Any, Site]:
    given: Any = site.variables.get(variable, variable)
    if isinstance(given, TypeArgument):
        there = given.site
        site = site._replace(scope=there.scope, variables=there.variables, enclosing=there.enclosing)
        return given.annotation, site
    if given is not variable:
        return given, site
    if variable.__constraints__:
        return typing.Union[variable.__constraints__], site  # noqa: UP007 (a tuple of options)
    if variable.__bound__ is None:
        raise UnknownType(f"{site.path}: the TypeVar {variable.__name__} could be anything. Give it a bound.")
    return variable.__bound__, site
