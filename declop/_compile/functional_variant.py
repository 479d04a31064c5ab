"""The functional variant of an op that writes to its arguments, since compilers work on graphs without writes.

torch's `auto_functionalized` serves only ops that return plain tensors, and it hides that an op is random or has
effects. Any other op gets a second op, which runs it on copies and returns their new values last. Inductor
gets the op itself back where it may write in place (`_torch/inductor_variants.py`).

An op that returns a `View` has a variant too, which leaves the views out (`traced_views.py`).
"""

from __future__ import annotations

import re
import threading
from typing import Any

import torch

from .._dispatch import mutation, registry, subclasses
from .._dispatch.operator import Operator
from .._lower.signature import Flat, fill, pick, tensors_in
from .._torch import autograd, inductor_variants, keys, library, patches, tracing
from . import impure, recording, traced_views

NAMESPACE = "declop_functional"

_last = threading.local()
"""`layouts` are those of the views that a variant has left out last."""


def is_needed(operator: Operator) -> bool:
    definition, signature = operator.definition, operator.signature
    if signature.views or not signature.mutable:
        return bool(signature.views)
    odd_returns = signature.returned_arguments or any(kind != "Tensor" for kind in _returns(operator))
    return bool(odd_returns or definition.is_random or definition.options.effects)


def _returns(operator: Operator) -> list[str]:
    return [entry.type for entry in library.parse_schema(operator.signature.schema).returns if not entry.written]


def _variant_name(operator: Operator) -> str:
    identity = operator.definition.identity
    overload = f".{identity.overload}" if identity.overload else ""
    return f"{NAMESPACE}::{identity.name}__from__{identity.namespace}{overload}"


def define(operator: Operator) -> library.Library | None:
    """The variant depends only on what the dispatcher has fixed, so it serves later definitions of that form too."""
    if not is_needed(operator):
        return None
    definition, qualname = operator.definition, _variant_name(operator)
    own = library.Library(qualname, *definition.place)
    tags = [tag for tag in operator.overload.tags if tag.name not in ("inplace", "out", "out_variant")]
    try:
        variant = own.define(qualname + _arguments(operator) + _results(operator), tags)

        @tracing.skip_dynamo
        def on_copies(*args: object, **kwargs: object) -> Any:
            # A later definition may have made a Scratch argument a Mut one, which the schema does not show.
            signature = (registry.current(operator.qualname) or operator).signature
            flat = signature.bind(args, kwargs)
            new = [tensor.clone() for tensor in pick(flat, signature.updated)]
            new += [torch.empty_like(tensor) for tensor in pick(flat, signature.scratch)]
            returns = operator.call(fill(flat, new, signature.mutable))
            if signature.views:
                _last.layouts = traced_views.layouts(operator, flat, returns)
                returns = traced_views.left_out(operator, flat, returns)
            return (*returns, new) if returns else new

        @tracing.skip_dynamo
        def at_autograd(key_set: keys.KeySet, /, *args: object, **kwargs: object) -> Any:
            tensors = tensors_in([*args, *kwargs.values()])
            if autograd.in_dual_level() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
                return on_copies(*args, **kwargs)
            with keys.below_autograd():
                return variant.redispatch(key_set & keys.after("Autograd"), *args, **kwargs)

        def at_tracer(mode: Any, func: object, types: object, args: Any, kwargs: Any) -> Any:
            with impure.traced(definition, variant, mode, tensors_in([*args, *(kwargs or {}).values()]), ()):
                return mode.__torch_dispatch__(func, types, args, kwargs)

        own.implement(keys.DEFAULT, tracing.skip_dynamo(lambda _, /, *args, **kwargs: on_copies(*args, **kwargs)))
        own.implement("Autograd", at_autograd)
        own.implement_fake(on_copies)
        own.implement_python(lambda kind: at_tracer if impure.concerns(definition, kind) else None)
        if definition.options.effects:
            own.declare_effects()
        if not operator.signature.views:
            own.own(_define_in_place(operator, variant, tags))
    except BaseException:
        own.destroy()
        raise
    return own


def _define_in_place(operator: Operator, variant: library.Overload, tags: list[torch.Tag]) -> library.Library:
    """Only Inductor's generated code calls this op. It learns of the writes from the lowering, not from the schema."""
    signature, (stem, dot, overload) = operator.signature, _variant_name(operator).partition(".")
    qualname = f"{stem}__in_place{dot}{overload}"

    @tracing.skip_dynamo
    def in_place(*args: object, **kwargs: object) -> Any:
        returns = operator.call(signature.bind(args, kwargs))
        return (*returns, []) if returns else []

    own = library.Library(qualname, *operator.definition.place)
    try:
        made = own.define(qualname + _arguments(operator) + _results(operator), tags)
        for key in (keys.DEFAULT, "Autograd"):
            own.implement(key, tracing.skip_dynamo(lambda _, /, *args, **kwargs: in_place(*args, **kwargs)))
        own.implement_fake(in_place)
    except BaseException:
        own.destroy()
        raise
    inductor_variants.FORMS[variant] = inductor_variants.InPlaceForm(made, signature.mutable)
    return own


def _arguments(operator: Operator) -> str:
    schema = operator.signature.schema
    text = schema[schema.index("(") : schema.rindex(" -> ")]
    # A default that is a string may look like anything.
    return re.sub(r'("(?:\\.|[^"\\])*")|(?<=Tensor)(?:\([^()]*\)|!)|(?<=\[\])\([^()]*\)', lambda m: m[1] or "", text)


def _results(operator: Operator) -> str:
    returns = _returns(operator)
    return f" -> ({', '.join(returns)}, Tensor[])" if returns else " -> Tensor[]"


def at_functional(operator: Operator, mode: Any, flat: Flat) -> Flat | None:
    signature = operator.signature
    if subclasses.among(flat):
        return None
    written, variant = pick(flat, signature.mutable), library.find(_variant_name(operator))
    if signature.views and (recording.may_give_placeholders(operator) or not operator.definition.has_body):
        patches.keep_in_graphs(variant)  # Only running it shows whether the kernel's views are those of the fake.
    with mode, impure.unless_replayable(operator, flat):
        mutation.refuse_overlap(operator, flat, [True] * len(written), "be compiled")
        args, kwargs = signature.unbind(flat)
        results = variant(*args, **kwargs)
        *returns, new = results if signature.returns else [results]
        for tensor, value in zip(written, new):
            tensor.copy_(value)
        if signature.views:
            return traced_views.put_back(operator, flat, returns, vars(_last).pop("layouts"))
    return returns
