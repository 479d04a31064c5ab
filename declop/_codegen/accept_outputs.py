"""A quick test, as source, for a result that needs nothing done to it. All others go to the general rules.

A result must have its declared types, and share no memory with an argument. Comparing storages would be slow, so the
test asks instead whether the tensor is the only user of its storage, and this frame the only one that refers to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import kernels, shared_results
from .._dispatch.operator import Operator
from .._dispatch.shared_results import ResidualUse
from .._errors import ContractError
from .._lower.signature import Flat
from .._markers import WithResiduals
from .._torch import autograd, memory, writes
from .._types.collections import Items
from .._types.kind import Kind, all_of, tupled
from .._types.leaves import Nothing
from .._types.records import Object, Tuple
from .._types.unions import Union
from .source import Module
from .variables import Variable

_ACCEPT = """
    _d_may_retry = True
    while True:
        try:
            if $test:
                break
        except $NotImplementedError:
            pass  # no storage
        $retry
        $otherwise
        break
"""

# Kernels often end with a reshape of a temporary. Without the view, that is a tensor of its own.
_RETRY = """
    if _d_may_retry and $has_types:
        _d_result, _d_may_retry = $without_views, False
        continue
"""

_ACCEPT_VIEW = """
    if $is_argument:
        _d_result = _d_result.view_as(_d_result)
    elif not ($is_view):
        $otherwise
"""


def checked(
    operator: Operator, backend: str, value: object, flat: Flat, use: ResidualUse = ResidualUse.UNKNOWN
) -> Flat:
    """What the dispatcher's kernel does with a result."""
    pack = operator.signature.pack
    try:
        returns: Flat | None = pack(value, flat, "forward")
    except ContractError:
        returns = None
    if returns is None:  # only an error is worth finding out which kernel it was
        returns = pack(value, flat, (kernels.choose(operator, backend, flat) or operator.definition.forward).name)
    with autograd.modes(False, False):
        return shared_results.as_promised(operator, returns, flat, use)


def finish(
    operator: Operator, backend: str, value: object, op: object, values: Sequence[object], use: ResidualUse
) -> Any:
    """For a result that fails the quick test: the same value, made as the dispatcher's kernel would make it."""
    signature = operator.signature
    flat = signature.flatten(op, values)
    returns = checked(operator, backend, value, flat, use)
    result = signature.unpack(returns, flat)
    return WithResiduals(result, signature.unpack_residuals(returns)) if signature.residuals else result


def _fresh(source: str, module: Module, may_require_grad: bool = False) -> str:
    """A plain tensor that nothing else refers to, and whose memory nothing else uses."""
    lone = memory.LONE_LOCAL if source.isidentifier() else memory.LONE_MEMBER
    is_plain = f"{module.name(type)}({source}) is {module.name(Tensor)}"
    no_grad = "" if may_require_grad else f"not {source}.requires_grad"
    return all_of(is_plain, f"_d_references({source}) == {lone}", no_grad, memory.SOLE_OWNER_TEST.format(source))


def _without_view(tensor: Tensor) -> Tensor:
    is_plain_view = type(tensor) is Tensor and memory.is_view(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return tensor.detach() if is_plain_view else tensor


def _test(kind: Kind, source: str, module: Module, written: Iterator[str]) -> str | None:
    name = module.name
    if kind.exact is Tensor:
        if not kind.mutable:
            return _fresh(source, module)
        argument = next(written, "*")
        return None if "*" in argument else f"{source} is {argument}"
    if isinstance(kind, Tuple | Object):
        shape, sources = kind.sources(source, name)
        tests = [_test(member, inner, module, written) for member, inner in zip(kind.members, sources)]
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


def _unviewing(kind: Kind, source: str, module: Module) -> tuple[str, str] | None:
    """A test for the type of a value, and source for that value with no view in it."""
    inline, name = kind.inline(source, module.name), module.name
    if inline is None:
        return None
    slots = [
        Variable(slot, column).each(name(_without_view) + "({})") if column.is_tensor and not column.mutable else slot
        for slot, column in zip(inline.slots, kind.columns)
    ]
    return inline.test, kind.rebuilding(slots, name)


def viewable(operator: Operator) -> list[str]:
    """The names of the arguments of which a quick test can accept a view, as the whole result."""
    definition = operator.definition
    if definition.mutates or definition.residuals or not operator.signature.result.is_plain:
        return []
    if not (operator.signature.views and definition.result.differentiable):
        return []
    return [p.name for p in definition.parameters if p.kind.exact is Tensor and p.kind.differentiable]


def _accepting_view(module: Module, viewed: Sequence[str], otherwise: str) -> list[str]:
    is_argument = " or ".join(f"_d_result is {argument}" for argument in viewed)
    has_base = " or ".join(writes.SAME_BASE_TEST.format("_d_result", argument) for argument in viewed)
    is_tensor = f"{module.name(type)}(_d_result) is {module.name(Tensor)}"
    return module.fill(
        _ACCEPT_VIEW, is_argument=is_argument, is_view=f"{is_tensor} and ({has_base})", otherwise=otherwise
    )


def accepting(
    operator: Operator,
    module: Module,
    written: Sequence[str],
    otherwise: str,
    is_recorded: bool = False,
    viewed: Sequence[str] = (),
) -> list[str]:
    """Lines that run `otherwise`, unless `_d_result` needs nothing done to it.

    `written` are the sources of the `Mut` tensors, and `viewed` is from `viewable`.
    """
    if operator.signature.views:
        if not viewed:
            return [otherwise]
        lines = _accepting_view(module, viewed, otherwise)
        if not is_recorded:
            arguments = ", ".join([module.name(operator, "operator"), "_d_result", *viewed])
            lines.append(f"{module.name(shared_results.prepare_for_writes)}({arguments})")
        return lines
    definition, name = operator.definition, module.name
    module.globals |= memory.NAMES
    kinds = {"_d_result": definition.result}
    if definition.residuals is not None:
        kinds = {"_d_result.result": definition.result, "_d_result.residuals": definition.residuals}
    outer = f"{name(type)}(_d_result) is {name(WithResiduals)}" if definition.residuals else ""
    remaining = iter(written)
    tests = [_test(kind, source, module, remaining) for source, kind in kinds.items()]
    if is_recorded and operator.signature.result.is_plain and definition.result.differentiable and not outer:
        tests = [_fresh("_d_result", module, may_require_grad=True)]  # the node replaces whatever history it has
    if None in tests:
        return [otherwise]
    test = all_of(outer, *filter(None, tests))
    if not any(column.is_tensor for column in operator.signature.returns):
        return [f"if not ({test}):", f"    {otherwise}"]
    retry = []
    found = [again for source, kind in kinds.items() if (again := _unviewing(kind, source, module))]
    if len(found) == len(kinds):
        value = f"{name(WithResiduals)}({found[0][1]}, {found[1][1]})" if outer else found[0][1]
        retry = module.fill(_RETRY, has_types=all_of(outer, *(fits for fits, _ in found)), without_views=value)
    return module.fill(_ACCEPT, test=test, retry=retry, otherwise=otherwise)


def finishing(
    operator: Operator, module: Module, values: Sequence[str], use: ResidualUse, backend: str = "_d_backend"
) -> str:
    """A line that applies `finish`, given the source of each argument."""
    arguments = (
        f"{module.name(operator, 'operator')}, {backend}, _d_result, _d_op, {tupled(values)}, {module.name(use, 'use')}"
    )
    return f"_d_result = {module.name(finish)}({arguments})"
