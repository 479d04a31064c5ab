"""Computing a call: `forward` as plain code where that is all there is to the op, else through the dispatcher."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._rules import autocast, kernels, watch
from .._rules.derivatives import derived, recording
from .._rules.derivatives.graft import graft, refusing
from .._rules.operator import Operator
from .._torch import autograd, higher_order, keys, memory, transforms
from .closure import WIDTH, Closure, closure_of, keep_for_graph
from .watched import Interrupted, Watched, tensors_of, within_outer_calls


def is_plain(operator: Operator, flat: Flat) -> bool:
    """Whether nothing that the class says would be passed over if `forward` ran as plain code."""
    definition, tensors = operator.definition, tensors_in(flat)
    if not definition.has_body or definition.has_written_derivative or definition.options.effects:
        return False
    if (definition.vmap and transforms.active()) or (definition.flops and higher_order.dispatch_modes()):
        return False
    if definition.fake and higher_order.is_faking(tensors):
        return False
    if not operator.kernels:
        return True
    backend = keys.backend_of(tensors)
    others: list[str | type] = [type(each) for each in (*higher_order.dispatch_modes(), *tensors)]
    others += keys.on_the_way(keys.of_call(tensors), backend)
    return not any(kernels.candidates(operator, key) for key in others) and (
        kernels.choose_for(operator, backend, flat) is None
    )


def run(operator: Operator, flat: Flat) -> Flat:
    """A call whose closure lists all its tensors."""
    flat = autocast.cast(operator, flat)
    closure = operator.signature.arguments[0].rebuild(flat)
    returns = _plainly(operator, closure, flat[WIDTH:]) if is_plain(operator, flat) else None
    return operator.call(keep_for_graph(flat)) if returns is None else returns


def run_python(operator: Operator, function: Callable[..., Any], operands: Flat) -> Flat:
    """A call with a function of which nothing is known."""
    # The function may be the closure of an op further out, whose tensors are then to be found like any others.
    flat = autocast.cast(operator, closure_of(functools.partial(within_outer_calls(function))).slots() + operands)
    operands = flat[WIDTH:]
    is_tracked = torch.is_grad_enabled() or autograd.in_dual_level() or transforms.active()
    is_drawn_once = is_tracked and operator.definition.draws and not operator.definition.has_written_derivative
    if is_plain(operator, flat) or (is_drawn_once and operator.definition.has_body):
        returns = _plainly(operator, function, operands)
        if returns is not None:
            return returns
    return (
        _watching(operator, Watched(operator, function), operands)
        if is_tracked
        else operator.call(keep_for_graph(flat))
    )


def _watching(operator: Operator, code: Watched, operands: Flat) -> Flat:
    def arguments() -> Flat:
        return Closure(code, list(code.found.values())).slots() + operands

    returns = None
    while returns is None:
        with contextlib.suppress(Interrupted):
            returns = operator.call(flat := keep_for_graph(arguments()))
    code.is_searching = False
    if len(code.found) == len(flat[1]):
        return returns
    # The kernel has run, and must not run twice. Only its place in autograd is made anew, with what was found.
    values = map_slots(Tensor.detach, returns)
    level = recording.Plain(operator, lambda _: values)
    return recording.differentiate(operator, arguments(), level, autograd.in_dual_level())


def _plainly(operator: Operator, function: Callable[..., Any], operands: Flat) -> Flat | None:
    """None if `forward` is not such code as autograd can run."""
    anchors: list[Tensor] = []
    is_inside = False

    def code(_: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal is_inside
        is_inside = True
        result = function(*args, **kwargs)
        is_inside = False
        anchors[:] = anchors or [tensor for tensor in tensors_of(result) if tensor.requires_grad]
        return result

    flat = Closure(code).slots() + operands
    try:
        with higher_order.profiled(operator.qualname):
            returns = derived.plainly(operator, flat)
    except Exception as error:
        if is_inside or not watch.leaves_torch(error):
            raise
        return None
    shared = {id(tensor) for tensor in tensors_in(flat)}

    def own(tensor: Tensor) -> Tensor:
        is_shared = id(tensor) in shared or memory.is_view(tensor) or (tensor.is_leaf and tensor.requires_grad)
        shared.add(id(tensor))
        return tensor.clone() if is_shared else tensor

    returns = map_slots(own, returns)
    outputs = derived.outputs_of(operator, returns, flat)
    anchors += [tensor for tensor in pick(flat, operator.signature.differentiable) if tensor.requires_grad]
    if not (outputs and anchors and torch.is_grad_enabled()) or any(output.requires_grad for output in outputs):
        return returns
    reason = "no result of forward depends on its arguments in a way that autograd sees"
    error_for = functools.partial(operator.missing, derived.REVERSE[0], reason, derived.REVERSE[1])
    tied = dict(zip(map(id, outputs), graft(outputs, refusing(error_for), anchors)))
    return map_slots(lambda tensor: tied.get(id(tensor), tensor), returns)
