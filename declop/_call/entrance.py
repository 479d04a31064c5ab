"""The op's own kernel for the dispatcher, which `torch.ops` callers and compiled graphs reach.

Where only autograd lies between it and the backend, it runs the kernel at once. Else it declines, with
`NotImplemented`, and the general rules take the call.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._lower.signature import Binding, Flat
from .._read.definition import NO_DEFAULT
from .._rules.compiling import strides
from .._rules.operator import Operator, declines
from .._torch import functions, guards, library
from .._types.collections import Items
from .._types.kind import Arity
from .._types.records import Tuple
from . import direct, layout, results, routes
from .source import Module, indented


def _returned(operator: Operator, backend: str, value: object, flat: Flat) -> Any:
    returns = results.checked(operator, backend, value, flat)
    if operator.traced_strides:
        with torch.no_grad():
            returns = strides.as_traced(operator, flat, returns)
    return operator.signature.to_dispatcher(returns, flat)


def _value(binding: Binding, slots: list[str], module: Module) -> str:
    """Source for what the kernel gets. The dispatcher has already given each slot its type."""
    kind, first = binding.parameter.kind, slots[binding.slots[0]] if binding.slots else ""
    plain = (Tensor, int, float, bool, str)
    if kind.exact is not None or layout.is_tensor(kind):
        return first
    if len(kind.columns) == 1 and len(kind.members) == 2 and kind.members[0].exact and not kind.members[1].columns:
        return first
    if isinstance(kind, Items) and kind.container is list and kind.item.exact in plain and not kind.counted:
        return f"[*{first}]"
    return f"{module.name(binding, binding.parameter.name)}.rebuild([{', '.join(slots)}])"


def generate_entrance(operator: Operator, module: Module) -> Callable[..., Any]:
    signature, definition, name = operator.signature, operator.definition, module.name
    if signature.needs is not None or any(
        s.stand_in is not None or (s.keyword and not _is_name(s.name)) for s in signature.slots
    ):
        return declines
    module.globals |= functions.NAMES | guards.NAMES
    slots = [slot.name if slot.keyword else f"_d_slot{index}" for index, slot in enumerate(signature.slots)]
    words = [
        local + ("" if slot.default is NO_DEFAULT else f"={name(slot.default, slot.name + '_default')}")
        for local, slot in zip(slots, signature.slots)
    ]
    if signature.keywords:
        words.insert(signature.positional, "*")
    decline = f"return {name(NotImplemented, 'declined')}"
    lines = [
        f"{routes.FIELDS} = _d_route_by_keys.get(_d_keys.raw_repr()) or _d_routes.from_dispatcher(_d_keys)",
        f"if not _d_backend or _d_forward_ad._current_level >= 0 or {name(operator, 'operator')}.met_tangents:",
        f"    {decline}",
        f"if _d_any_autocast() or not {name(library.FOREIGN, 'registered')}.isdisjoint(_d_foreign):",
        f"    {decline}",
    ]
    flat = f"[{', '.join(slots)}]"
    if not signature.fields:
        lines.append(f"_d_op = {name(operator.with_fields({}), 'op')}")
    elif hasattr(operator.cls, "__attrs_post_init__"):
        lines.append(f"_d_op = {name(operator)}.instance({flat})")
    else:
        fields = ", ".join(f"{field.parameter.name}={_value(field, slots, module)}" for field in signature.fields)
        lines += [f"_d_op = {name(object.__new__, 'new')}({name(operator.cls)})", f"_d_op.__dict__.update({fields})"]

    values = [_value(argument, slots, module) for argument in signature.arguments]
    columns = [(local, slot.column) for local, slot in zip(slots, signature.slots) if slot.column.is_tensor]
    wants_grad = [
        f"{local}.requires_grad" if column.arity is Arity.ONE else f"{name(_any_requires_grad)}({local})"
        for local, column in columns
    ]
    is_plain = signature.result.is_plain and not signature.residuals and not signature.echoed
    is_tuple = isinstance(definition.result, Tuple) and len(signature.returns) > 1 and not signature.residuals
    recording = [decline]
    if (is_plain or is_tuple) and not signature.mutable:
        recording = [f"if {name(operator.traced_strides, 'traced_strides')}:", f"    {decline}"]
        recording += direct.recording(operator, module, values, decline)
    written = [
        slots[index] if signature.slots[index].column.arity is Arity.ONE else f"*{name(_present)}({slots[index]})"
        for index in signature.mutable
    ]
    with_grad = [f"if {' or '.join(wants_grad) or False}:", *indented(recording)]
    lines += direct.running(operator, module, values, written, with_grad)
    traced = name(operator.traced_strides, "traced_strides")
    if is_plain:
        fits = f"if not {traced} or False not in {traced} and _d_result.is_contiguous():"
        lines += results.accept(operator, module, (), [fits, "    return _d_result"])
    elif not signature.returns and not signature.echoed:
        lines += results.accept(operator, module, written, ["return None"])
    lines.append(f"return {name(_returned)}({name(operator)}, _d_backend, _d_result, {flat})")
    header = f"def _d_entrance({', '.join(['_d_keys', *words])}):"
    entrance: Callable[..., Any] = module.define("_d_entrance", [header, *indented(lines)])
    return entrance


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _present(slot: Any) -> list[Tensor]:
    return [tensor for tensor in (slot if isinstance(slot, list) else [slot]) if tensor is not None]


def _any_requires_grad(slot: Any) -> bool:
    return any(tensor.requires_grad for tensor in _present(slot))
