"""`backward`, its kernels, `save` and `jvp`: the methods that pick their parameters by name."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection
from typing import get_args, get_origin

import attrs
from torch import Tensor

from .._errors import DefinitionError, place_of, suggest, warn
from .._markers import Mark
from .._types import lazy_annotations
from .._types.annotations import Site, UnknownType, peel, read
from .._types.kind import Kind
from .._types.leaves import Nothing
from .definition import Function, Parameter, Rule, RuleParameter, Source, Style
from .methods import parameters_after, signature_of
from .parameters import blaming

_HINTS = {
    "residuals": "forward returns no WithResiduals[...].",
    "saved": "The class has no `save` method.",
    "result": "forward returns None.",
    "ctx": "There is no context object: name what you need, and it is saved.",
}


@attrs.frozen
class RuleReader:
    """Reads the rules of one op. It knows which parameter names they may use, and what each stands for."""

    title: str
    parameters: tuple[Parameter, ...]
    result: Kind
    has_residuals: bool
    has_save: bool

    def _names(self, rule: str) -> dict[str, tuple[Source, int]]:
        special = {"needs": (Source.NEEDS, -1), "shapes": (Source.SHAPES, -1)}
        if not isinstance(self.result, Nothing):
            special["result"] = Source.RESULT, -1
        if self.has_residuals:
            special["residuals"] = Source.RESIDUALS, -1
        if self.has_save and rule != "save":
            special["saved"] = Source.SAVED, -1
        for index, parameter in enumerate(self.parameters):
            if any(column.mutable and not column.in_module for column in parameter.kind.columns):
                special[f"new_{parameter.name}"] = Source.NEW, index
                if rule not in ("save", "jvp"):
                    special[f"grad_{parameter.name}"] = Source.GRAD, index
        arguments = {parameter.name: (Source.ARGUMENT, index) for index, parameter in enumerate(self.parameters)}
        return special | {f"{name}_": meaning for name, meaning in special.items()} | arguments

    def rule(self, name: str, function: Function, site: Site) -> Rule:
        is_backward = name not in ("save", "jvp")
        takes_gradient = is_backward and not isinstance(self.result, Nothing)
        leading = ["self"]
        if takes_gradient or name == "jvp":
            leading.append("grad" if takes_gradient else "tangents")
        known, wants, consumes, overwrites = self._names(name), [], False, set()
        signature = signature_of(self.title, name, function)
        for parameter in parameters_after(self.title, name, function, *leading, signature=signature):
            if parameter.name not in known:
                raise self._unknown(name, function, parameter.name, known)
            source, index = known[parameter.name]
            starred = parameter.kind in (Style.VAR_POSITIONAL, Style.VAR_KEYWORD)
            if starred and (source is not Source.ARGUMENT or self.parameters[index].style is not parameter.kind):
                raise DefinitionError(f"{self.title}.{name} ({place_of(function)}): remove the star from {parameter}.")
            wants.append(RuleParameter(parameter.name, parameter.kind, source, index))
            if source is Source.RESIDUALS:
                consumes |= _marks_mut(parameter.annotation, site)
            elif is_backward and _marks_mut(parameter.annotation, site):
                overwrites.add(parameter.name)
        if consumes and not is_backward:
            raise DefinitionError(
                f"{self.title}.{name} ({place_of(function)}) may not overwrite the residuals: backward reads them "
                "later.\nDrop Mut from `residuals`."
            )
        width = None
        if takes_gradient:
            first = list(signature.parameters.values())[1]
            self._check_first(name, function, first.name, known)
            if _marks_mut(first.annotation, site):
                overwrites.add("")
            with contextlib.suppress(UnknownType):
                annotation = peel(first.annotation, site)[0]
                width = len(get_args(annotation)) if get_origin(annotation) is tuple else None
        first_name = list(signature.parameters)[1] if len(leading) > 1 else ""
        place = place_of(function)
        return Rule(name, function, place, tuple(wants), consumes, width, frozenset(overwrites), first=first_name)

    def _check_first(self, name: str, function: Function, first: str, known: Collection[str]) -> None:
        if first in known and not first.startswith("grad"):
            warn(
                place_of(function),
                f"{self.title}.{name} calls its first parameter {first}, but that parameter gets the gradient of the "
                f"result.\nWrite `def {name}(self, grad, {first}, ...)`.",
            )

    def _unknown(self, name: str, function: Function, parameter: str, known: Collection[str]) -> Exception:
        offered = [word for word in known if word.removesuffix("_") not in known or not word.endswith("_")]
        hint = _HINTS.get(parameter.rstrip("_"), "")
        if parameter.startswith(("new_", "grad_")):
            hint = (
                "new_x and grad_x exist only for a Mut argument x; the result's gradient is one parameter, the first."
            )
        hint = hint or suggest(parameter, offered).strip() or "Rename or remove it; fields are attributes of self."
        if name not in ("save", "jvp") and sum(column.is_tensor for column in self.result.columns) > 1:
            hint += " The gradients of all the results arrive together in the first parameter, so unpack that."
        return DefinitionError(
            f"{self.title}.{name} ({place_of(function)}) names {parameter!r}, which is nothing that declop can pass.\n"
            f"  It may name: {', '.join(offered)}\n{hint}"
        )


def _marks_mut(annotation: object, site: Site) -> bool:
    if annotation is Tensor or annotation is inspect.Parameter.empty:
        return False
    try:
        annotation, site = peel(annotation, site)
        return Mark.MUT in site.marks or read(annotation, site).mutable
    except UnknownType:
        return False


def read_saved(title: str, save: Rule, user: Rule, site: Site) -> Kind:
    annotation = lazy_annotations.signature(save.function).return_annotation
    if annotation is inspect.Signature.empty:
        raise DefinitionError(
            f"{title}.{user.name} takes `saved`, so {title}.save ({save.place}) needs a return annotation.\n"
            "A backward kernel is an op of its own, and its schema comes from there."
        )
    with blaming(f"{title}.save ({save.place})"):
        return read(annotation, site._replace(path="saved"))
