"""What stands between a call and a kernel that is not called as it is written.

`wrap` is the one place that decides this. What it returns takes the parameters of `forward` and returns its result, so
the general rules, generated code and the checker all call it as they would any kernel.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .._errors import ArgumentError, DefinitionError
from .._markers import WithResiduals
from .._read.definition import BackwardKernel, Definition, Function, Kernel, Method, Rule, Source, Style
from .._types import tree
from .._types.leaves import Nothing
from . import aliasing, declarations, result_buffers
from .operator import Operator, cached_per_operator


def wrap_all(operator: Operator, kernels: Iterable[Kernel]) -> dict[Method, Function]:
    wrapped = {kernel.method: wrap(operator, kernel) for kernel in kernels}
    return {method: function for method, function in wrapped.items() if function is not method.function}


def wrap(operator: Operator, kernel: Kernel) -> Function:
    function = for_contiguous_arguments(operator, kernel)
    if not kernel.declared.contiguous:
        return function
    if any(column.is_view for column in operator.signature.returns):
        problem = f"{operator.title}.{kernel.method.name} ({kernel.method.place}) returns a View"
        raise DefinitionError(f"{problem}, which would be a view of a copy.\nRemove contiguous=True.")
    uses = [_Use(p.name, p.style, p.kind.holds_tensors, p.kind.mutable) for p in operator.definition.parameters]
    return _making_contiguous(f"{operator.title}.{kernel.method.name}", function, uses)


def for_contiguous_arguments(operator: Operator, kernel: Kernel) -> Function:
    """`wrap` without its outermost layer, for generated code that has seen that no copy is needed."""
    function = kernel.method.function
    if kernel.declared.numpy:
        _check_numpy(operator, kernel.method)
    if _runs_on_arrays(kernel):
        from . import numpy_kernels

        function = numpy_kernels.wrap(operator, kernel)
    if kernel.method.takes_out:
        _check_out(operator.definition, kernel.method)
        function = result_buffers.filling(operator, kernel, function)
    return function


def _runs_on_arrays(kernel: Kernel | BackwardKernel) -> bool:
    """Without NumPy, such a kernel is never chosen."""
    return kernel.declared.numpy and declarations.is_installed("numpy")


def _check_numpy(operator: Operator, method: Method) -> None:
    definition, remedy = operator.definition, "Remove numpy=True, and convert in the kernel"
    if definition.options.effects and definition.has_body and definition.fake is None and operator.signature.returns:
        problem, remedy = "finding its dtypes from forward would repeat the effects", "Write `fake`"
    elif operator.python_call is not None:
        problem = "the function that a higher-order op is given works on tensors"
    elif any(column.is_view for column in operator.signature.returns):
        problem = "the op returns a View, which only torch can take of a tensor"
    else:
        return
    where = f"{operator.title}.{method.name} ({method.place})"
    raise DefinitionError(f"{where} has numpy=True, but {problem}.\n{remedy}.")


def _check_out(definition: Definition, method: Method) -> None:
    remedy = f"Remove `out`, and let {method.name} return the result"
    if not result_buffers.can_be_filled(definition.result, *filter(None, [definition.residuals])):
        problem = "only a result that is made of new tensors can be filled"
    elif definition.options.effects and definition.fake is None:
        problem, remedy = "finding its shapes from forward would repeat the effects", "Write `fake`"
    elif definition.forward.takes_needs and not method.takes_needs:
        problem, remedy = "what the result holds may depend on `needs`", f"Give {method.name} that parameter too"
    else:
        return
    raise DefinitionError(f"{definition.title}.{method.name} ({method.place}) takes `out`, but {problem}.\n{remedy}.")


def needs_copy(tensor: Tensor) -> bool:
    """Whether it is a dense tensor that is not contiguous."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_contiguous())


def contiguous(value: object) -> Any:
    if not (isinstance(value, Tensor) and needs_copy(value)):
        return value
    copy = value.contiguous()
    # A kernel may ask `x.requires_grad`, and a copy that is made with autograd off would deny it.
    return copy.requires_grad_() if value.requires_grad and not copy.requires_grad else copy


