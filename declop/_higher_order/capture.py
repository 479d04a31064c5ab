"""Learning how an op calls its function, by running `forward` with a stub for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compile import invalidation
from .._dispatch import escape_detection
from .._dispatch.operator import Operator
from .._dispatch.serialized_call import Template, from_template, to_template
from .._errors import DeclopError
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import autograd, higher_order, keys, tracing
from . import calls
from .calls import TracedCall
from .closure import Closure
from .free_tensors import FreeTensorMode, Function


class UntracedCall(BaseException):
    """The function is called in a new way. It passes any `except Exception` in `forward`."""

    def __init__(self, arguments: Template, inputs: Sequence[Tensor]) -> None:
        self.arguments, self.inputs = arguments, inputs


class FunctionStub:
    """The code of a closure that answers from samples."""

    def __init__(self, samples: list[TracedCall], learn: Callable[[UntracedCall], TracedCall] | None = None) -> None:
        self.samples, self.learn = list(samples), learn
        self.was_called = False

    def __call__(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        arguments = to_template((tuple(args), kwargs), inputs)
        self.was_called = True
        sample = next((sample for sample in self.samples if sample.fits(arguments, inputs)), None)
        if sample is None:
            unknown = UntracedCall(arguments, [tensor.new_zeros(tensor.shape) for tensor in inputs])
            if self.learn is None:
                raise unknown
            self.samples.append(sample := self.learn(unknown))
        return from_template(sample.result, [tensor.clone() for tensor in sample.outputs])


def explore(operator: Operator, stub: FunctionStub, operands: Flat) -> None:
    """Make every call that `forward` and `fake` make. Where they show none, the function takes the operands."""
    definition, is_opaque = operator.definition, not operator.definition.has_body
    invalidation.note_traced(operator)
    flat = Closure(stub).slots() + map_slots(Tensor.detach, operands)
    with autograd.modes(False, False), keys.without_autocast(), tracing.private_sizes([*flat, *tensors_in(flat)]):
        if definition.has_body:
            try:
                with escape_detection.watching():
                    operator.invoke(definition.forward, flat)
            except Exception as error:
                is_untraceable = escape_detection.leaves_torch(error) or tracing.is_data_dependent(error)
                if isinstance(error, DeclopError) or not is_untraceable:
                    raise
                is_opaque = True
        if definition.fake is not None:
            with contextlib.suppress(DeclopError):  # it is run again, as the op's fake
                operator.invoke(definition.fake, flat)
        if is_opaque and not stub.was_called:
            function, *args = operator.signature.rebuild(flat)[0]
            function(*args)


def check_unwritten(operator: Operator, tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    if [tracing.version_of(tensor) for tensor in tensors] != list(versions):
        reason = f"{operator.definition.parameters[0].name} writes to an argument, or to a tensor that it closes over"
        raise operator.missing("cannot be traced", reason, "Return the new value, and write it outside the op")


def capture(operator: Operator, function: Function, operands: Flat) -> tuple[list[Function], list[Tensor], str]:
    """For a tracer that runs Python as it is: a pure function for each call, what they close over, and the calls."""
    closed: dict[int, Tensor] = {}
    versions: dict[int, int] = {}

    def meet(tensor: Tensor) -> Tensor:
        versions.setdefault(id(tensor), tracing.version_of(tensor))
        return closed.setdefault(id(tensor), tensor)

    def learn(unknown: UntracedCall) -> TracedCall:
        outputs: list[Tensor] = []
        before = [tracing.version_of(tensor) for tensor in unknown.inputs]
        result = FreeTensorMode(meet).call(function, *from_template(unknown.arguments, list(unknown.inputs)))
        check_unwritten(operator, [*unknown.inputs, *closed.values()], [*before, *versions.values()])
        return TracedCall(unknown.arguments, unknown.inputs, to_template(result, outputs), outputs)

    def pure(sample: TracedCall) -> Function:
        def graph(*values: Tensor) -> tuple[Tensor, ...]:
            count, outputs = len(sample.inputs), list[Tensor]()
            swaps = dict(zip(closed, values[count:]))
            watcher = FreeTensorMode(lambda tensor: swaps.get(id(tensor), tensor))
            args, kwargs = from_template(sample.arguments, list(values[:count]))
            to_template(watcher.call(function, args, kwargs, aliased=False), outputs)
            return tuple(outputs)

        return graph

    stub = FunctionStub([], learn)
    with higher_order.unobserved(tensors_in(operands)), torch.random.fork_rng(devices=[]):
        explore(operator, stub, operands)
    tensors = list(closed.values())
    return list(map(pure, stub.samples)), tensors, calls.describe(operator, stub.samples, operands, tensors)
