"""The call that goes through the dispatcher. It is also what Dynamo and torch.fx trace."""

from __future__ import annotations

from typing import Any

from torch.fx import Proxy

from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._lower.signature import Binding, Signature
from .._read.definition import Style
from .._torch import tracing
from .._types.kind import Arity, Kind, Mismatch
from .._types.results import Packing
from .._types.unions import Union
from .source import Module, argument, indented


def flatten(binding: Binding, value: object) -> list[Any]:
    if not isinstance(value, Proxy):
        try:
            return binding.parameter.kind.flatten(value)
        except Mismatch as error:
            problem = error.args[0]
        raise ArgumentError(f"{binding.title}: {problem}.")  # Not every Dynamo can trace `raise ... from`.
    if binding.parameter.kind.is_own_slot:
        return [value]
    # torch.fx does not know the value, so its graph does the flattening.
    slots: Any = value.tracer.create_proxy("call_function", binding.flatten, (value,), {})
    return [slots[index] for index in range(len(binding.slots))]


def unpack(result: Packing, returns: list[Any], written: list[Any]) -> Any:
    if not (returns and isinstance(returns[0], Proxy)):
        return result.unpack(returns, written)
    if result.kind.is_own_slot and not result.encoded and getattr(result.kind, "container", list) is list:
        return returns[0]
    return returns[0].tracer.create_proxy("call_function", result.unpack, (returns, written), {})


def _looks_at_types(kind: Kind) -> bool:
    """To pick an option. A field that holds a symbolic number would pass for none."""
    return isinstance(kind, Union) and len(kind.options) > 1


def lowering(signature: Signature, module: Module, are_checked: bool = False) -> tuple[list[str], dict[int, str]]:
    """The lines that flatten the arguments and fields, and an expression for each slot."""
    name = module.name
    lines: list[str] = []
    values: dict[int, str] = {}
    for binding in signature.arguments + signature.fields:
        parameter, is_field = binding.parameter, any(binding is field for field in signature.fields)
        source = f"_d_op.{parameter.name}" if is_field else parameter.name
        quick = parameter.kind.inline(source, name)
        slowly = f"{name(flatten)}({name(binding, parameter.name)}, {source})"
        if quick is not None and quick.slots == (source,):
            values[binding.slots[0]] = source
            if not (is_field or are_checked):  # a field was checked when the instance was made
                lines += [f"if not ({quick.test}):", f"    [{source}] = {slowly}"]
            continue
        if quick is not None and is_field and not any(map(_looks_at_types, parameter.kind.walk())):
            values.update(zip(binding.slots, quick.slots))
            continue
        slots = [f"_d_slot{index}" for index in binding.slots]
        values.update(zip(binding.slots, slots))
        assign = f"[{', '.join(slots)}] = {slowly}"
        if quick is not None and slots:
            lines += [
                f"if {quick.test}:",
                *indented(map("{} = {}".format, slots, quick.slots)),
                "else:",
                f"    {assign}",
            ]
        else:
            lines.append(assign)
    return lines, values


def _call(operator: Operator, module: Module, values: dict[int, str]) -> str:
    signature, overload = operator.signature, module.name(operator.overload, "overload")
    arguments = [
        argument(slot.name, Style.KEYWORD_ONLY, values[index]) if slot.keyword else values.get(index, "[]")
        for index, slot in enumerate(signature.slots)
        if index in values or not slot.keyword
    ]
    if len(signature.returns) == 1 and not (signature.returns[0].is_tensor or signature.returned_arguments):
        return f"{module.name(tracing.call_for_number)}({', '.join([overload, *arguments])})"
    if any(slot.column.is_python_only_subclass for slot in signature.slots):
        return f"{module.name(tracing.call_with_subclasses)}({', '.join([overload, *arguments])})"
    return f"{overload}({', '.join(arguments)})"


def _returning(signature: Signature, call: str, values: dict[int, str], module: Module) -> list[str]:
    result, name = signature.result, module.name
    count = len(signature.returns) + len(signature.returned_arguments)
    if result.is_plain and count == 1:
        return [f"return {call}"]
    positions = [index for index in range(count) if index not in dict(signature.returned_arguments)][
        : len(result.columns)
    ]
    returns = ["_d_returns" if count == 1 else f"_d_returns[{index}]" for index in positions]
    written = [values[index] for index in signature.mutable[: len(result.aliases)]]
    lines = [f"_d_returns = {call}"]
    slowly = f"return {name(unpack)}({name(result, 'result')}, [{', '.join(returns)}], [{', '.join(written)}])"
    if not all(column.is_tensor for column in result.kind.columns):
        return [*lines, slowly]
    if any(column.arity is not Arity.ONE for column in result.kind.columns):
        lines += [f"if {name(isinstance)}(_d_returns, {name(Proxy)}):", f"    {slowly}"]
    return [*lines, f"return {result.kind.rebuilding(result.slots(returns, written), name)}"]


def generate_dispatched(operator: Operator, module: Module) -> Any:
    signature = operator.signature
    body, values = lowering(signature, module)
    body += _returning(signature, _call(operator, module, values), values, module)
    names = ", ".join(["_d_op", *(parameter.name for parameter in operator.definition.parameters)])
    return module.define("_d_dispatched", [f"def _d_dispatched({names}):", *indented(body)])
