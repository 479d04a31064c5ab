"""The lines that every way past the dispatcher shares: find the cached dispatch, and run its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .._dispatch import first_calls, result_buffers
from .._dispatch.operator import Operator
from .._torch import autograd, guards, library
from .._types.handles import OpaqueKind
from .._types.kind import Column, tupled
from . import cached_dispatch
from .source import Module, any_of, passing
from .variables import Variable, tensors

_LOOK_UP = """
    if $needs_dispatcher:
        $when_watched
        $otherwise
    $collect_tensors
    $fields = $last_used
    if not _d_guard($tensors):
        _d_found = _d_cache.find(_d_guard, $tensors)
        if _d_found is None:
            $otherwise
        $fields = _d_found
    if not $registered.isdisjoint(_d_unless_registered):
        $otherwise
"""

_RUN = """
    if $is_grad_enabled():
        $record
        try:
            $set_grad_enabled(False)
            $call
        finally:
            $set_grad_enabled(True)
    else:
        $call
"""


def looking_up(
    operator: Operator,
    module: Module,
    first: str,
    tests: str,
    guarded: Sequence[str],
    otherwise: str,
    when_watched: Sequence[str] = (),
) -> list[str]:
    """Lines that give the fields of a `CachedDispatch` their names.

    They run `otherwise` if `first` holds, if the arguments fail their `tests`, or if anything watches the call.
    Ahead of that come the lines `when_watched`.
    """
    cache, collect = cached_dispatch.add_cache(operator, module), []
    if any(tensor.startswith("*") for tensor in guarded):
        is_one_list = len(guarded) == 1 and guarded[0][1:].isidentifier()
        collect = [f"_d_tensors = {guarded[0][1:] if is_one_list else tupled(guarded)}"]
        listed = "*_d_tensors"
        last_used = f"_d_last_by_count.get({module.name(len)}(_d_tensors), {module.name(cached_dispatch.MISS, 'miss')})"
    else:
        listed, last_used = ", ".join(guarded), cache.last_used(len(guarded))
    return module.fill(
        _LOOK_UP,
        needs_dispatcher=any_of(first, guards.WATCHED_TEST, tests and f"not ({tests})"),
        when_watched=list(when_watched),
        otherwise=otherwise,
        collect_tensors=collect,
        fields=cached_dispatch.FIELDS,
        last_used=last_used,
        tensors=listed,
        registered=library.FOREIGN,
    )


def signs_of_zeros(values: Iterable[tuple[str, object, Sequence[Column]]], module: Module) -> list[str]:
    """The dispatcher puts the default in place of an equal value, and so 0.0 for -0.0. Such a call is left to it.

    Each value is its source, its default and its columns.
    """
    return [
        f"({source} != 0 or {module.name(math.copysign)}(1.0, {source}) == {math.copysign(1.0, default)})"
        for source, default, columns in values
        if isinstance(default, int | float) and default == 0
        if any(column.base in ("float", "Scalar") for column in columns)
        if not any(column.is_tensor for column in columns)
    ]


def running(
    operator: Operator,
    module: Module,
    values: Sequence[str],
    needs: str,
    written: Sequence[str],
    record: list[str],
    otherwise: str,
) -> list[str]:
    """Lines that run `_d_kernel` with autograd off, into `_d_result`. In grad mode, `record` comes first."""
    if first_calls.of(operator).may_hold_parameters:
        record = [f"if {_looks_for_parameters(operator, module, values)}:", f"    {otherwise}", *record]
    arguments = ["_d_op", needs, *passing(operator.definition.parameters, values)]
    call = [f"_d_result = _d_kernel({', '.join(filter(None, arguments))})"]
    if written:
        call.insert(0, f"{module.name(autograd.bump_versions, 'bump_versions')}({tupled(written)})")
    lines = module.fill(_RUN, set_grad_enabled=autograd.set_grad_enabled, record=record, call=call)
    if operator.signature.result.is_plain and not (operator.signature.residuals or written):
        lines += returning_offered(operator, module, "_d_result")
    return lines


def returning_offered(operator: Operator, module: Module, value: str) -> list[str]:
    """Where the caller has given the tensors for the result, they are neither new nor in need of a check."""
    if not any(kernel.method.takes_out for kernel in operator.kernels):
        return []
    return [f"if _d_result is {module.name(result_buffers.offer, 'offer')}.filled:", f"    return {value}"]


def _looks_for_parameters(operator: Operator, module: Module, values: Sequence[str]) -> str:
    """A test for calls in grad mode that need the general rules, even where no argument requires a gradient."""
    definition = operator.definition
    if not definition.options.recompute:
        return "True"
    sources = [*values, *(f"_d_op.{field.name}" for field in definition.fields)]
    kinds = [parameter.kind for parameter in definition.parameters + definition.fields]
    objects = [source for source, kind in zip(sources, kinds) if isinstance(kind, OpaqueKind)]
    return f"{module.name(first_calls.of(operator), 'first_calls')}.meet_objects({', '.join(objects)})"


def needs_autograd(variables: Iterable[Variable], module: Module, is_guarded: bool = True) -> str:
    """Source that tells whether autograd has to know of a call with these slots. A guard may have told already."""
    given = tensors(variables)
    relevant = [tensor for tensor in given if tensor.column.differentiable or tensor.column.mutable]
    if is_guarded and relevant == given:
        return "_d_requires_grad"
    tests = [tensor.any("{}.requires_grad", module.name) for tensor in relevant]
    return f"_d_requires_grad and ({any_of(*tests) or False})"
