"""Ops with effects inside `torch.cond` and the loops.

torch keeps effects alive and in order by passing a token from each to the next, but cannot pass one into the subgraph
of such an op. So each subgraph gets a chain of its own. Outside, one effect comes before the op and gives it an
operand, and another takes its results, which gives the whole op its place in the outer chain.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from . import C, T, compilers

NAMES = ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl")


def functionalize(plain: Callable[..., Any], overloads: Container[object], mode: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `plain`, the rule of a control-flow op for the functionalizing mode."""
    leaves, structure = pytree.tree_flatten(args)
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
    ops = (op for node in nodes for op in (node.target, *node.args))
    return any(overload in overloads for op in ops for overload in compilers.overloads_of(op))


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
