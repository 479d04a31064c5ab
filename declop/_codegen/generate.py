"""The functions that are generated for an op."""

from __future__ import annotations

from typing import Any, NoReturn

import attrs

from .._dispatch import fast_path
from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._torch import tracing
from .cached_dispatch import Routes
from .class_call import call_body, dispatching
from .dispatcher_call import generate_dispatched
from .init import generate_init
from .source import Module, indented


def _add_routes(operator: Operator, module: Module) -> None:
    if "_d_routes" not in module.globals:
        module.globals["_d_routes"] = Routes(operator, module)


def function(operator: Operator, module: Module, name: str) -> Any:
    """`__init__`, `__call__` or `apply`."""
    made = generate_init(operator, module) if name == "__init__" else _call(operator, module, name)
    made.__qualname__ = f"{operator.cls.__qualname__}.{name}"
    return tracing.skip_dynamo_in_callees(made)


def _call(operator: Operator, module: Module, name: str) -> Any:
    if "_d_dispatched" not in module.globals:
        module.globals["_d_dispatched"] = operator.python_call or generate_dispatched(operator, module)
    body = [dispatching(operator)]
    if fast_path.may_skip_dispatcher(operator):
        _add_routes(operator, module)
        body = call_body(operator, module)
    if name == "apply":
        body.insert(0, f"_d_op = {_default_instance(operator, module)}")
    header = module.header(operator.definition.parameters, *["_d_op"] * (name != "apply"))
    return module.define(name, [f"def {name}({header}):", *indented(body)])


def _default_instance(operator: Operator, module: Module) -> str:
    fields = attrs.fields(operator.cls)
    required = [field.alias for field in fields if field.init and field.default is attrs.NOTHING]
    if required:
        return f"{module.name(_needs_fields)}({operator.title!r}, {required!r})"
    if any(isinstance(field.default, attrs.Factory) for field in fields):  # type: ignore[arg-type]
        return f"{module.name(operator.cls)}()"
    default: object = object.__new__(operator.cls)
    if fields or hasattr(default, "__attrs_post_init__"):
        generate_init(operator, module)(default)  # not by the class's own, which Dynamo may be tracing
    return module.name(default, "default_op")


def _needs_fields(title: str, required: list[str]) -> NoReturn:
    example = ", ".join(f"{name}=..." for name in required)
    raise ArgumentError(
        f"{title}.apply uses the default of every field, but {' and '.join(required)} has none.\n"
        f"Make an instance, and call that: {title}({example})(...)."
    )
