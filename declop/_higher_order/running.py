"""Computing a call: `forward` as plain code where that is all there is to the op, else through the dispatcher."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import autograd_kernel, plain_code
from .._dispatch import autocast, fast_path, first_calls
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots
from .._torch import autograd, transforms, writes
from .closure import FUNCTION_SLOTS, Closure, closure_of, keep_for_graph
from .free_tensors import FoundTensor, WatchedFunction, as_one_function, tensors_of, within_outer_calls


def run(operator: Operator, flat: Flat) -> Flat:
    """A call whose closure lists all its tensors."""
    flat = autocast.cast(operator, flat)
    closure = operator.signature.arguments[0].rebuild(flat)
    returns = (
        _run_as_plain_code(operator, closure, flat[FUNCTION_SLOTS:])
        if fast_path.forward_is_all(operator, flat)
        else None
    )
    return operator.call(keep_for_graph(flat)) if returns is None else returns


def run_python(operator: Operator, function: Callable[..., Any], operands: Flat) -> Flat:
    """A call with a function of which nothing is known."""
    # The function may be the closure of an op further out, whose tensors are then to be found like any others.
    flat = autocast.cast(operator, closure_of(functools.partial(within_outer_calls(function))).slots() + operands)
    operands = flat[FUNCTION_SLOTS:]
    is_tracked = torch.is_grad_enabled() or autograd.in_dual_level() or transforms.active()
    is_drawn_once = is_tracked and operator.definition.is_random and not operator.definition.has_written_derivative
    if fast_path.forward_is_all(operator, flat) or (is_drawn_once and operator.definition.has_body):
        returns = _run_as_plain_code(operator, function, operands)
        if returns is not None:
            return returns
    return (
        _run_finding_tensors(operator, WatchedFunction(operator, function), operands)
        if is_tracked
        else operator.call(keep_for_graph(flat))
    )


def _run_finding_tensors(operator: Operator, code: WatchedFunction, operands: Flat) -> Flat:
    def arguments() -> Flat:
        return Closure(code, list(code.found.values())).slots() + operands

    returns, state = None, first_calls.of(operator)
    remaining = state.remaining
    # The node may be replaced below, and a checkpoint counts the tensors that are saved. So only the final node saves
    # through hooks.
    avoids_hooks = writes.has_saved_tensor_hooks() and not (code.interrupts or operator.definition.may_run_once)
    while returns is None:
        try:
            with autograd.without_saved_tensor_hooks() if avoids_hooks else contextlib.nullcontext():
                returns = operator.call(flat := keep_for_graph(arguments()))
        except FoundTensor as found:
            if found.args[0] is not code:  # that of an op further out
                raise
            state.take_back_count(remaining)
    code.end_search()
    if len(code.found) == len(flat[1]) and not avoids_hooks:
        return returns
    # The kernel has run, and must not run twice. Only its place in autograd is made anew, with what was found.
    state.take_back_count(remaining)
    values = map_slots(Tensor.detach, returns)
    level = autograd_kernel.PlainAutograd(operator, lambda _: values)
    record = functools.partial(
        autograd_kernel.differentiate, operator, level=level, maybe_dual=autograd.in_dual_level()
    )
    return as_one_function(record, arguments())


def _run_as_plain_code(operator: Operator, function: Callable[..., Any], operands: Flat) -> Flat | None:
    """None if `forward` is not such code as autograd can run."""
    anchors: list[Tensor] = []
    is_inside = False

    def code(_: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal is_inside
        is_inside = True
        result = function(*args, **kwargs)
        is_inside = False
        anchors[:] = anchors or [tensor for tensor in tensors_of(result) if autograd.is_tracked(tensor)]
        return result

    return plain_code.run(operator, Closure(code).slots() + operands, anchors, lambda: is_inside)
