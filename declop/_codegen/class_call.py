"""`__call__` and `apply`. When nothing is watching, they go straight to the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import torch

from .._dispatch import fast_path
from .._dispatch.operator import Operator
from .._dispatch.shared_results import ResidualUse
from .._errors import ArgumentError
from .._fields import required_fields
from .._read.definition import Parameter, Style
from .._torch import guards
from .._types.kind import all_of
from . import accept_outputs, direct_call
from .dispatcher_call import generate_dispatched
from .init import generate_init
from .node_inputs import NodeInputs, can_generate_nodes, is_one_tensor
from .source import Module, indented, passing
from .variables import Variable, slots_in

_RECORD = """
    if $needs_autograd:
        if $cannot_record:
            $dispatch
        return $call_node
"""

_WITHOUT_DEFAULT_DEVICE = """
    if not $is_traced and _d_function_mode() and (_d_mode := $pop_default_device()):
        try:
            return _d_op($arguments)
        finally:
            $push_function_mode(_d_mode)
"""


def generate_call(operator: Operator, module: Module, name: str, is_direct: bool) -> Any:
    if "_d_dispatched" not in module.globals:
        module.globals["_d_dispatched"] = operator.python_call or generate_dispatched(operator, module)
    parameters = operator.definition.parameters
    dispatch = f"return _d_dispatched({', '.join(['_d_op', *(parameter.name for parameter in parameters)])})"
    body = _direct(operator, module, dispatch) if is_direct and fast_path.may_skip_dispatcher(operator) else [dispatch]
    if name == "apply":
        return _generate_apply(operator, module, [f"_d_op = {_default_instance(operator, module)}", *body])
    return module.define(name, [f"def {name}({module.header(parameters, '_d_op')}):", *indented(body)])


def _generate_apply(operator: Operator, module: Module, body: list[str]) -> Any:
    """A Function's `apply` takes its settings too. This one has a parameter for each field, only to refuse it."""
    parameters = operator.definition.parameters
    header, styles = f"def apply({module.header(parameters)}):", {parameter.style for parameter in parameters}
    taken = {parameter.name for parameter in parameters}
    fields = [
        Parameter(field.alias, read.kind, default=...)
        for field, read in zip(attrs.fields(operator.cls), operator.definition.fields)
        if field.init and field.alias not in taken
    ]
    if not fields or styles & {Style.VAR_POSITIONAL, Style.VAR_KEYWORD}:
        return module.define("apply", [header, *indented(body)])
    count = sum(not parameter.by_keyword for parameter in parameters)
    given = ", ".join(f"{field.name}={field.name}" for field in fields)
    refusal = [
        f"if {' or '.join(f'{field.name} is not ...' for field in fields)}:",
        f"    {module.name(_refuse_fields)}({operator.title!r}, {[p.name for p in parameters[:count]]!r}, {given})",
    ]
    without_fields = module.define("apply", [header, "    ..."])
    wider = module.header([*parameters[:count], *fields, *parameters[count:]])
    apply = module.define("apply", [f"def apply({wider}):", *indented(refusal + body)])
    apply.__wrapped__ = without_fields  # torch.fx makes an input of each parameter that it finds in the code
    return apply


def _refuse_fields(title: str, arguments: list[str], /, **fields: object) -> NoReturn:
    given = [name for name, value in fields.items() if value is not ...]
    raise ArgumentError(
        f"{title}.apply takes only the arguments of forward, but got a value for the field {' and '.join(given)}.\n"
        f"Make an instance, and call that: {title}({'=..., '.join(given)}=...)({', '.join(arguments)})."
    )


def _direct(operator: Operator, module: Module, dispatch: str) -> list[str]:
    definition, name, parameters = operator.definition, module.name, operator.definition.parameters
    found = [parameter.kind.shortcut(parameter.name, name) for parameter in parameters]
    shortcuts = [shortcut for shortcut in found if shortcut is not None]
    guarded = [tensor for shortcut in shortcuts for tensor in shortcut.tensors]
    if not guarded or len(shortcuts) < len(found):
        return [dispatch]

    numbers = [(p.name, p.default, p.kind.columns) for p in parameters]
    numbers += [(f"_d_op.{field.name}", field.default, field.kind.columns) for field in definition.fields]
    tests = all_of(*(shortcut.test for shortcut in shortcuts), *direct_call.signs_of_zeros(numbers, module))
    is_traced = f"{name(torch.compiler.is_dynamo_compiling)}()"
    again = module.fill(
        _WITHOUT_DEFAULT_DEVICE,
        is_traced=is_traced,
        pop_default_device=guards.pop_default_device,
        arguments=", ".join(passing(parameters)),
        push_function_mode=name(guards.push_function_mode, "push_function_mode"),
    )
    lines = direct_call.looking_up(operator, module, is_traced, tests, guarded, dispatch, again)
    if definition.options.autocast:
        lines += ["if _d_casts:", f"    {_casting(operator, module) or dispatch}"]

    values = [shortcut.value or parameter.name for parameter, shortcut in zip(parameters, shortcuts)]
    if not definition.options.recompute:
        from . import run_once

        lines += run_once.lines(operator, module, values, guarded)
    in_order = sorted(zip(parameters, shortcuts), key=lambda pair: pair[0].kind.holds_scratch)
    written = [tensor for p, shortcut in in_order if p.kind.mutable for tensor in shortcut.tensors]
    no_needs = name(operator.signature.read_needs(()), "no_needs") if definition.forward.takes_needs else ""
    lines += direct_call.running(
        operator, module, values, no_needs, written, _record(operator, module, values, dispatch), dispatch
    )
    slowly = accept_outputs.finishing(operator, module, [p.name for p in parameters], ResidualUse.NOBODY)
    lines += accept_outputs.accepting(operator, module, written, slowly, viewed=accept_outputs.viewable(operator))
    return [*lines, "return _d_result.result" if definition.residuals else "return _d_result"]


def _record(operator: Operator, module: Module, values: Sequence[str], dispatch: str) -> list[str]:
    if not can_generate_nodes(operator):
        return ["if _d_requires_grad:", f"    {dispatch}"]
    parameters = operator.definition.parameters
    given = [slots_in(p.kind, p.name, module.name) if p.kind.holds_tensors else [v] for p, v in zip(parameters, values)]
    slots = [Variable(*pair) for p, own in zip(parameters, given) for pair in zip(own, p.kind.columns)]
    cannot_record, call_node = NodeInputs(operator).call(given, module.name)
    test = direct_call.needs_autograd(slots, module)
    return module.fill(
        _RECORD, needs_autograd=test, cannot_record=cannot_record, dispatch=dispatch, call_node=call_node
    )


def _casting(operator: Operator, module: Module) -> str | None:
    """A line that applies the autocast policy, where each argument that holds a tensor is one."""
    from .._dispatch import autocast

    given = [p for p in operator.definition.parameters if p.kind.holds_tensors]
    if not all(is_one_tensor(p.kind) for p in given):
        return None
    slots = f"[{', '.join(p.name for p in given)}]"
    read = [index for index, parameter in enumerate(given) if not parameter.kind.mutable]
    policy = module.name(operator.definition.options.autocast, "policy")
    return f"{slots} = {module.name(autocast.cast_slots)}({policy}, {slots}, {tuple(read)})"


def _default_instance(operator: Operator, module: Module) -> str:
    fields = attrs.fields(operator.cls)
    if required := required_fields(operator.cls):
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
