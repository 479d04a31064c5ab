"""Ops with effects inside `torch.cond` and the loops.

torch keeps effects alive and in order by passing a token from each to the next, but cannot pass one into the subgraph
of such an op. So each subgraph gets a chain of its own. Outside, one effect comes before the op and gives it an
operand, and another takes its results, which gives the whole op its place in the outer chain.

The backward pass of such an op runs its subgraph again. The effects are taken out of that second run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from .._errors import ContractError
from . import C, T, compilers

NAMES = ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl")


def functionalize(plain: Callable[..., Any], overloads: Container[object], mode: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `plain`, the rule of a control-flow op for the functionalizing mode."""
    leaves, structure = pytree.tree_flatten(args)
    if C._current_graph_task_id() != -1:
        for leaf in leaves:
            if _has_effects(leaf, overloads):
                _drop_repeated_effects(leaf, overloads)
    if not any(_has_effects(leaf, overloads) for leaf in leaves):
        return plain(mode, *args, **kwargs)
    leaves = [_with_own_token(leaf) if isinstance(leaf, GraphModule) else leaf for leaf in leaves]
    first = next((index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)), None)
    if first is not None:
        with mode:
            operand, leaves[first] = leaves[first], torch.ops.declop.in_order.default(leaves[first], [])
    results = plain(mode, *pytree.tree_unflatten(leaves, structure), **kwargs)
    tensors = [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, Tensor)]
    with mode:
        if first is not None and T._functorch._aot_autograd.functional_utils.has_data_mutation(leaves[first]):
            operand.copy_(leaves[first])
        torch.ops.declop.in_order.default(torch.empty(0, device="cpu"), tensors)
    return results


def _has_effects(value: object, overloads: Container[object]) -> bool:
    nodes = compilers.nodes_in(value) if isinstance(value, GraphModule) else ()
    return any(_effect_of(node, overloads) for node in nodes)


def _effect_of(node: Node, overloads: Container[object]) -> Any:
    """The op with effects that a node calls, directly or through a wrapper, or None."""
    called = (overload for op in (node.target, *node.args) for overload in compilers.overloads_of(op))
    return next((op for op in called if op in overloads or op is torch.ops.declop.taped.default), None)


def _drop_repeated_effects(module: GraphModule, overloads: Container[object], is_all_forward: bool = False) -> None:
    """From a subgraph of the backward pass, whose first nodes repeat the forward pass."""
    repeated = {
        node for node in module.graph.nodes if is_all_forward or node.meta.get("partitioner_tag") == "is_forward"
    }
    for node in repeated:
        if node.op == "get_attr" and _has_effects(inner := getattr(module, str(node.target)), overloads):
            _drop_repeated_effects(inner, overloads, is_all_forward=True)
    effects = {node: overload for node in repeated if (overload := _effect_of(node, overloads))}
    if not effects:
        return
    removable = {node for node, overload in effects.items() if not overload._schema.is_mutable}
    module.graph.eliminate_dead_code(
        lambda node: node not in removable and (node not in repeated or node in effects or node.is_impure())
    )
    for node in module.graph.nodes:
        if node in effects:
            name = node.args[-1] if node.target is torch.ops.declop.taped.default else effects[node].name()
            raise ContractError(
                f"{name} has effects=True, and cannot be trained inside torch.cond or a loop: their "
                "backward pass would run it a second time, for its results or for what it writes.\n"
                "Call it outside, or move the effect into an op that returns None and writes to no argument."
            )
    module.recompile()


def _with_own_token(subgraph: GraphModule) -> Callable[..., Any]:
    def run(*args: object) -> Any:
        mode = C._get_dispatch_mode(C._TorchDispatchModeKey.FUNCTIONAL)
        if mode is None:
            return subgraph(*args)
        if not compilers.may_look_inside_ops():
            with _without_tokens():
                return torch.fx.Interpreter(subgraph).run(*args)
        outer, mode._tokens = mode._tokens, {EffectType.ORDERED: torch.ops.prims._make_token.default()}
        try:
            results = torch.fx.Interpreter(subgraph).run(*args)
            torch.ops.prims._sink_tokens.default([mode._tokens[EffectType.ORDERED]])
            return results
        finally:
            mode._tokens = outer

    return run


@contextlib.contextmanager
def _without_tokens() -> Iterator[None]:
    """An exported program has no tokens, and keeps its nodes in order. Export could not remove those of a subgraph."""
    effects = T._higher_order_ops.effects
    has_effects = effects.has_effects

    def keep(op: object) -> bool:
        if has_effects(op):
            T.fx.node.has_side_effect(op)
        return False

    effects.has_effects = keep
    try:
        yield
    finally:
        effects.has_effects = has_effects
