"""Checks on an op's first calls, for kernels that depend on more than the values of their arguments.

- A tensor that is no argument gets no gradient.
- `x.requires_grad`, `x.grad` and attributes of `x` belong to one Python object. Under `torch.func` and in compiled code
  a kernel gets another object with the same values, and may then compute something else.

`is_first_call` looks for signs of these. Only if it finds one does `run_kernel` try whether it matters. An op
that draws or has effects is never run twice for that, and any other op's extra run is undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._lower.signature import Flat, map_distinct, map_slots, pick, tensors_in
from .._read.definition import Method
from .._torch import autograd, guards, tracing, transforms
from .._types import handles, tree
from . import extra_runs, first_calls, numerics, random_state, synchronization
from .mentioned import Mentioned
from .operator import Operator
from .value_flow import ValueFlowMode

_AUTOGRAD_STATE = {"requires_grad", "grad_fn", "is_leaf"}


def objects_in(flat: Flat) -> list[object]:
    """The Opaque objects of a call."""
    return [token.value for token in handles.keep_alive(flat)]


def mentioned_in_call(operator: Operator, flat: Flat) -> Mentioned:
    return mentioned_with(operator, objects_in(flat))


def mentioned_with(operator: Operator, objects: Iterable[object]) -> Mentioned:
    """What the kernels mention, and the Opaque objects of a call."""
    methods = [operator.definition.forward, *(kernel.method for kernel in operator.kernels)]
    return Mentioned(operator.cls, [*(method.function for method in methods), *objects])


def _not_given(tensors: Iterable[Tensor], flat: Flat) -> list[Tensor]:
    given = {id(layer) for tensor in tensors_in(flat) for layer in transforms.layers(tensor)}
    return [tensor for tensor in tensors if id(tensor) not in given]


def _reads_autograd_state(mentioned: Mentioned, tensors: Sequence[Tensor]) -> bool:
    has_grad = any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)
    return not mentioned.names.isdisjoint(_AUTOGRAD_STATE) or (has_grad and "grad" in mentioned.names)


def is_first_call(operator: Operator, flat: Flat, is_recorded: bool) -> bool:
    """Count a call in grad mode, and look at it if it is due. `is_recorded` says that an argument needs a gradient."""
    state, tensors = first_calls.of(operator), tensors_in(flat)
    if is_recorded:
        state.meet_tensors(tensors)
    if not state.meet_objects(*(() if operator.python_call else objects_in(flat))):
        return False
    with tracing.real_tensors():
        mentioned = mentioned_in_call(operator, flat)
        _look_for_signs(operator, mentioned, flat, is_recorded)
    if tracing.has_no_data(tensors):
        return False
    if operator.python_call is None and (free := _not_given(mentioned.with_tangents(), flat)):
        warn_of_free_parameter(operator, operator.definition.forward, free[0])
    state.count()
    return True


def _look_for_signs(operator: Operator, mentioned: Mentioned, flat: Flat, is_recorded: bool) -> None:
    state = first_calls.of(operator)
    tensors = [transforms.innermost(tensor) for tensor in tensors_in(flat)]
    state.meet_generators(mentioned)
    if operator.python_call is not None:
        return
    if is_recorded:
        _check_attributes(operator, mentioned, tensors)
    free = _not_given(mentioned.parameters(), flat)
    if any(len(transforms.layers(tensor)) > 1 for tensor in free):
        warn_of_free_parameter(operator, operator.definition.forward, free[0])
    elif (free or (is_recorded and _reads_autograd_state(mentioned, tensors))) and not state.checks_kernel:
        state.checks_kernel = True
        operator.changed()  # so that a compiled graph, too, takes the general rules once


def _check_attributes(operator: Operator, mentioned: Mentioned, tensors: Iterable[Tensor]) -> None:
    definition = operator.definition
    attributes = {name for tensor in tensors if guards.is_plain(tensor) for name in vars(tensor)}
    if attributes:
        rules = filter(None, [definition.backward, definition.save, *definition.backward_kernels.values()])
        for name in sorted(attributes & (mentioned.names | Mentioned(operator.cls, [r.function for r in rules]).names)):
            first_calls.of(operator).warn(
                "attribute",
                definition.forward.place,
                f"{operator.title} reads the attribute {name} of an argument. It is not there under torch.func, in "
                "compiled code, or on a tensor that a checkpoint has restored.\nPass its value as an argument.",
            )


def warn_of_free_parameter(operator: Operator, method: Method, tensor: Tensor) -> None:
    definition = operator.definition
    remedy = "Pass it as an argument, or detach it"
    if method is definition.forward and not definition.has_written_derivative and definition.options.recompute:
        remedy += ". With the class keyword recompute=False it gets its gradient in eager mode"
    first_calls.of(operator).warn(
        "free parameter",
        method.place,
        f"{operator.title}.{method.name} uses a tensor of shape {tuple(tensor.shape)} that requires a gradient, but is "
        f"not among its arguments, so it gets none.\n{remedy}.",
    )


def warn_of_cut_history(operator: Operator, flat: Flat, followed: Container[int]) -> None:
    """`followed` has the ids of the arguments that require a gradient or have a tangent."""
    signature = operator.signature
    for argument in signature.arguments:
        slots = [slot for slot in argument.slots if slot in signature.updated and slot not in signature.differentiable]
        if any(id(tensor) in followed for tensor in pick(flat, slots)):
            name = argument.parameter.name
            first_calls.of(operator).warn(
                "cut history",
                operator.definition.forward.place,
                f"{operator.title} writes to {name}, which is NoGrad but has a history. All of {name} is a constant "
                "from now on, even where it was not written.\n"
                "Pass a view of only the part that is written, or drop NoGrad. If that is meant, detach the tensor.",
            )


def run_kernel(operator: Operator, method: Method, flat: Flat) -> Flat:
    tensors, definition = tensors_in(flat), operator.definition
    if torch.is_inference_mode_enabled() or tracing.has_no_data(tensors) or not all(map(guards.is_plain, tensors)):
        return operator.run(method, flat)
    first_calls.of(operator).checks_kernel = False
    operator.changed()
    mentioned = mentioned_in_call(operator, flat)
    if _reads_autograd_state(mentioned, tensors):
        runs_once = definition.is_random or definition.options.effects
        if runs_once or not synchronization.is_allowed(tensors):
            return operator.run(method, flat)
        return _run_both_ways(operator, method, flat)
    rules = filter(None, [definition.backward, *definition.backward_kernels.values()])
    accumulates = "backward" in Mentioned(operator.cls, [rule.function for rule in rules]).names
    if not (accumulates or definition.mutates or definition.options.effects):
        return _run_in_grad_mode(operator, method, flat)
    # A mode would make compiled code compile again, and cannot tell the author's `no_grad` from the kernel's own.
    if accumulates or mentioned.has_compiled_code() or not mentioned.names.isdisjoint({"no_grad", "inference_mode"}):
        return operator.run(method, flat)
    return _run_following_parameters(operator, method, flat, _not_given(mentioned.parameters(), flat))


def _run_following_parameters(operator: Operator, method: Method, flat: Flat, parameters: Sequence[Tensor]) -> Flat:
    mode = ValueFlowMode((parameter, parameter) for parameter in parameters)
    with tracing.function_modes_enabled(), mode:
        returns = operator.run(method, flat)
    if (parameter := mode.origin_behind(operator.signature.differentiable_outputs(returns, flat))) is not None:
        warn_of_free_parameter(operator, method, parameter)
    return returns


class _DetachingMode(TorchFunctionMode):
    """Torch functions get the arguments detached. The kernel gets the arguments themselves, since it may keep them.

    A kernel is written for grad mode off. Where a torch function refuses to run with it on, as `numpy()` and `out=`
    do, that one call is made again with it off. So the kernel itself need not start again.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.detached = {id(tensor): tensor.detach() for tensor in arguments if tensor.requires_grad}

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        args, kwargs = tree.map_leaves(lambda leaf: self.detached.get(id(leaf), leaf), (args, kwargs or {}))
        with contextlib.suppress(RuntimeError, TypeError):
            return func(*args, **kwargs)
        with torch.no_grad():
            args, kwargs = tree.map_leaves(_without_history, (args, kwargs))
            return func(*args, **kwargs)


