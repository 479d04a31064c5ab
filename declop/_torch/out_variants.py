"""`Tag.out` and `Tag.inplace`: what torch requires of a schema that has one, and how Inductor calls an out variant."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import VERSION, T

OUT_TAG: torch.Tag | None = getattr(torch.Tag, "out", None)


def check_tags(schema: str, tags: Iterable[torch.Tag]) -> None:
    """Raises ValueError as `torch.library.define` would. declop defines its ops beneath that function."""
    for tag in tags:
        if tag.name in ("out", "inplace") and (validate := getattr(T.library, f"_validate_{tag.name}_schema", None)):
            validate(schema)


def call_being_lowered(overload: object, positional: int) -> tuple[Any, Any] | None:
    """The fake arguments and keywords of the node that Inductor is lowering, if it would call an out variant rightly.

    For an op with one result, it passes all the tensors first and then all other values, with lists taken apart. The
    values of keywords follow as more positional arguments, which the variant can drop only if none before was left out.
    For an op with several results, it makes no buffer for one that nothing uses.
    """
    from torch._inductor.virtualized import V

    graph: Any = V.graph
    node = getattr(graph, "current_node", None)
    if node is None or node.target is not overload or graph.cpp_wrapper or getattr(graph, "fx_wrapper", False):
        return None
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    result = node.meta["val"]
    numbers = (
        n for each in ([result] if isinstance(result, Tensor) else result) for n in (*each.shape, *each.stride())
    )
    if not all(type(number) is int for number in numbers) and (VERSION < (2, 16) or not isinstance(result, Tensor)):
        return None  # It fails to make a layout of symbolic sizes.
    if isinstance(result, Tensor):
        are_tensors = [isinstance(value, Tensor) for value in args]
        if are_tensors != sorted(are_tensors, reverse=True) or any(isinstance(value, list | tuple) for value in args):
            return None
        has_tensors = any(isinstance(leaf, Tensor) for leaf in T.utils._pytree.tree_leaves(dict(kwargs)))
        if kwargs and (has_tensors or len(args) < positional):
            return None
    elif len({user.args[1] for user in node.users if user.users}) < len(result):
        return None
    return args, kwargs
