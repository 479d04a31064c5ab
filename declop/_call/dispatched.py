"""The call that goes through the dispatcher. It is also what Dynamo and torch.fx trace."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._rules.operator import Operator
from .source import Module, indented, keyword_argument


def generate_dispatched(operator: Operator, module: Module) -> Any:
    signature, name = operator.signature, module.name
    values: dict[int, str] = {}
    body = []
    for binding in signature.arguments + signature.fields:
        parameter, exact = binding.parameter, binding.parameter.kind.exact
        is_field = binding in signature.fields
        source = f"_d_op.{parameter.name}" if is_field else parameter.name
        if exact is not None:
            values[binding.slots[0]] = source
            if not is_field:  # a field was checked when the instance was made
                test = f"{name(type)}({source}) is not {name(exact)}"
                test = f"not {name(isinstance)}({source}, {name(Tensor)})" if exact is Tensor else test
                body += [f"if {test}:", f"    ({source},) = {name(binding, parameter.name)}.flatten({source})"]
            continue
        slots = [f"_d_slot_{signature.slots[index].name}" for index in binding.slots]
        values.update(zip(binding.slots, slots))
        body.append(f"[{', '.join(slots)}] = {name(binding, parameter.name)}.flatten({source})")

    arguments = [
        keyword_argument(slot.name, values[index]) if slot.keyword else values.get(index, "[]")
        for index, slot in enumerate(signature.slots)
        if index in values or not slot.keyword
    ]
    call = f"{name(operator.overload, 'overload')}({', '.join(arguments)})"
    result, count = signature.result, len(signature.returns)
    if result.is_plain and count == 1 and not signature.echoed:
        body.append(f"return {call}")
    else:
        positions = [index for index in range(count + len(signature.echoed)) if index not in dict(signature.echoed)]
        alone = count + len(signature.echoed) == 1
        returns = ["_d_returns" if alone else f"_d_returns[{index}]" for index in positions[: len(result.columns)]]
        written = [values[index] for index in signature.mutable[: len(result.aliases)]]
        unpack = f"{name(result, 'result')}.unpack([{', '.join(returns)}], [{', '.join(written)}])"
        body += [f"_d_returns = {call}", f"return {returns[0] if result.is_plain else unpack}"]
    names = ", ".join(["_d_op", *(parameter.name for parameter in operator.definition.parameters)])
    return module.define("_d_dispatched", [f"def _d_dispatched({names}):", *indented(body)])
