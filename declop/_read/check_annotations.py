"""Holding the annotations of kernels and rules against those of `forward`.

A kernel for a device that the author's tests lack may first run on a user's machine. Its annotations can show before
then that it takes or returns the wrong thing. declop never acts on them, so this is a warning, and it is given only
where no value could have both types.
"""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._errors import warn
from .._types import forms
from .._types.forms import ANY, NAMED, NONE, PLAIN, TENSOR, Form, Sort
from .._types.lazy_annotations import annotations_of
from .._types.leaves import Nothing
from .._types.records import members_with_grads
from .._types.site import Site
from . import code
from .definition import Definition, Kernel, Method, Rule, Source, Style

_STARRED = (Style.VAR_POSITIONAL, Style.VAR_KEYWORD)
_BY_ARGUMENT = "it has one attribute for each argument of forward"
_CORRECT = "Correct the method, or its annotation"
_NO_OUT_DIMS = "Return what forward does, with the batch dimension first in each tensor, and no out_dims"


class _Expected(NamedTuple):
    name: str
    """That of a parameter, or "return"."""
    form: Form
    reason: str
    """`{}` stands for `forward`'s annotation of `about`."""
    about: str = "return"
    remedy: str = _CORRECT


def check(definition: Definition, member: Kernel | Method | Rule, site: Site) -> None:
    """Warn of the first annotation of a kernel or a rule that cannot be right."""
    method = member.method if isinstance(member, Kernel) else member
    written = annotations_of(method.function)
    is_like_forward = not isinstance(member, Rule) and member is not definition.flops
    if not written or (is_like_forward and written == annotations_of(definition.forward.function)):
        return
    if member is definition.backward and _is_all_tensors(definition, written):
        return
    plain = ANY if isinstance(member, Kernel) and member.declared.numpy else PLAIN  # a number may become a tensor
    for expected in _of_rule(definition, member) if isinstance(member, Rule) else _of_method(definition, member):
        form = forms.of_annotation(written[expected.name], site, plain) if expected.name in written else ANY
        if not forms.overlap(form, expected.form) and (expected.name != "return" or code.may_return(method.function)):
            subject = "->" if expected.name == "return" else f"{expected.name}:"
            theirs = _show(annotations_of(definition.forward.function).get(expected.about))
            warn(
                method.place,
                f"{definition.title}.{method.name} ({method.place}) is annotated "
                f"`{subject} {_show(written[expected.name])}`, but {expected.reason.replace('{}', theirs)}.\n"
                f"{expected.remedy}.",
            )
            return


def _is_all_tensors(definition: Definition, written: dict[str, object]) -> bool:
    """The usual `backward`, which takes a tensor for each tensor and returns one for each. It is quick to tell."""
    assert definition.backward is not None
    kinds = {parameter.name: parameter.kind for parameter in definition.parameters}
    kinds[definition.backward.first] = definition.result
    if not all(kind.exact is Tensor and kind.differentiable for kind in kinds.values()):
        return False
    gradients = types.GenericAlias(tuple, (Tensor,) * len(definition.parameters))
    usual = dict.fromkeys(kinds, Tensor) | {"return": gradients}
    return all(usual.get(name) == annotation for name, annotation in written.items())


def _show(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(torch|typing|declop|collections\.abc)\.(?=[A-Z])", "", text).replace("NoneType", "None")


def _argument(definition: Definition, name: str, index: int) -> _Expected:
    own = definition.parameters[index]
    return _Expected(name, forms.of_kind(own.kind), f"forward takes `{own.name}: {{}}`", own.name)


def _of_method(definition: Definition, member: Kernel | Method) -> Iterator[_Expected]:
    method = member.method if isinstance(member, Kernel) else member
    for index, parameter in enumerate(definition.parameters):
        if parameter.style not in _STARRED:
            yield _argument(definition, parameter.name, index)
    whole = result = forms.of_kind(definition.result)
    if definition.residuals is not None:
        whole = Form(Sort.WITH_RESIDUALS, (result, forms.of_kind(definition.residuals)))
    if method is definition.flops:
        yield _Expected("return", PLAIN, "it must return a number")
    elif method is definition.vmap:
        yield _Expected("return", whole | result, "forward returns `{}`", remedy=_NO_OUT_DIMS)
    elif method.takes_out:
        yield _Expected("out", whole, "forward returns `{}`")
        yield _Expected("return", whole | NONE, "it fills `out`, and returns None")
    else:
        yield _Expected("return", whole, "forward returns `{}`")


def _of_rule(definition: Definition, rule: Rule) -> Iterator[_Expected]:
    is_backward = rule.name not in ("save", "jvp")
    has_result = not isinstance(definition.result, Nothing)
    if first := rule.first:
        if is_backward:
            remedy = f"The gradient has the structure of the result. {_CORRECT}"
            yield _Expected(first, _like_result(definition), "forward returns `{}`", remedy=remedy)
        else:
            yield _Expected(first, NAMED, _BY_ARGUMENT, remedy="Annotate it declop.Tangents")
    for want in rule.parameters:
        if want.style in _STARRED:
            continue
        if want.source in (Source.ARGUMENT, Source.NEW):
            yield _argument(definition, want.name, want.argument)
        elif want.source is Source.GRAD:
            form = forms.of_kind(definition.parameters[want.argument].kind, gradient=True)
            yield _argument(definition, want.name, want.argument)._replace(form=form)
        elif want.source is Source.RESULT:
            yield _Expected(want.name, forms.of_kind(definition.result), "forward returns `{}`")
        elif want.source is Source.RESIDUALS and definition.residuals is not None:
            yield _Expected(want.name, forms.of_kind(definition.residuals), "forward returns `{}`")
        elif want.source in (Source.NEEDS, Source.SHAPES):
            yield _Expected(want.name, NAMED, _BY_ARGUMENT, remedy=f"Annotate it declop.{want.source.value.title()}")
    if is_backward:
        yield _gradients(definition)
    elif rule.name == "jvp" and has_result:
        yield _Expected("return", _like_result(definition), "the tangent has the structure of the result, `{}`")


def _like_result(definition: Definition) -> Form:
    """The gradient or tangent of the result. That of a plain tuple may leave out the members that have none."""
    kind = definition.result
    form, chosen = forms.of_kind(kind, gradient=True), members_with_grads(kind, None)
    if chosen is None:
        return form
    indices = [chosen] if isinstance(chosen, int) else chosen
    parts = tuple(forms.of_kind(kind.members[index], gradient=True) for index in indices)
    form |= Form(Sort.TUPLE, parts)
    return form | parts[0] if isinstance(chosen, int) else form


def _gradients(definition: Definition) -> _Expected:
    """What `backward` may return. `_autograd/check_grads.py` holds the values to the same."""
    arguments = [p for p in definition.parameters if p.kind.differentiable and p.kind.gets_gradient_from_backward]
    parts = tuple(forms.of_kind(argument.kind, gradient=True) for argument in arguments)
    form = Form(Sort.TUPLE, parts) | NAMED
    if len(arguments) == 1:
        form |= parts[0] | TENSOR if arguments[0].style is Style.VAR_POSITIONAL else parts[0]
    names = ", ".join(argument.name for argument in arguments)
    reason = f"it must return {len(parts)} gradient{'' if len(parts) == 1 else 's'}: ({names})"
    remedy = "Return one for each argument that holds tensors and is not NoGrad, in that argument's structure"
    return _Expected("return", form if arguments else ANY, reason, remedy=remedy)
