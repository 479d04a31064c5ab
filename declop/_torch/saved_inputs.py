"""Inputs that a compiled forward pass both overwrites and saves.

The partitioner takes an input to cost nothing to save, and recomputes from it in the backward pass. It overlooks that
the forward graph ends by copying a new value into that input.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from . import compilers, memory


def copy_before_write(forward: GraphModule, backward: GraphModule, results: int, overloads: Container[object]) -> None:
    """Save a clone in place of each such input or view of it. The saved values follow the first `results` outputs."""
    if not any(_writes(op, overloads) for node in forward.graph.nodes for op in _ops_of(node)):
        return
    written = _written_inputs(forward)
    (output,) = forward.graph.find_nodes(op="output")
    outputs = list(output.args[0])
    receivers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    written_later = _written_inputs(backward)  # The backward pass needs these themselves.
    for index, saved in enumerate(outputs[results:], results):
        storage = _storage(saved)
        if storage not in written or storage in written_later or saved.name not in receivers:
            continue
        first = next(node for node in forward.graph.nodes if node.op != "placeholder")
        with forward.graph.inserting_before(first if saved.op == "placeholder" else saved.next):
            outputs[index] = forward.graph.call_function(torch.ops.aten.clone.default, (saved,))
        outputs[index].meta["val"] = receivers[saved.name].meta["val"] = saved.meta["val"].clone()
    output.args = (tuple(outputs),)
    forward.recompile()


def _writes(op: Any, overloads: Container[object]) -> bool:
    return op in overloads or op.namespace == "declop_functional" or op is torch.ops.declop.carried.default


def _ops_of(node: Node) -> list[object]:
    return [op for value in (node.target, *node.args[:1]) for op in compilers.overloads_of(value)]


def _storage(node: object) -> int | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return memory.storage_identity(value) if isinstance(value, Tensor) else None


def _written_inputs(module: GraphModule) -> set[int | None]:
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {_storage(node.args[0]) for node in copies} - {None}
