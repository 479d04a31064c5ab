"""What stands between a call and a kernel that is not called as it is written.

`wrap` is the one place that decides this. What it returns takes the parameters of `forward` and returns its result, so
the general rules, generated code and the checker all call it as they would any kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._markers import WithResiduals
from .._read.definition import Function, Kernel, Method, Style
from .._types import tree
from .operator import Operator


def wrap_all(operator: Operator, kernels: Iterable[Kernel]) -> dict[Method, Function]:
    wrapped = {kernel.method: wrap(operator, kernel) for kernel in kernels}
    return {method: function for method, function in wrapped.items() if function is not method.function}


def wrap(operator: Operator, kernel: Kernel) -> Function:
    function = for_contiguous_arguments(operator, kernel)
    return _making_contiguous(operator, function) if kernel.declared.contiguous else function


def for_contiguous_arguments(operator: Operator, kernel: Kernel) -> Function:
    """`wrap` without its outermost layer, for generated code that has seen that no copy is needed."""
    return kernel.method.function


def contiguous(value: object) -> Any:
    """The value itself, unless it is a dense tensor that is not contiguous."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested or value.is_contiguous():
        return value
    copy = value.contiguous()
    # A kernel may ask `x.requires_grad`, and a copy that is made with autograd off would deny it.
    return copy.requires_grad_() if value.requires_grad and not copy.requires_grad else copy


def _making_contiguous(operator: Operator, function: Function) -> Function:
    parameters = operator.definition.parameters
    positional = [parameter for parameter in parameters if not parameter.by_keyword]
    by_name = {parameter.name: parameter for parameter in parameters if parameter.style is Style.KEYWORD_ONLY}
    others = next((parameter for parameter in parameters if parameter.style is Style.VAR_KEYWORD), None)

    @functools.wraps(function)
    def run(op: object, /, *args: object, **kwargs: object) -> Any:
        copies: dict[int, Any] = {}  # by the id of the original, so that a tensor which comes twice stays one
        written: dict[int, Tensor] = {}  # by the id of the copy

        def replace(is_mutable: bool, leaf: Any) -> object:
            if id(leaf) not in copies:
                copies[id(leaf)] = contiguous(leaf)
            if is_mutable and copies[id(leaf)] is not leaf:
                written[id(copies[id(leaf)])] = leaf
            return copies[id(leaf)]

        def convert(parameter: Any, value: object) -> object:
            if parameter is None or not parameter.kind.holds_tensors:
                return value
            return tree.map_leaves(functools.partial(replace, parameter.kind.mutable), value)

        given = [convert(positional[min(at, len(positional) - 1)], value) for at, value in enumerate(args)]
        result = function(op, *given, **{name: convert(by_name.get(name, others), kwargs[name]) for name in kwargs})
        for original in written.values():
            original.copy_(copies[id(original)])
        return _with_originals(result, written) if written else result

    return run


def _with_originals(result: object, written: dict[int, Tensor]) -> object:
    """A `Mut` tensor in the result is the caller's own, and not the copy."""
    if isinstance(result, WithResiduals):
        return WithResiduals(_with_originals(result.result, written), result.residuals)
    return tree.map_leaves(lambda leaf: written.get(id(leaf), leaf), result)
