"""Reading the types of `forward`'s parameters and result, and of the fields. The schema is inferred from them."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args, get_origin

import attrs

from .._errors import DefinitionError
from .._markers import Mark, Needs, WithResiduals
from .._types import tree
from .._types.annotations import Site, UnknownType, peel, read, read_union
from .._types.collections import Entries
from .._types.kind import Arity, Kind, Mismatch
from .._types.lazy_annotations import annotations_of
from .._types.records import Keys
from .definition import NO_DEFAULT, Parameter, Style


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except UnknownType as error:
        raise DefinitionError(f"{where} has an annotation that declop cannot use.\n  {error}") from error.__cause__
    except Mismatch as error:
        raise DefinitionError(f"{where} has a default of the wrong type: {error}. Correct one of the two.") from None


def is_needs(parameter: inspect.Parameter, site: Site) -> bool:
    if parameter.name != "needs":
        return False
    return isinstance(parameter.default, Needs) or peel(parameter.annotation, site)[0] is Needs


def read_parameter(parameter: inspect.Parameter, site: Site) -> Parameter:
    name, annotation, default = parameter.name, parameter.annotation, parameter.default
    site = site._replace(path=name)
    if annotation is inspect.Parameter.empty:
        raise UnknownType(f"{name} has no annotation. The schema is inferred from them: write `{name}: Tensor`, say.")
    if parameter.kind is Style.VAR_POSITIONAL:
        annotation = _unpacked(annotation, site) or tuple[annotation, ...]  # type: ignore[valid-type]
    elif parameter.kind is Style.VAR_KEYWORD:
        annotation = _unpacked(annotation, site) or dict[str, annotation]  # type: ignore[valid-type]
    kind = _with_default(annotation, default, site)
    if parameter.kind is Style.VAR_KEYWORD and not isinstance(kind, Keys | Entries):
        raise UnknownType(f"**{name} can unpack only a TypedDict. Write one, or give the type of every value.")
    if not kind.holds_tensors and Mark.MUT in peel(annotation, site)[1].marks - site.marks:
        raise UnknownType(f"{name} is marked Mut, but only tensors can be written in place. Return the new value.")
    return Parameter(name, kind, parameter.kind, default)


def _unpacked(annotation: object, site: Site) -> object:
    annotation = peel(annotation, site)[0]
    if getattr(annotation, "__unpacked__", False):  # `*args: *tuple[Tensor, int]`
        return tuple[get_args(annotation)]  # type: ignore[misc]
    return get_args(annotation)[0] if getattr(get_origin(annotation), "_name", None) == "Unpack" else None


def _with_default(annotation: object, default: object, site: Site) -> Kind:
    kind = read(annotation, site)
    slots = [] if default is NO_DEFAULT or default is None else tree.leaves(kind.flatten(default))
    if any(type(slot) is int and not -(2**63) <= slot < 2**63 for slot in slots):
        kind = read(annotation, site._replace(has_long_ints=True))
    if default is None and not kind.accepts(None, False):
        kind = read_union([annotation, None], site)
    if default is not NO_DEFAULT:
        kind.flatten(default)
    return kind


def read_result(annotation: object, site: Site) -> tuple[Kind, Kind | None]:
    """The kinds of the result and of the residuals."""
    if annotation is inspect.Signature.empty:
        raise UnknownType("the result has no annotation. Write `-> Tensor`, say, or `-> None`.")
    written, outer = annotation, site._replace(path="result", is_result=True)
    annotation, site = peel(written, outer)
    if annotation is WithResiduals:
        raise UnknownType("result: WithResiduals needs both types, as in WithResiduals[Tensor, Tensor].")
    if get_origin(annotation) is not WithResiduals:
        return read(written, outer), None
    result, residuals = get_args(annotation)
    kept = read(residuals, site._replace(path="residuals", is_residual=True, marks=frozenset({Mark.NO_GRAD})))
    if kept.mutable:
        raise UnknownType("residuals: Mut belongs on the `residuals` parameter of backward. Move it there.")
    if any(column.is_view for column in kept.columns):
        raise UnknownType("residuals: one that is a view of an argument is saved as it is, with no mark. Drop View.")
    return read(result, site), kept


def check_returned_arguments(result: Kind, parameters: typing.Sequence[Parameter]) -> None:
    returned = [column for column in result.columns if column.mutable]
    given = [column for parameter in parameters for column in parameter.kind.columns if column.is_tensor]
    written = [column for column in given if column.mutable and not column.is_scratch]
    if any(column.is_view for column in result.columns) and all(column.mutable for column in given):
        problem = "result: it is marked View, but forward has no tensor argument that it only reads"
        raise UnknownType(f"{problem}. Drop the mark; to return a written argument, write Mut[Tensor].")
    for index, column in enumerate(returned):
        if index >= len(written):
            problem = f"result: it has {len(returned)} Mut tensors, each of which is the next Mut argument"
            remedy = "Mark the argument too, or drop the mark."
            raise UnknownType(f"{problem}, but the arguments have {len(written)}. {remedy}")
        if column.arity is not written[index].arity and Arity.MANY in (column.arity, written[index].arity):
            problem = f"its Mut value is a {column.type}, but the next Mut argument is a {written[index].type}"
            raise UnknownType(f"result: {problem}. Return the Mut arguments in their order.")


def read_fields(cls: type, site_of: Callable[[type], Site]) -> tuple[Parameter, ...]:
    fields = []
    for field in attrs.fields(cls):
        owner = next((base for base in cls.__mro__ if field.name in annotations_of(base)), cls)
        where = f"The field {cls.__name__}.{field.name}"
        with blaming(where):
            default = _default_of(field)
            kind = _with_default(field.type, default, site_of(owner)._replace(path=field.name))
        if kind.holds_modules:
            remedy = f"Make {field.name} an argument of forward, so that its parameters get their gradients."
            raise DefinitionError(f"{where} holds an nn.Module, but fields are constants of the graph.\n{remedy}")
        if kind.holds_tensors:
            remedy = f"Make {field.name} an argument of forward, and keep the tensor in the calling nn.Module."
            raise DefinitionError(f"{where} holds a tensor, but fields are constants of the graph.\n{remedy}")
        fields.append(Parameter(field.name, kind, Style.KEYWORD_ONLY, default))
    return tuple(fields)


def _default_of(field: Any) -> object:
    default, converter = field.default, field.converter
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = attrs.NOTHING if default.takes_self else default.factory()
    if default is attrs.NOTHING or isinstance(converter, attrs.Converter):
        return NO_DEFAULT
    return default if converter is None else converter(default)
