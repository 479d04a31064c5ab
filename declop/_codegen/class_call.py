"""`__call__` and `apply`. When nothing is watching, they go straight to the kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from .._dispatch import autocast
from .._dispatch.operator import Operator
from .._torch import autograd, guards, library
from .._types.kind import Column, all_of, tupled
from . import accept_outputs, cached_dispatch
from .arguments import calling, is_one_tensor, is_recordable, slots_in
from .source import Module, indented, passing
from .variables import Part, tensors


def dispatching(operator: Operator) -> str:
    return f"return _d_dispatched({', '.join(['_d_op', *(p.name for p in operator.definition.parameters)])})"


def call_body(operator: Operator, module: Module) -> list[str]:
    """The lines of a call, given `_d_op` and `forward`'s parameters."""
    definition, name, dispatch = operator.definition, module.name, dispatching(operator)
    parameters = definition.parameters
    found = [parameter.kind.shortcut(parameter.name, name) for parameter in parameters]
    shortcuts = [shortcut for shortcut in found if shortcut is not None]
    guarded = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
    if not guarded or len(shortcuts) < len(found):
        return [dispatch]

    numbers = [(p.name, p.default, p.kind.columns) for p in parameters]
    numbers += [(f"_d_op.{field.name}", field.default, field.kind.columns) for field in definition.fields]
    tests = all_of(*(shortcut.test for shortcut in shortcuts), *signs_of_zeros(numbers, module))
    lines = routing(module, f"{name(torch.compiler.is_dynamo_compiling)}()", tests, guarded, dispatch)
    if definition.options.autocast:
        lines += ["if _d_casts:", *indented(_casting(operator, module) or [dispatch])]

    values = [shortcut.value or parameter.name for parameter, shortcut in zip(parameters, shortcuts)]
    written = [tensor for p, shortcut in zip(parameters, shortcuts) if p.kind.mutable for tensor in shortcut.tensors]
    no_needs = name(operator.signature.read_needs(()), "no_needs") if definition.forward.takes_needs else ""
    lines += running(operator, module, values, no_needs, written, _recording(operator, module, values, dispatch))
    finishing = accept_outputs.finishing(operator, module, [parameter.name for parameter in parameters])
    lines += accept_outputs.accepting(operator, module, written, finishing)
    return [*lines, "return _d_result.result" if definition.residuals else "return _d_result"]


def routing(module: Module, unusual: str, tests: str, guarded: Sequence[str], otherwise: str) -> list[str]:
    """Lines that give the fields of a route their names, or else run `otherwise`. The arguments must pass `tests`."""
    name = module.name
    module.globals |= guards.NAMES
    lines = [f"if {unusual} or {guards.WATCHED_TEST}{f' or not ({tests})' * bool(tests)}:", f"    {otherwise}"]
    if any(tensor.startswith("*") for tensor in guarded):
        is_one_list = len(guarded) == 1 and guarded[0][1:].isidentifier()
        lines.append(f"_d_tensors = {guarded[0][1:] if is_one_list else tupled(guarded)}")
        listed, last = (
            "*_d_tensors",
            f"_d_route_by_count.get({name(len)}(_d_tensors), {name(cached_dispatch.CLOSED, 'closed')})",
        )
    else:
        listed, last = ", ".join(guarded), module.globals["_d_routes"].announce(len(guarded))
    lines += [f"{cached_dispatch.FIELDS} = {last}", f"if not _d_guard({listed}):"]
    lines += indented([f"_d_found = _d_routes.find(_d_guard, {listed})", "if _d_found is None:", f"    {otherwise}"])
    lines.append(f"    {cached_dispatch.FIELDS} = _d_found")
    return [*lines, f"if not {name(library.FOREIGN, 'registered')}.isdisjoint(_d_foreign):", f"    {otherwise}"]


def signs_of_zeros(values: Iterable[tuple[str, object, Sequence[Column]]], module: Module) -> list[str]:
    """The dispatcher puts the default in place of an equal value, and so 0.0 for -0.0. Such a call is left to it.

    Each value is its source, its default and its columns.
    """
    return [
        f"({source} != 0 or {module.name(math.copysign)}(1.0, {source}) == {math.copysign(1.0, default)})"
        for source, default, columns in values
        if isinstance(default, int | float) and default == 0
        if any(column.base in ("float", "Scalar") for column in columns)
        if not any(column.is_tensor for column in columns)
    ]


def running(
    operator: Operator,
    module: Module,
    values: Sequence[str],
    needs: str,
    written: Sequence[str],
    with_grad: Sequence[str],
) -> list[str]:
    """Lines that run `_d_kernel` with autograd off, into `_d_result`. In grad mode, `with_grad` comes first."""
    name, parameters = module.name, operator.definition.parameters
    call = [f"{name(autograd.bump_versions, 'bump_versions')}(({', '.join(written)},))"] * bool(written)
    call.append(f"_d_result = _d_kernel({', '.join(['_d_op', *[needs] * bool(needs), *passing(parameters, values)])})")
    switch = name(autograd.set_grad_enabled)
    guarded = ["try:", *indented([f"{switch}(False)", *call]), "finally:", f"    {switch}(True)"]
    return [f"if {name(torch.is_grad_enabled)}():", *indented([*with_grad, *guarded]), "else:", *indented(call)]


def wanting_gradients(parts: Iterable[Part], module: Module, is_guarded: bool = True) -> str:
    """Source that tells whether autograd has to know of a call with these slots. A guard may have told already."""
    given = tensors(parts)
    relevant = [part for part in given if part.column.differentiable or part.column.mutable]
    if is_guarded and relevant == given:
        return "_d_requires_grad"
    tests = [part.any("{}.requires_grad", module.name) for part in relevant]
    return f"_d_requires_grad and ({' or '.join(tests) or False})"


def _recording(operator: Operator, module: Module, values: Sequence[str], otherwise: str) -> list[str]:
    if not is_recordable(operator):
        return ["if _d_requires_grad:", f"    {otherwise}"]
    parameters = operator.definition.parameters
    given = [slots_in(p.kind, p.name, module.name) if p.kind.holds_tensors else [v] for p, v in zip(parameters, values)]
    parts = [Part(slot, column) for p, own in zip(parameters, given) for slot, column in zip(own, p.kind.columns)]
    lines, call = calling(operator, module, given, otherwise)
    return [f"if {wanting_gradients(parts, module)}:", *indented([*lines, f"return {call}"])]


def _casting(operator: Operator, module: Module) -> list[str]:
    """Apply the autocast policy, where each argument that holds a tensor is one."""
    given = [p for p in operator.definition.parameters if p.kind.holds_tensors]
    if not all(is_one_tensor(p.kind) for p in given):
        return []
    slots = f"[{', '.join(p.name for p in given)}]"
    read = [index for index, parameter in enumerate(given) if not parameter.kind.mutable]
    policy = module.name(operator.definition.options.autocast, "policy")
    return [f"{slots} = {module.name(autocast.cast_slots)}({policy}, {slots}, {tuple(read)})"]
