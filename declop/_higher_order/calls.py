"""The ways in which an op calls its function. A graph is traced for each, and is right for no other."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.operator import Operator
from .._dispatch.serialized_call import Template, from_template, to_template, torch_name
from .._torch import autograd, higher_order
from .closure import Closure


class TracedCall(NamedTuple):
    """One call, as it was traced."""

    arguments: Template
    inputs: Sequence[Tensor]
    result: Template
    outputs: Sequence[Tensor]

    def fits(self, arguments: Template, inputs: Sequence[Tensor]) -> bool:
        forms = [[(each.dtype, each.device, each.dim()) for each in tensors] for tensors in (inputs, self.inputs)]
        is_alike = json.dumps(arguments) == json.dumps(self.arguments) and forms[0] == forms[1]
        return is_alike and all(map(higher_order.surely_equal, sizes_in(inputs), sizes_in(self.inputs)))


class StoredCall(NamedTuple):
    arguments: Template
    inputs: Sequence[tuple[str, str, Sequence[Any]]]
    """The dtype, the device and a formula for each size."""
    result: Template


def sizes_in(values: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for value in values:
        if isinstance(value, list | tuple):
            found += sizes_in(value)
        else:
            found += value.shape if isinstance(value, Tensor) else [value]
    return found


def _known(operands: Sequence[Any], closed: Sequence[Any]) -> list[Any]:
    """What the formulas refer to by position. Closed-over tensors come last, since tracing may add more."""
    return sizes_in([*operands, *sorted(closed, key=lambda value: isinstance(value, Tensor))])


def describe(operator: Operator, samples: Iterable[TracedCall], operands: Sequence[Any], closed: Sequence[Any]) -> str:
    """The calls as text for a graph to hold."""
    known = _known(operands, closed)

    def of_tensor(tensor: Tensor) -> tuple[str, str, Sequence[Any]]:
        sizes = [higher_order.formula(size, known) for size in tensor.shape]
        return torch_name(tensor.dtype), str(tensor.device), sizes

    try:
        calls = [StoredCall(sample.arguments, list(map(of_tensor, sample.inputs)), sample.result) for sample in samples]
    except LookupError as error:
        size = f"the size {error}, which does not follow from the sizes of the operands"
        remedy = "Pad that tensor to a size that does"
        raise operator.missing("cannot be traced", f"its function gets a tensor of {size}", remedy) from None
    return json.dumps(calls, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def read(text: str) -> list[StoredCall]:
    return [StoredCall(*call) for call in json.loads(text)]


def expected_sizes(calls: Sequence[StoredCall], operands: Sequence[Any], closed: Sequence[Any]) -> list[Any]:
    known = _known(operands, closed)
    return [higher_order.evaluate(size, known) for call in calls for *_, sizes in call.inputs for size in sizes]


class Graphs:
    """The code of a closure that was traced. Its numbers end with the `expected_sizes`.

    Each graph takes the tensors of a call, and then what the function closes over. It returns a flat sequence.
    """

    def __init__(self, operator: Operator, graphs: Sequence[Callable[..., Any]], calls: Sequence[StoredCall]) -> None:
        self.operator, self.graphs, self.calls = operator, graphs, calls
        self.count = sum(len(sizes) for call in calls for *_, sizes in call.inputs)

    def closed(self, closure: Closure) -> list[Any]:
        return [*closure.tensors, *closure.numbers[: len(closure.numbers) - self.count]]

    def shapes(self, closure: Closure) -> list[list[list[Any]]]:
        """For each call, the shape of each of its tensors."""
        remaining = iter(closure.numbers[len(closure.numbers) - self.count :])
        return [[[next(remaining) for _ in sizes] for *_, sizes in call.inputs] for call in self.calls]

    def examples(self, closure: Closure) -> list[list[Any]]:
        """Arguments for each graph."""
        closed = [higher_order.beneath_functionalization(value) for value in self.closed(closure)]
        examples = []
        for call, shapes in zip(self.calls, self.shapes(closure)):
            forms = [(shape, getattr(torch, dtype), device) for (dtype, device, _), shape in zip(call.inputs, shapes)]
            examples.append([torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in forms] + closed)
        return examples

    def __call__(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        text = json.dumps(to_template((tuple(args), kwargs), inputs))
        kinds = [(torch_name(tensor.dtype), tensor.dim()) for tensor in inputs]
        sizes = sizes_in(inputs)
        alike = [
            (graph, call, sizes_in(shapes))
            for graph, call, shapes in zip(self.graphs, self.calls, self.shapes(closure))
            if json.dumps(call.arguments) == text and [(dtype, len(each)) for dtype, _, each in call.inputs] == kinds
        ]
        # Comparing symbolic sizes adds guards, so it comes second.
        for equal in (higher_order.surely_equal, lambda first, second: bool(first == second)):
            for graph, call, expected in alike:
                if all(map(equal, sizes, expected)):
                    # The graph was traced on contiguous tensors. It may leave grad mode as it was then.
                    with autograd.modes(torch.is_grad_enabled(), autograd.is_forward_enabled()):
                        outputs = graph(*(tensor.contiguous() for tensor in inputs), *self.closed(closure))
                    return from_template(call.result, list(outputs))
        raise self._unknown(inputs, closure)

    def _unknown(self, inputs: Sequence[Tensor], closure: Closure) -> Exception:
        name = self.operator.definition.parameters[0].name
        actual = ", ".join(f"{torch_name(tensor.dtype)}{list(tensor.shape)}" for tensor in inputs)
        forms = [zip(call.inputs, shapes) for call, shapes in zip(self.calls, self.shapes(closure))]
        traced = [", ".join(f"{dtype}{shape}" for (dtype, *_), shape in each) for each in forms]
        known = " and ".join(f"({each})" for each in traced) or "nothing"
        reason = f"it is called on ({actual}), but was traced on {known}"
        remedy = f"Make forward, or fake, call {name} with the same arguments as the kernels and backward do"
        return self.operator.missing(f"calls {name} in a way that was not traced", reason, remedy)
