"""Generating an op class's `__init__`.

It does what the `__init__` of attrs does, and also converts each field to its declared type. attrs' own cannot be
used, because Dynamo must be able to trace the construction of an op inside a compiled function.
"""

from __future__ import annotations

from typing import Any, NoReturn

import attrs

from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._fields import required_fields
from .._types import lazy_annotations
from .source import Module, indented


def _converter_call(field: Any, module: Module) -> str:
    converter, arguments = field.converter, [field.alias]
    if not isinstance(converter, attrs.Converter):
        return f"{module.name(converter)}({field.alias})"
    if field.converter.takes_self:
        arguments.append("_d_op")
    if field.converter.takes_field:
        arguments.append(module.name(field, f"{field.name}_field"))
    return f"{module.name(field.converter.converter)}({', '.join(arguments)})"


def generate_init(operator: Operator, module: Module) -> Any:
    cls, name = operator.cls, module.name
    parameters, body, checks = [], [], []
    if pre_init := getattr(cls, "__attrs_pre_init__", None):
        takes_fields = len(lazy_annotations.signature(pre_init).parameters) > 1
        keywords = [f"{field.alias}={field.alias}" for field in attrs.fields(cls) if field.init and takes_fields]
        body.append(f"_d_op.__attrs_pre_init__({', '.join(keywords)})")
    for field, binding in zip(attrs.fields(cls), operator.signature.fields):
        local, default = field.alias, field.default
        if default is attrs.NOTHING and not field.init:
            continue
        has_factory = isinstance(default, attrs.Factory)  # type: ignore[arg-type]
        given = name(attrs.NOTHING if has_factory else default, f"{field.name}_default")
        if field.init:
            parameters.append(f"{local}={given}")
        else:
            body.append(f"{local} = {given}")
        if has_factory:
            owner = "_d_op" if default.takes_self else ""
            body += [f"if {local} is {given}:", f"    {local} = {name(default.factory)}({owner})"]
        if field.converter is not None:
            body.append(f"{local} = {_converter_call(field, module)}")
        exact, normalise = binding.parameter.kind.exact, f"{local} = {name(binding, field.name)}.normalise({local})"
        body += [f"if {name(type)}({local}) is not {name(exact)}:", "    " + normalise] if exact else [normalise]
        body.append(f"{name(object)}.__setattr__(_d_op, {field.name!r}, {local})")
        if field.validator is not None:
            checks.append(f"{name(field.validator, 'validate')}(_d_op, {name(field, field.name + '_field')}, {local})")
    if checks:
        body += [f"if not {name(attrs.validators.get_disabled)}():", *indented(checks)]
    if hasattr(cls, "__attrs_post_init__"):
        body.append("_d_op.__attrs_post_init__()")
    # Python's own error for a missing field would come first, and hide the one about a call of the class.
    required = required_fields(cls)
    is_wrong = " or ".join(["_d_arguments", *(f"{local} is {name(attrs.NOTHING)}" for local in required)])
    values = ", ".join(f"{local!r}: {local}" for local in required)
    refusal = [f"if {is_wrong}:", f"    {name(_refuse)}({name(cls)}, {name(bool)}(_d_arguments), {{{values}}})"]
    header = ", ".join(["_d_op", "*_d_arguments", *parameters])
    return module.define("__init__", [f"def __init__({header}):", *indented(refusal + body)])


def _refuse(cls: Any, has_arguments: bool, required: dict[str, object]) -> NoReturn:
    title, operator = cls.__name__, cls._declop
    if not has_arguments:
        missing = [name for name, value in required.items() if value is attrs.NOTHING]
        problem = f"{title}() is missing the field {' and '.join(missing)}, which has no default"
        raise ArgumentError(f"{problem}.\nWrite {title}({'=..., '.join(missing)}=...).")
    arguments = ", ".join(parameter.name for parameter in operator.definition.parameters if not parameter.by_keyword)
    fields = ", ".join(f"{field.alias}=..." for field in attrs.fields(cls) if field.init)
    ways = [] if required else [f"{title}.apply({arguments})"]
    if fields:
        ways.append(f"{title}({fields})({arguments})")
    raise ArgumentError(
        f"{title}(...) makes an instance of the op, and takes no positional arguments.\n"
        f"To call the op, write {' or '.join(ways)}."
    )
