"""The signatures and docstrings that `inspect`, `help`, IPython and Sphinx show for an op.

The functions behind a call take `*args` until their first use, so they state `forward`'s signature in `__signature__`.
"""

from __future__ import annotations

import inspect
from typing import Any, get_args, get_origin

import attrs

from .._errors import unwrapped
from .._markers import Needs, WithResiduals
from .._types import lazy_annotations
from .._types.scope import Scope

_SELF = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NO_FIELDS = inspect.Signature([_SELF])


def of_fields(cls: Any) -> list[inspect.Parameter]:
    fields = [field for field in attrs.fields(cls) if field.init] if attrs.has(cls) else []
    defaults = [inspect.Parameter.empty if field.default is attrs.NOTHING else field.default for field in fields]
    return [
        inspect.Parameter(field.alias, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=field.type)
        for field, default in zip(fields, defaults)
    ]


def describe(cls: Any, forward: Any, init: Any, call: Any, apply: Any, known: inspect.Signature | None = None) -> None:
    """Give a class's `__init__`, `__call__` and `apply` the signatures that their callers see.

    `known` is the signature of `forward`, if that has been read already.
    """
    fields = of_fields(cls)
    if all(field.name != "self" for field in fields):
        init.__signature__ = inspect.Signature([_SELF, *fields]) if fields else _NO_FIELDS
    if forward is None:
        return
    signature = known or lazy_annotations.signature(forward)
    parameters = [parameter for parameter in signature.parameters.values() if not _is_needs(parameter)]
    result = _without_residuals(signature.return_annotation, forward)
    if len(parameters) < len(signature.parameters) or result is not signature.return_annotation:
        signature = inspect.Signature(parameters, return_annotation=result)
    call.__signature__ = signature
    apply.__signature__ = inspect.Signature(parameters[1:], return_annotation=result)
    call.__doc__ = apply.__doc__ = forward.__doc__ or cls.__doc__


def _is_needs(parameter: inspect.Parameter) -> bool:
    is_annotated = parameter.annotation is Needs or str(parameter.annotation).endswith("Needs")
    return parameter.name == "needs" and (is_annotated or isinstance(parameter.default, Needs))


def _without_residuals(annotation: object, forward: Any) -> object:
    result = annotation
    if isinstance(annotation, str) and "WithResiduals" in annotation:
        try:
            result = Scope(getattr(unwrapped(forward), "__globals__", {})).evaluate(annotation)
        except Exception:  # It uses a local name of the class statement in some way that needs its value.
            return annotation
    return get_args(result)[0] if get_origin(result) is WithResiduals else annotation
