"""The op `declop_out::<name>__from__<namespace>`, through which Inductor gives its own buffers to a kernel's `out`.

It is tagged `Tag.out`, and takes the op's arguments and a tensor for each return. It offers those tensors and calls the
op, so the kernel is chosen as for any call. Where that kernel has no `out`, its result is copied.

Inductor passes no buffer in a C++ wrapper, if one of several results is unused, or if the op writes, draws or has
effects. An op with one result must also take no list, and no number before a tensor, as a positional argument. Dynamic
sizes need an op with one result, and torch 2.16.
"""

from __future__ import annotations

import string
import weakref
from typing import Any

import torch

from .._dispatch import declarations, kernels, registry, result_buffers
from .._dispatch.operator import Operator
from .._torch import keys, library, out_variants, patches, tracing

_variants: weakref.WeakKeyDictionary[library.Overload, library.Overload] = weakref.WeakKeyDictionary()


def _names(operator: Operator) -> list[str]:
    count = len(operator.signature.returns)
    return ["out"] if count == 1 else [f"out{index}" for index in range(count)]


def _is_possible(operator: Operator) -> bool:
    signature, definition = operator.signature, operator.definition
    if out_variants.OUT_TAG is None or signature.mutable or definition.is_random or definition.options.effects:
        return False
    is_free = {slot.name for slot in signature.slots}.isdisjoint(_names(operator)) and len(signature.returns) <= 26
    return is_free and all(column.type == "Tensor" and not column.structural for column in signature.returns)


def define(registration: registry.Registration, operator: Operator) -> library.Library | None:
    if not _is_possible(operator):
        return None
    identity, names, signature = operator.definition.identity, _names(operator), operator.signature
    overload = f".{identity.overload}" if identity.overload else ""
    qualname, text = f"declop_out::{identity.name}__from__{identity.namespace}{overload}", signature.schema
    types = [f"Tensor({letter}!)" for letter, _ in zip(string.ascii_lowercase, names)]
    words = [text[text.index("(") + 1 : text.rindex(") -> ")], "" if signature.keywords else "*"]
    positional = {slot.name for slot in signature.slots if not slot.keyword}
    words += map("{} {}".format, types, names)

    def run(_: object, /, *args: object, **kwargs: Any) -> Any:
        current, given = registration.operator, tuple(map(kwargs.pop, names))
        # Inductor passes defaults by keyword, and may repeat the values of all keywords after the real arguments.
        args = args[: len(positional - kwargs.keys())]
        found = result_buffers.call_offering(current, given, current.overload, args, kwargs)
        for tensor, value in zip(given, found if len(given) > 1 else [found]):
            if value is not tensor:
                tensor.copy_(value)
        return given if len(given) > 1 else given[0]

    own = library.Library(qualname, *operator.definition.place)
    try:
        schema = f"{qualname}({', '.join(filter(None, words))}) -> ({', '.join(types)})"
        variant = own.define(schema, filter(None, [out_variants.OUT_TAG, torch.Tag.needs_exact_strides]))
        own.implement(keys.DEFAULT, tracing.skip_dynamo(run))
        patches.intercept_calls(variant, run)  # Generated code need not pass the dispatcher twice.
        patches.find_out_variants(_for_inductor)
    except BaseException:
        own.destroy()
        raise
    _variants[operator.overload] = variant
    return own


def exists(overload: library.Overload) -> bool:
    """For the keys of Inductor's caches, whose code may call the variant."""
    return overload in _variants and library.is_defined(_variants[overload].name())


def _for_inductor(overload: library.Overload) -> library.Overload | None:
    """The variant, if the node that is being lowered will probably end at a kernel with `out`."""
    operator = registry.current(overload.name()) if exists(overload) else None
    call = operator and out_variants.call_being_lowered(overload, operator.signature.positional)
    if operator is None or not call:
        return None
    flat = operator.signature.bind(*call)
    dtypes = [("", tensor.dtype) for argument in operator.signature.arguments for tensor in argument.tensors(flat)]
    for kernel in kernels.candidates(operator, kernels.backend_for(operator, flat)):
        if kernel.method.takes_out and declarations.unmet(kernel.declared, dtypes) is None:
            return _variants[overload]
        if kernels.takes_every_call(kernel):
            break
    return None
