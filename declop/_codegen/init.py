"""`__init__`. It does what attrs' own does, in a way that Dynamo can trace, and gives each field its declared type."""

from __future__ import annotations

from typing import Any

import attrs

from .._dispatch.operator import Operator
from .source import Module, indented


def _call(function: Any, module: Module, field: Any, value: str) -> str:
    if isinstance(function, attrs.Converter):
        wrapper: Any = function
        extra = ["_d_op"] * wrapper.takes_self + [module.name(field, f"{field.name}_field")] * wrapper.takes_field
        return f"{module.name(wrapper.converter)}({', '.join([value, *extra])})"
    return f"{module.name(function)}({value})"


def generate_init(operator: Operator, module: Module) -> Any:
    cls, name = operator.cls, module.name
    parameters, body, checks = [], [], []
    if hasattr(cls, "__attrs_pre_init__"):
        body.append("_d_op.__attrs_pre_init__()")
    for field, binding in zip(attrs.fields(cls), operator.signature.fields):
        local, default = field.alias, field.default
        if default is attrs.NOTHING and not field.init:
            continue
        given = "" if default is attrs.NOTHING else name(default, f"{field.name}_default")
        if field.init:
            parameters.append(f"{local}={given}" if given else local)
        else:
            body.append(f"{local} = {given}")
        if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
            body += [
                f"if {local} is {given}:",
                f"    {local} = {name(default.factory)}({'_d_op' * default.takes_self})",
            ]
        if field.converter is not None:
            body.append(f"{local} = {_call(field.converter, module, field, local)}")
        exact, normalise = binding.parameter.kind.exact, f"{local} = {name(binding, field.name)}.normalise({local})"
        body += [f"if {name(type)}({local}) is not {name(exact)}:", "    " + normalise] if exact else [normalise]
        body.append(f"{name(object)}.__setattr__(_d_op, {field.name!r}, {local})")
        if field.validator is not None:
            checks.append(f"{name(field.validator, 'validate')}(_d_op, {name(field, field.name + '_field')}, {local})")
    body += checks
    if hasattr(cls, "__attrs_post_init__"):
        body.append("_d_op.__attrs_post_init__()")
    header = ", ".join(["_d_op", *["*"] * bool(parameters), *parameters])
    return module.define("__init__", [f"def __init__({header}):", *indented(body or ["pass"])])
