"""Getting a function's graphs out of Dynamo.

Dynamo makes a subgraph of whatever function a node is given, but the op may call its function in several ways, which
only its `forward` knows. So Dynamo is given `all_calls`: a function that asks `probe` for the op's next call, makes
that call, and asks again. It never runs. When its node does, its graph is cut at the probes, one for each call.
"""

from __future__ import annotations

import itertools
import operator as operators
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from .._dispatch import autocast, registry
from .._dispatch.operator import Operator
from .._dispatch.serialized_call import Template, from_template, to_template
from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import autograd, higher_order, patches, tracing
from . import calls, capture
from .calls import TracedCall
from .closure import FUNCTION_SLOTS, Closure

MAX_CALLS = 256


class _Last(threading.local):
    """Whether the latest probe gave the op's results or another call's arguments, and the template of its tensors."""

    found: tuple[bool, Template] = False, ()


_last = _Last()


@tracing.assume_constant_result
def _prepare() -> None:
    torch.compiler.allow_in_graph(probe)
    patches.allow_aliased_subgraph_inputs(higher_order.SubgraphOperator)


@tracing.assume_constant_result
def _last_found() -> tuple[bool, Template]:
    return _last.found


def casting_device(operands: Flat) -> str:
    """The type of the operands' device if autocast is on for it, and else the empty string."""
    tensors = [value for slot in operands for value in (slot if isinstance(slot, list) else [slot])]
    devices = [value.device.type for value in tensors if isinstance(value, Tensor)]
    device = devices[0] if devices and devices[0] != "meta" else "cpu"
    return device if torch.is_autocast_enabled(device) else ""


def trace_call(node: Any, qualname: str, function: Callable[..., Any], operands: Flat) -> Any:
    """The returns of the op, for Dynamo to trace."""
    _prepare()
    casting, is_grad_enabled = casting_device(operands), torch.is_grad_enabled()

    def all_calls() -> Any:
        samples: list[Any] = []
        while True:
            made = probe(qualname, casting, is_grad_enabled, operands, samples)
            is_done, template = _last_found()
            if is_done:
                return from_template(template, list(made))
            args, kwargs = from_template(template, list(made))
            outputs: list[Tensor] = []
            result = to_template(function(*args, **kwargs), outputs)
            samples = [*samples, [template, list(made), result, outputs]]

    def with_autograd() -> Any:
        """The op may differentiate its function even where nobody differentiates the op, as Newton's method does."""
        with torch.enable_grad():
            return all_calls()

    def without_autocast() -> Any:
        with torch.autocast(casting, enabled=False):
            return with_autograd()

    return node(without_autocast if casting else with_autograd)


def probe(
    qualname: str, casting: str, is_grad_enabled: bool, operands: Flat, known: Sequence[Any]
) -> tuple[Tensor, ...]:
    """On fake tensors: arguments for the next call that is not known yet, or else the op's results.

    `casting` is the device on which the caller has autocast on, if any, and `is_grad_enabled` is the caller's mode.
    """
    operator, samples = registry.current(qualname), [TracedCall(*each) for each in known]
    assert operator is not None
    operands = [list(slot) if isinstance(slot, list | tuple) else slot for slot in operands]
    if casting:
        with torch.autocast(casting):
            operands = autocast.cast(operator, [None] * FUNCTION_SLOTS + operands)[FUNCTION_SLOTS:]
    for sample in samples[-1:]:
        capture.check_unwritten(operator, sample.inputs, [0] * len(sample.inputs))
    stub = capture.FunctionStub(samples)
    try:
        capture.explore(operator, stub, operands)
        with autograd.modes(False, False):
            returns = operator.call(Closure(stub).slots() + operands)
    except capture.UntracedCall as unknown:
        if len(samples) >= MAX_CALLS:
            reason = f"it calls its function with more than {MAX_CALLS} different shapes or constants"
            raise operator.missing("cannot be traced", reason, "Pass a tensor in place of a counter") from None
        _last.found = False, unknown.arguments
        # Dynamo drops the backward of an autograd.Function whose arguments need no gradient.
        return tuple(map(_tracked, unknown.inputs))
    needed = (tensor.requires_grad for tensor in tensors_in(operands))
    if is_grad_enabled and (any(needed) or any(autograd.leaves_behind(each.outputs, each.inputs) for each in samples)):
        returns = map_slots(_tracked, returns, operator.signature.differentiable_returns)
    results: list[Tensor] = []
    _last.found = True, to_template(returns, results)
    return tuple(results)


def _tracked(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(torch.is_grad_enabled() and autograd.is_inexact(tensor)).clone()


@attrs.frozen
class Subgraphs:
    """What the graph of `all_calls` holds."""

    graphs: list[fx.GraphModule]
    text: str
    unpack: fx.GraphModule
    """From the arguments of its node to the operands, and what the function closes over."""


def extract(operator: Operator, all_calls: fx.GraphModule) -> Subgraphs:
    if "declop_subgraphs" not in all_calls.meta:
        all_calls.meta["declop_subgraphs"] = _cut(operator, all_calls)
    subgraphs: Subgraphs = all_calls.meta["declop_subgraphs"]
    return subgraphs


def _cut(operator: Operator, all_calls: fx.GraphModule) -> Subgraphs:
    nodes = list(all_calls.graph.nodes)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    probes = [index for index, node in enumerate(nodes) if node.target is probe]
    *_, operands, known = nodes[probes[-1]].args
    samples = [TracedCall(*each) for each in known]
    between = [nodes[start + 1 : end] for start, end in itertools.pairwise(probes)]
    bodies = [[node for node in part if not _is_probed(node) and node.op != "placeholder"] for part in between]
    used = _sources([node for body, sample in zip(bodies, samples) for node in (*body, *sample.outputs)])
    closed = [node for node in placeholders if node in used]
    closed.sort(key=lambda node: not isinstance(higher_order.example_of(node), Tensor))
    graphs = [_module(all_calls, [*s.inputs, *closed], body, tuple(s.outputs)) for body, s in zip(bodies, samples)]
    examples = [TracedCall(*each) for each in fx.node.map_arg(known, higher_order.example_of)]
    text = calls.describe(operator, examples, *fx.node.map_arg([operands, closed], higher_order.example_of))
    return Subgraphs(graphs, text, _module(all_calls, placeholders, [], (operands, closed)))


def _is_probed(node: fx.Node) -> bool:
    return node.target is operators.getitem and getattr(node.args[0], "target", None) is probe


def _sources(nodes: Sequence[Any]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not _is_probed(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _module(all_calls: fx.GraphModule, inputs: Sequence[Any], body: Sequence[fx.Node], result: Any) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"arg{index}") for index, node in enumerate(inputs)}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in body:
        copy(node)
    graph.output(fx.node.map_arg(result, copy))
    higher_order.use_current_levels(graph)
    higher_order.use_current_grad_mode(graph)
    return fx.GraphModule(all_calls, graph)