def _without_history(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) and value.grad_fn is not None else value


def _run_in_grad_mode(operator: Operator, method: Method, flat: Flat) -> Flat:
    """With the arguments detached, a result can require a gradient only by way of another tensor."""
    with (
        autograd.modes(True, False),
        autograd.without_saved_tensor_hooks(),
        tracing.function_modes_enabled(),
        _DetachingMode(tensors_in(flat)),
    ):
        returns = operator.run(method, flat)
    outputs = pick(returns, operator.signature.differentiable_returns)
    for tensor in autograd.leaves_behind(outputs, tensors_in(flat)):
        if any(tensor is other for other in mentioned_in_call(operator, flat).parameters()):
            warn_of_free_parameter(operator, method, tensor)
    return map_slots(lambda tensor: tensor.detach() if tensor.requires_grad else tensor, returns)


def _run_both_ways(operator: Operator, method: Method, flat: Flat) -> Flat:
    """Run the kernel on the arguments, and on aliases of them that differ in `requires_grad` and have no `grad`."""
    signature, tensors = operator.signature, tensors_in(flat)
    other = map_distinct(Tensor.detach, map_slots(torch.clone, flat, signature.updated))
    for tensor, alias in zip(pick(flat, signature.differentiable), pick(other, signature.differentiable)):
        alias.requires_grad_(autograd.is_inexact(tensor) and not (tensor.requires_grad or tensor.is_inference()))
    expected = None
    with (
        contextlib.suppress(Exception),
        random_state.restored(tensors, tensors_in(flat, torch.Generator)),
        extra_runs.undone(method.function, *objects_in(flat)),
    ):
        found = tensors_in(operator.run(method, other)) + pick(other, signature.updated)
        expected = [tensor.clone() for tensor in found]  # A result may be a tensor that is about to be restored.
    returns = operator.run(method, flat)
    actual = tensors_in(returns) + pick(flat, signature.updated)
    if expected is not None and not numerics.are_close(actual, expected):
        first_calls.of(operator).warn(
            "requires_grad",
            method.place,
            f"{operator.title}.{method.name} computes something else depending on `requires_grad` or `grad` of an "
            "argument. Under torch.func and in compiled code, those do not say whether a gradient is needed.\n"
            "Give forward the parameter `*, needs: Needs = Needs()`, and ask `needs.x`.",
        )
    return returns
