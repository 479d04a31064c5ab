"""`__call__` and `apply`. When nothing is watching, they go straight to the kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._rules import aliasing, autocast
from .._rules.operator import Operator
from .._torch import autograd, guards, library, memory
from .._types.kind import Kind, all_of
from .._types.records import Tuple
from . import layout, results, routes
from .source import Module, indented, passing, tupled


def dispatching(operator: Operator) -> str:
    return f"return _d_dispatched({', '.join(['_d_op', *(p.name for p in operator.definition.parameters)])})"


def call_body(operator: Operator, module: Module) -> list[str]:
    """The lines of a call, given `_d_op` and `forward`'s parameters."""
    parameters, name, dispatch = operator.definition.parameters, module.name, dispatching(operator)
    found = [parameter.kind.shortcut(parameter.name, name) for parameter in parameters]
    shortcuts = [shortcut for shortcut in found if shortcut is not None]
    tensors = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
    if not tensors or len(shortcuts) < len(found):
        return [dispatch]

    module.globals |= guards.NAMES
    tests = all_of(*(shortcut.test for shortcut in shortcuts), *_signs_of_zeros(operator, module))
    unusual = f"{name(torch.compiler.is_dynamo_compiling)}() or {guards.WATCHED_TEST}"
    lines = [f"if {unusual}{f' or not ({tests})' * bool(tests)}:", f"    {dispatch}"]
    if any(tensor.startswith("*") for tensor in tensors):
        lines.append(f"_d_tensors = ({', '.join(tensors)},)")
        listed, last = "*_d_tensors", f"_d_route_by_count.get({name(len)}(_d_tensors), {name(routes.CLOSED, 'closed')})"
    else:
        listed, last = ", ".join(tensors), "_d_route"
    lines += [f"{routes.FIELDS} = {last}", f"if not _d_guard({listed}):", f"    _d_found = _d_routes.find({listed})"]
    lines += ["    if _d_found is None:", f"        {dispatch}", f"    {routes.FIELDS} = _d_found"]
    lines += [f"if not {name(library.FOREIGN, 'registered')}.isdisjoint(_d_foreign):", f"    {dispatch}"]
    if operator.definition.options.autocast:
        lines += ["if _d_casts:", *indented(_casting(operator, module) or [dispatch])]

    values = [shortcut.value or parameter.name for parameter, shortcut in zip(parameters, shortcuts)]
    written = [tensor for p, shortcut in zip(parameters, shortcuts) if p.kind.mutable for tensor in shortcut.tensors]
    if any(c.is_tensor and not c.mutable for p in parameters if p.kind.mutable for c in p.kind.columns):
        return [dispatch]  # a structure of which only a part is written
    lines += running(
        operator,
        module,
        values,
        written,
        ["if _d_requires_grad:", *indented(recording(operator, module, values, dispatch))],
    )
    result = "_d_result.result" if operator.definition.residuals else "_d_result"
    lines += results.accept(operator, module, written, [f"return {result}"])
    return [*lines, f"_d_result = {results.finishing(operator, module)}", f"return {result}"]


def _signs_of_zeros(operator: Operator, module: Module) -> list[str]:
    """The dispatcher puts the default in place of an equal value, and so 0.0 for -0.0. Such a call is left to it."""
    definition, name = operator.definition, module.name
    sources = [(p.name, p.default) for p in definition.parameters]
    sources += [(f"_d_op.{field.name}", field.default) for field in definition.fields]
    return [
        f"({source} != 0 or {name(math.copysign)}(1.0, {source}) == {math.copysign(1.0, default)})"
        for (source, default), parameter in zip(sources, definition.parameters + definition.fields)
        if isinstance(default, int | float) and default == 0 and _may_be_float(parameter.kind)
    ]


def _may_be_float(kind: Kind) -> bool:
    return not kind.holds_tensors and any(column.base in ("float", "Scalar") for column in kind.columns)


def running(
    operator: Operator, module: Module, values: Sequence[str], written: Sequence[str], with_grad: Sequence[str]
) -> list[str]:
    """Lines that run `_d_kernel` with autograd off, into `_d_result`. In grad mode, `with_grad` comes first."""
    name, parameters = module.name, operator.definition.parameters
    call = [f"{name(autograd.bump_versions, 'bump_versions')}(({', '.join(written)},))"] * bool(written)
    call.append(f"_d_result = _d_kernel({', '.join(['_d_op', *passing(parameters, values)])})")
    switch = name(autograd.set_grad_enabled)
    guarded = ["try:", *indented([f"{switch}(False)", *call]), "finally:", f"    {switch}(True)"]
    return [f"if {name(torch.is_grad_enabled)}():", *indented([*with_grad, *guarded]), "else:", *indented(call)]


def _casting(operator: Operator, module: Module) -> list[str]:
    """Apply the autocast policy, where each argument that holds a tensor is one."""
    slots = ["None"] * len(operator.signature.slots)
    for argument in operator.signature.arguments:
        if argument.parameter.kind.holds_tensors:
            if not layout.is_tensor(argument.parameter.kind):
                return []
            slots[argument.slots[0]] = argument.parameter.name
    targets = ", ".join("_d_" if slot == "None" else slot for slot in slots)
    return [f"[{targets}] = {module.name(autocast.cast)}({module.name(operator, 'operator')}, [{', '.join(slots)}])"]


def recording(operator: Operator, module: Module, values: Sequence[str], otherwise: str) -> list[str]:
    """Lines that return the op's result by way of `_d_recorder`, or run `otherwise` if that cannot take the call."""
    definition, kind = operator.definition, operator.definition.result
    if not layout.is_recordable(definition):
        return [otherwise]
    pairs = list(zip(definition.parameters, values))
    constants = layout.constants(definition, values)
    arguments = [tupled(constants)] * bool(constants) + [value for p, value in pairs if p.kind.differentiable]
    call = f"_d_recorder({', '.join(arguments)})"
    unfit = "_d_recorder is None"
    if definition.mutates:
        written, read = (
            [v for p, v in pairs if p.kind.holds_tensors and p.kind.mutable is mut] for mut in (True, False)
        )
        unfit += f" or not {module.name(_can_copy)}({tupled(written)}, {tupled(read)})"
    elif isinstance(kind, Tuple):
        call += f"[:{len(kind.members)}]"
        call = call if kind.cls is tuple else f"{module.name(kind.cls)}(*{call})"
    elif definition.residuals or kind.exact is None:
        call += "[0]"
    return [f"if {unfit}:", f"    {otherwise}", f"return {call}"]


def _can_copy(written: Sequence[Tensor | None], read: Sequence[Tensor | None]) -> bool:
    """Whether the kernel can plainly write to copies: of floating tensors, which no other argument overlaps."""
    copied = [tensor for tensor in written if tensor is not None]
    tensors = copied + [tensor for tensor in read if tensor is not None]
    if not all(map(autograd.is_inexact, copied)):
        return False
    if len(set(map(memory.storage_identity, tensors))) == len(tensors):
        return True
    return aliasing.find_overlap(tensors, [index < len(copied) for index in range(len(tensors))]) is None
