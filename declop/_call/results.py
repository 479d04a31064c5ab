"""Accepting what a kernel returns: a quick test, as source, for a result that needs nothing done to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, tensors_in
from .._markers import WithResiduals
from .._rules import aliasing, kernels
from .._rules.operator import Operator
from .._torch import autograd, memory
from .._types.collections import Items
from .._types.kind import Kind, all_of
from .._types.leaves import Nothing
from .._types.records import Tuple
from .._types.unions import Union
from .source import Module, indented


def checked(operator: Operator, backend: str, value: object, flat: Flat) -> Flat:
    """What the dispatcher's kernel does with a result."""
    pack = operator.signature.pack
    try:
        returns: Flat | None = pack(value, flat, "forward")
    except ContractError:
        returns = None
    if returns is None:  # only an error is worth finding out which kernel it was
        returns = pack(value, flat, (kernels.choose_for(operator, backend, flat) or operator.definition.forward).name)
    with autograd.modes(False, False):
        return aliasing.unshared(returns, tensors_in(flat))


def finish(operator: Operator, backend: str, value: object, op: object, values: Sequence[object]) -> Any:
    """For a result that fails the quick test: the same value, made as the dispatcher's kernel would make it."""
    signature = operator.signature
    flat = signature.flatten(op, values)
    returns = checked(operator, backend, value, flat)
    result = signature.unpack(returns, flat)
    return WithResiduals(result, signature.unpack_residuals(returns)) if signature.residuals else result


def _fresh(source: str, module: Module) -> str:
    """A plain tensor that nothing else refers to, and whose memory nothing else uses."""
    lone = memory.LONE_LOCAL if source.isidentifier() else memory.LONE_MEMBER
    return all_of(
        f"{module.name(type)}({source}) is {module.name(Tensor)}",
        f"_d_references({source}) == {lone}",
        f"not {source}.requires_grad",
        memory.SOLE_OWNER_TEST.format(source),
    )


def _test(kind: Kind, source: str, module: Module, written: Iterator[str]) -> str | None:
    name = module.name
    if kind.exact is Tensor:
        if not kind.mutable:
            return _fresh(source, module)
        argument = next(written, "*")
        return None if "*" in argument else f"{source} is {argument}"
    if isinstance(kind, Tuple):
        tests = [_test(member, f"{source}[{index}]", module, written) for index, member in enumerate(kind.members)]
        shape = f"{name(type)}({source}) is {name(kind.cls)} and {name(len)}({source}) == {len(tests)}"
        return None if None in tests else all_of(shape, *filter(None, tests))
    if kind.mutable:
        return None
    if isinstance(kind, Union) and len(kind.members) == 2 and isinstance(kind.members[1], Nothing):
        inner = _test(kind.members[0], source, module, written)
        return inner and f"({source} is None or {inner})"
    if isinstance(kind, Items) and kind.item.exact is Tensor:
        each = f"[{_fresh('_d_items[_d_index]', module)} for _d_index in {name(range)}({name(len)}(_d_items))]"
        if "_d_all_fresh" not in module.globals:
            module.define("_d_all_fresh", ["def _d_all_fresh(_d_items):", f"    return {name(all)}({each})"])
        return f"{name(type)}({source}) is {name(kind.container)} and _d_all_fresh({source})"
    shortcut = None if kind.holds_tensors else kind.shortcut(source, name)
    return shortcut.test if shortcut and shortcut.test and not shortcut.value else None


def accept(operator: Operator, module: Module, written: Sequence[str], accepted: Sequence[str]) -> list[str]:
    """Lines that run `accepted` if `_d_result` needs nothing done to it, and else fall through.

    `written` are the sources of the `Mut` tensors.
    """
    signature, name = operator.signature, module.name
    module.globals |= memory.NAMES
    if signature.residuals is None:
        tests = [_test(signature.result.kind, "_d_result", module, iter(written))]
    else:
        tests = [
            f"{name(type)}(_d_result) is {name(WithResiduals)}",
            _test(signature.result.kind, "_d_result.result", module, iter(written)),
            _test(signature.residuals.kind, "_d_result.residuals", module, iter(())),
        ]
    if None in tests:
        return []
    test = [f"if {all_of(*filter(None, tests))}:", *indented(accepted)]
    lines = test
    if signature.result.is_plain and signature.residuals is None:
        # Kernels often end with a reshape of a temporary. Without the view, that is a tensor of its own.
        view = f"{name(type)}(_d_result) is {name(Tensor)} and {name(memory.is_view)}(_d_result)"
        view += " and not (_d_result.is_conj() or _d_result.is_neg())"
        lines = [*test, f"if {view}:", *indented(["_d_result = _d_result.detach()", *test])]
    return ["try:", *indented(lines), f"except {name(NotImplementedError)}:", "    pass  # a tensor with no storage"]


def finishing(operator: Operator, module: Module, backend: str = "_d_backend") -> str:
    """Source that calls `finish`, where `forward`'s parameters are local names."""
    given = "".join(f"{parameter.name}, " for parameter in operator.definition.parameters)
    return f"{module.name(finish)}({module.name(operator, 'operator')}, {backend}, _d_result, _d_op, ({given}))"
