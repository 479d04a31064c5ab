"""`__call__` and `apply`. When nothing is watching, they go straight to the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._lower.signature import tensors_in
from .._read.definition import Method
from .._rules import aliasing
from .._rules.operator import Operator
from .._torch import autograd, guards, library, memory
from .._types.kind import Shortcut, all_of
from . import routes
from .source import Module, indented, passing


def finish(operator: Operator, method: Method, value: object, op: object, values: Sequence[object]) -> Any:
    """What the dispatcher's kernel does with a result, for one that does not pass the quick test."""
    signature = operator.signature
    flat = signature.flatten(op, values)
    with autograd.modes(False, False):
        returns = aliasing.unshared(signature.pack(value, flat, method.name), tensors_in(flat))
    return signature.unpack(returns, flat)


def call_body(operator: Operator, module: Module) -> list[str]:
    """The lines of a call, given `_d_op` and `forward`'s parameters."""
    parameters, name = operator.definition.parameters, module.name
    names = [parameter.name for parameter in parameters]
    dispatch = f"return _d_dispatched({', '.join(['_d_op', *names])})"
    found = [parameter.kind.shortcut(parameter.name, name) for parameter in parameters]
    shortcuts = [shortcut for shortcut in found if shortcut is not None]
    tensors = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
    if not (routes.ENABLED and tensors and len(shortcuts) == len(found)) or operator.definition.identity.existing:
        return [dispatch]

    if "_d_routes" not in module.globals:
        module.globals |= guards.NAMES
        module.globals |= {"_d_routes": routes.Routes(operator, module.globals), "_d_users": memory.storage_users}
    tests = all_of(*(shortcut.test for shortcut in shortcuts))
    lines = [
        f"if {name(torch.compiler.is_dynamo_compiling)}() or {guards.WATCHED_TEST}{f' or not ({tests})' * bool(tests)}:",
        f"    {dispatch}",
    ]
    unpack = "_d_guard, _d_method, _d_kernel, _d_foreign, _d_requires_grad, _d_backend = _d_taken"
    listed = ", ".join(tensors)
    if any(tensor.startswith("*") for tensor in tensors):
        lines += [f"_d_tensors = ({listed},)", "_d_taken = _d_routes.find(*_d_tensors)", "if _d_taken is None:"]
        lines += [f"    {dispatch}", unpack]
    else:
        lines += [f"{unpack} = _d_route", f"if not _d_guard({listed}):", f"    _d_taken = _d_routes.find({listed})"]
        lines += ["    if _d_taken is None:", f"        {dispatch}", f"    {unpack}"]
    lines += [
        f"_d_grad_mode = {name(torch.is_grad_enabled)}()",
        f"if _d_grad_mode and _d_requires_grad or not {name(library.FOREIGN, 'registered')}.isdisjoint(_d_foreign):",
        f"    {dispatch}",
    ]
    written = [tensor for p, shortcut in zip(parameters, shortcuts) if p.kind.mutable for tensor in shortcut.tensors]
    if written:
        lines.append(f"{name(autograd.bump_versions)}(({', '.join(written)},))")
    return lines + _run(operator, module, shortcuts, tensors)


def _run(operator: Operator, module: Module, shortcuts: Sequence[Shortcut], tensors: Sequence[str]) -> list[str]:
    parameters, name = operator.definition.parameters, module.name
    values = [shortcut.value or parameter.name for parameter, shortcut in zip(parameters, shortcuts)]
    call = f"_d_result = _d_kernel({', '.join(['_d_op', *passing(parameters, values)])})"
    switch = name(autograd.set_grad_enabled)
    lines = ["if _d_grad_mode:", *indented(["try:", f"    {switch}(False)", f"    {call}", "finally:"])]
    lines += [f"        {switch}(True)", "else:", f"    {call}"]
    if operator.signature.result.is_plain and not operator.signature.residuals and not any("*" in t for t in tensors):
        fresh = all_of(
            f"{name(type)}(_d_result) is {name(Tensor)}",
            *(f"_d_result is not {tensor}" for tensor in tensors),
            f"_d_result.layout is {name(torch.strided, 'strided')} and not _d_result.requires_grad",
            memory.SOLE_OWNER_TEST.format("_d_result"),
        )
        lines += [f"if {fresh}:", "    return _d_result"]
    given = "".join(f"{parameter.name}, " for parameter in parameters)
    return [*lines, f"return {name(finish)}({name(operator, 'operator')}, _d_method, _d_result, _d_op, ({given}))"]
