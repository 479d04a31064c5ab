"""The signature of the op: from the Function's annotations where declop can use them, and else from the examples."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import typing
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor

from .._errors import DefinitionError, unwrapped
from .._markers import Mut, NoGrad, Opaque, View
from .._read.definition import Style
from .._types import lazy_annotations
from .._types.annotations import Site, UnknownType, peel, read
from .._types.kind import Mismatch
from .._types.scope import Scope
from .context import tensors_of
from .probing import Behaviour
from .running import ForwardRun, FunctionInfo

_EMPTY = inspect.Parameter.empty
_TAKEN = {"self", "needs", "autocast", "grad_", "result_", "residuals_", "tangents_", "dims_"}
"""The names that the generated methods use for themselves."""
_BY_VALUE = (bool, str, complex, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
_SETTING: TypeAlias = bool | int | float | str | None
# Subscripting through these keeps type checkers from reading a computed annotation as a type.
_MUT: Any = Mut
_NO_GRAD: Any = NoGrad
_VIEW: Any = View
_TUPLE: Any = tuple
_LIST: Any = list


@attrs.frozen(eq=False)
class FunctionParameter:
    name: str
    is_variadic: bool
    default: object
    annotation: Any
    is_opaque: bool
    may_be_tensor: bool

    @property
    def has_default(self) -> bool:
        return self.default is not _EMPTY


def written_parameters(info: FunctionInfo) -> list[inspect.Parameter]:
    """Those that `apply` fills, which are the positional ones."""
    parameters = list(lazy_annotations.signature(info.cls.forward).parameters.values())
    if not info.has_setup_context and parameters and parameters[0].kind is not Style.VAR_POSITIONAL:
        del parameters[0]
    for parameter in parameters:
        if parameter.kind is Style.KEYWORD_ONLY and parameter.default is _EMPTY:
            problem = f"{info.title}.forward has the keyword-only parameter {parameter.name}"
            raise DefinitionError(
                f"from_function: {problem}.\nMake it positional, so that backward has a place for it."
            )
    return [parameter for parameter in parameters if parameter.kind not in (Style.KEYWORD_ONLY, Style.VAR_KEYWORD)]


def with_defaults(info: FunctionInfo, examples: Sequence[object]) -> Sequence[object]:
    try:
        bound = inspect.Signature(written_parameters(info)).bind(*examples)
    except TypeError as error:
        problem = f"the example arguments do not fit {info.title}.forward: {error}"
        raise DefinitionError(f"from_function: {problem}.\nPass what {info.title}.apply takes.") from None
    bound.apply_defaults()
    return bound.args


def read_parameters(info: FunctionInfo, examples: Sequence[object], behaviour: Behaviour) -> list[FunctionParameter]:
    found, site = [], _site(info)
    for index, written in enumerate(written_parameters(info)):
        is_variadic = written.kind is Style.VAR_POSITIONAL
        values = list(examples[index:] if is_variadic else examples[index : index + 1])
        if written.default is not _EMPTY:
            values.append(written.default)
        annotation = _usable(written.annotation, values, site) or _inferred(values)
        if index in behaviour.changed_containers and not tensors_of(values):
            annotation = Opaque[object]  # By value, the Function would get a copy.
        if annotation is None:
            raise DefinitionError(
                f"from_function: the parameter {written.name} of {info.title}.forward has no annotation that declop "
                f"can use, and no example.\nPass example arguments: from_function({info.title}, x, ...)."
            )
        if any(at >= index for at in (*behaviour.dirty.values(), *behaviour.written)) and is_variadic:
            problem = f"{info.title}.forward writes to one of *{written.name}, and a schema cannot single it out"
            raise DefinitionError(f"from_function: {problem}.\nGive that argument a parameter of its own.")
        kind = read(annotation, site)
        may_be_tensor = kind.holds_tensors and kind.accepts(torch.empty(0), True)
        if index in behaviour.dirty.values():
            annotation = _MUT[annotation]
        elif index in behaviour.written:
            annotation = _MUT[_NO_GRAD[annotation]]
        elif kind.holds_tensors and not may_be_tensor:  # A Function gives no gradient to the tensors in a list.
            annotation = _NO_GRAD[annotation]
        name = f"{written.name}_argument" if written.name in _TAKEN else written.name
        is_opaque = Opaque[object] in (annotation, *typing.get_args(annotation))
        found.append(FunctionParameter(name, is_variadic, written.default, annotation, is_opaque, may_be_tensor))
    return found


def read_result(info: FunctionInfo, run: ForwardRun | None, behaviour: Behaviour, is_variadic: bool) -> Any:
    if run is None:
        annotation = _usable(lazy_annotations.signature(info.cls.forward).return_annotation, [], _site(info))
        if annotation is not Tensor and typing.get_origin(annotation) is not tuple:
            raise DefinitionError(
                f"from_function: the result of {info.title}.forward is not annotated as a Tensor or a tuple.\n"
                f"Pass example arguments: from_function({info.title}, x, ...)."
            )
        return annotation
    if list(behaviour.dirty.values()) != sorted(behaviour.dirty.values()) or (
        behaviour.dirty and min(behaviour.written, default=len(run.arguments)) < max(behaviour.dirty.values())
    ):
        problem = f"{info.title}.forward does not return the arguments that it writes to in their order"
        raise DefinitionError(f"from_function: {problem}.\nAn op must, so reorder its parameters or its results.")
    members = [_result_type(info, index, value, behaviour) for index, value in enumerate(run.results)]
    if not run.is_tuple:
        return members[0]
    return _TUPLE[members[0], ...] if is_variadic and len(set(members)) == 1 else _TUPLE[tuple(members)]


def _result_type(info: FunctionInfo, index: int, value: object, behaviour: Behaviour) -> Any:
    if value is None:
        return Tensor | None
    annotation = type(value) if type(value) in (int, float) else _type_of(value)
    if annotation == Opaque[object]:
        problem = f"{info.title}.forward returns an object of the type {type(value).__qualname__}, which an op cannot"
        raise DefinitionError(f"from_function: {problem}.\nReturn tensors and plain values.")
    if index in behaviour.non_differentiable or (tensors_of(value) and not isinstance(value, Tensor)):
        annotation = _NO_GRAD[annotation]
    if index in behaviour.dirty:
        return _MUT[annotation]
    return _VIEW[annotation] if index in behaviour.views else annotation


def _site(info: FunctionInfo) -> Site:
    return Site("", Scope(getattr(unwrapped(info.cls.forward), "__globals__", {})))


def _usable(written: object, values: Sequence[object], site: Site) -> Any:
    """The annotation, evaluated, if it is one of plain values that fits. Nothing has ever enforced it."""
    if written is _EMPTY:
        return None
    try:
        annotation = peel(written, site)[0]
        kind = read(annotation, site._replace(scope=Scope({})))
        present = [value for value in values if value is not None]
        for value in present:
            kind.flatten(value)
    except (UnknownType, Mismatch):
        return None
    # A kernel gets a copy of a dataclass, so the Function's writes to one would be lost.
    if any(_type_of(value) == Opaque[object] for value in present):
        return None
    return annotation if len(present) == len(values) else _union([annotation, None])


def _inferred(values: Sequence[object]) -> Any:
    if not values:
        return None
    options = [_type_of(value) for value in values if value is not None]
    if Opaque[object] in options and not tensors_of(values):
        return Opaque[object]
    if not options:
        return Tensor | int | float | None
    return _union([*options, None] if len(options) < len(values) else options)


def _union(options: Sequence[Any]) -> Any:
    return functools.reduce(operator.or_, dict.fromkeys(options))


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, _BY_VALUE):
        return type(value)
    if isinstance(value, int | float):  # Whoever passed 2 may pass 2.5 next.
        return int | float
    if torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup):
        return torch.distributed.ProcessGroup
    if (
        type(value) in (list, tuple)
        and value
        and Opaque[object] not in map(_type_of, (x for x in value if x is not None))
    ):
        item = int if all(type(x) is int for x in value) else _inferred(value)
        return _LIST[item] if type(value) is list else _TUPLE[item, ...]
    if type(value) is dict and value and all(type(key) is str and isinstance(x, _SETTING) for key, x in value.items()):
        return dict[str, _SETTING]
    return Opaque[object]