@cached_per_operator
def wrap_backward(operator: Operator, kernel: BackwardKernel) -> Rule:
    """The rule to call for a backward kernel. What that overwrites is its own, so nothing is copied back."""
    rule, definition = backward_for_contiguous_arguments(operator, kernel), operator.definition
    if not kernel.declared.contiguous:
        return rule
    uses = [] if isinstance(definition.result, Nothing) else [_Use("", Style.POSITIONAL_ONLY, True, False)]
    for want in rule.parameters:
        holds_tensors = want.source is not Source.ARGUMENT or definition.parameters[want.argument].kind.holds_tensors
        uses.append(_Use(want.name, want.style, holds_tensors, False))
    return attrs.evolve(rule, function=_making_contiguous(f"{operator.title}.{rule.name}", rule.function, uses))


def backward_for_contiguous_arguments(operator: Operator, kernel: BackwardKernel) -> Rule:
    """`wrap_backward` without its outermost layer."""
    if not _runs_on_arrays(kernel):
        return kernel.method
    from . import numpy_kernels

    return attrs.evolve(kernel.method, function=numpy_kernels.wrap_backward(operator, kernel.method))


class _Use(NamedTuple):
    """How a kernel uses one of its parameters."""

    name: str
    style: Style
    holds_tensors: bool
    is_written: bool


def _making_contiguous(title: str, function: Function, uses: Sequence[_Use]) -> Function:
    positional = [use for use in uses if use.style <= Style.VAR_POSITIONAL]
    by_name = {use.name: use for use in uses if use.style is Style.KEYWORD_ONLY}
    others = next((use for use in uses if use.style is Style.VAR_KEYWORD), None)
    writes = any(use.is_written for use in uses)

    @functools.wraps(function)
    def run(op: object, /, *args: object, **kwargs: object) -> Any:
        copies: dict[int, Any] = {}  # by the id of the original, so that a tensor which comes twice stays one
        met: list[tuple[_Use, Tensor]] = []

        def replace(use: _Use, leaf: Any) -> object:
            if id(leaf) not in copies:
                copies[id(leaf)] = contiguous(leaf)
            if writes and isinstance(leaf, Tensor):
                met.append((use, leaf))
            return copies[id(leaf)]

        def convert(use: _Use | None, value: object) -> object:
            if use is None or not use.holds_tensors:
                return value
            return tree.map_leaves(functools.partial(replace, use), value)

        def convert_all() -> tuple[list[object], dict[str, object]]:
            given = [convert(positional[min(at, len(positional) - 1)], value) for at, value in enumerate(args)]
            return given, {name: convert(by_name.get(name, others), kwargs[name]) for name in kwargs}

        given, keywords = convert_all()
        if len(met) > 1 and _join_copies(title, met, copies):
            given, keywords = convert_all()
        result = function(op, *given, **keywords)
        written = {id(t): t for use, t in met if use.is_written and copies[id(t)] is not t}
        originals: dict[int, list[Tensor]] = {}  # by the id of the copy
        for key, original in written.items():
            original.copy_(copies[key])
            originals.setdefault(id(copies[key]), []).append(original)
        return _with_originals(result, originals) if written else result

    return run


def _join_copies(title: str, met: Sequence[tuple[_Use, Tensor]], copies: dict[int, Any]) -> bool:
    """A write to one tensor must show in another that overlaps it. So equal views share a copy, and others are refused.

    Returns whether `copies` has changed.
    """
    if not aliasing.find_overlap([tensor for _, tensor in met], [use.is_written for use, _ in met]):
        return False
    has_changed = False
    for (use, one), (other_use, other) in itertools.combinations(met, 2):
        is_copied = copies[id(one)] is not one or copies[id(other)] is not other
        if one is other or not (
            is_copied and (use.is_written or other_use.is_written) and aliasing.overlap(one, other)
        ):
            continue
        first, second = ((t.dtype, t.storage_offset(), t.shape, t.stride()) for t in (one, other))
        if first != second:
            raise ArgumentError(
                f"{title} has contiguous=True, so it would get a copy, and not see that {use.name} and "
                f"{other_use.name} overlap in memory, though it writes to one of them.\n"
                "Pass tensors that do not overlap, or contiguous ones."
            )
        copies[id(other)], has_changed = copies[id(one)], True
    return has_changed


def _with_originals(result: object, originals: dict[int, list[Tensor]]) -> object:
    """A `Mut` tensor in the result is the caller's own, and not the copy. Those that share a copy come in order."""
    if isinstance(result, WithResiduals):
        return WithResiduals(_with_originals(result.result, originals), result.residuals)

    def original(leaf: object) -> object:
        remaining = originals.get(id(leaf))
        if remaining is None:
            return leaf
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    return tree.map_leaves(original, result)
