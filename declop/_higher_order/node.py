"""The op as a graph holds it.

That is `torch.ops.higher_order.namespace__name(*graphs, *operands, *closed, **fields, function_calls=...)`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import autograd_kernel
from .._compile import decompose
from .._dispatch import autocast, fast_path, random_state, registry
from .._dispatch.operator import Operator
from .._dispatch.serialized_call import to_template
from .._errors import DeclopError
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, higher_order, keys, tracing
from . import calls, dynamo_subgraphs, running
from .closure import FUNCTION_SLOTS, Closure

CALLS = "function_calls"


class HigherOrderNode(higher_order.SubgraphOperator):
    """It outlives each definition of its op, since programs refer to it."""

    def __init__(self, qualname: str) -> None:
        super().__init__(qualname.replace("::", "__").replace(".", "__"))
        self.qualname = qualname

    @property
    def operator(self) -> Operator:
        operator = registry.current(self.qualname)
        if operator is None or operator.python_call is None:
            raise DeclopError(f"{self.qualname} was unregistered. Run its class statement again.")
        return operator

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        operator = self.operator
        if CALLS not in kwargs:
            subgraphs = dynamo_subgraphs.extract(operator, args[0])
            operands, closed = subgraphs.unpack(*args[1:])
            results: list[Tensor] = []
            to_template(self.emit(subgraphs.graphs, list(operands), closed, subgraphs.text), results)
            return tuple(results)
        values = [*args, *kwargs.values()]
        if any(isinstance(value, torch.fx.Proxy) for value in values):
            return self.record(*args, **kwargs)
        if decompose.is_wanted(operator):
            return tuple(decompose.expand(operator, autocast.cast(operator, self._flat(args, kwargs))))
        # The op may differentiate its function when the graph runs, which only Dynamo's own graph of it allows.
        keeps_functions = not tracing.is_exporting() and any(map(higher_order.steers_autograd, args))
        if not keeps_functions and higher_order.wants_nodes(tensors_in(values)):
            # A higher-order operator has no fallback for lazy views.
            plain = map_slots(lambda t: t.resolve_conj().resolve_neg() if t.is_conj() or t.is_neg() else t, args)
            return self.record(*plain, **kwargs)
        return tuple(running.run(operator, self._flat(args, kwargs)))

    def emit(self, graphs: Sequence[Callable[..., Any]], operands: Flat, closed: Sequence[Any], text: str) -> Flat:
        signature = self.operator.signature
        args, kwargs = signature.unbind([None] * FUNCTION_SLOTS + operands)
        return list(self(*graphs, *args[FUNCTION_SLOTS:], *closed, **kwargs, **{CALLS: text}))

    def count(self, kwargs: Mapping[str, Any]) -> int:
        return len(calls.read(kwargs[CALLS]))

    def _parts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[calls.Graphs, Closure, Flat]:
        operator, known = self.operator, calls.read(kwargs[CALLS])
        end = len(known) + operator.signature.positional - FUNCTION_SLOTS
        operands = [*args[len(known) : end], *(kwargs[name] for name in operator.signature.keywords)]
        operands, closed = [list(slot) if isinstance(slot, list | tuple) else slot for slot in operands], args[end:]
        numbers = [value for value in closed if not isinstance(value, Tensor)]
        numbers += calls.expected_sizes(known, operands, closed)
        code = calls.Graphs(operator, args[: len(known)], known)
        return code, Closure(code, tensors_in(closed), numbers), operands

    def _flat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Flat:
        _, closure, operands = self._parts(args, kwargs)
        return closure.slots() + operands

    def traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[torch.fx.GraphModule], list[Tensor]]:
        """The graphs, traced by the current tracer, and more tensors for them to close over."""
        with higher_order.unobserved(tensors_in([*args, *kwargs.values()])):
            code, closure, _ = self._parts(args, kwargs)
            examples = code.examples(closure)
        with keys.without_autocast():
            graphs = list(map(higher_order.trace, code.graphs, examples))
        return graphs, _lift_constants(graphs, len(code.closed(closure)) - len(closure.tensors))

    def at_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        operator = self.operator
        code, closure, operands = self._parts(args, kwargs)
        flat = autocast.cast(operator, closure.slots() + operands)

        def below(flat: Flat) -> Flat:
            with keys.below_autograd():
                return self.emit(code.graphs, flat[FUNCTION_SLOTS:], code.closed(closure), kwargs[CALLS])

        trains = torch.is_grad_enabled() and any(t.requires_grad for t in pick(flat, operator.signature.differentiable))
        if trains and fast_path.forward_is_all(operator, flat) and _draws(code, closure):
            return tuple(running.run(operator, flat))  # a second run would not repeat the draw
        plain = autograd_kernel.PlainAutograd(operator, below)
        return tuple(autograd_kernel.differentiate(operator, flat, plain, autograd.in_dual_level()))


def _lift_constants(graphs: Sequence[torch.fx.GraphModule], numbers: int) -> list[Tensor]:
    """Export cannot store a subgraph that holds a tensor. Each becomes an argument, ahead of the last `numbers`."""
    attributes = [(graph, node) for graph in graphs for node in graph.graph.find_nodes(op="get_attr")]
    values = [(graph, node, getattr(graph, node.target, None)) for graph, node in attributes]
    held = [(graph, node, value) for graph, node, value in values if isinstance(value, Tensor)]
    for index, (owner, node, value) in enumerate(held):
        for graph in graphs:
            nodes = list(graph.graph.nodes)
            with graph.graph.inserting_before(nodes[len(graph.graph.find_nodes(op="placeholder")) - numbers]):
                argument = graph.graph.placeholder(f"constant_{index}")
            with higher_order.unobserved([]):
                argument.meta["val"] = tracing.empty_like(value)
            if graph is owner:
                node.replace_all_uses_with(argument)
                graph.graph.erase_node(node)
                with contextlib.suppress(AttributeError):  # it was used twice
                    delattr(graph, node.target)
            graph.recompile()
    return [value for *_, value in held]


def _draws(code: calls.Graphs, closure: Closure) -> bool:
    with higher_order.unobserved(closure.tensors), autograd.modes(False, False), torch.random.fork_rng(devices=[]):
        examples = code.examples(closure)
        with random_state.RandomOpMode() as draws:
            for graph, values in zip(code.graphs, examples):
                graph(*values)
    return bool(draws.drew)


node_for = functools.cache(HigherOrderNode)
