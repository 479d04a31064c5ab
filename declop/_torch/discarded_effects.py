"""Taking the effects of an abandoned piece of a trace out of the graph.

Unused ops are dropped from a graph, but those with effects are not: each takes a token from the one before it. The
tracer holds the last token and expects the chain to be there, so each link stays, and gets an op that does nothing.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from . import C


@contextlib.contextmanager
def on_error() -> Iterator[None]:
    """If the block raises, the ops with effects that it has recorded will not run."""
    mode = C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY)
    nodes = mode.tracer.graph.nodes if mode else ()
    count = len(nodes)
    try:
        yield
    except Exception:
        for node in list(itertools.islice(reversed(nodes), len(nodes) - count)):
            if getattr(node.target, "__name__", None) == "with_effects":
                _disarm(node)
        raise


def _disarm(node: Any) -> None:
    token, example = node.args[0], node.meta["val"][0]
    with node.graph.inserting_before(node):
        empty = node.graph.call_function(torch.ops.aten.empty.memory_format, ([0],), {"device": example.device})
    empty.meta.update(node.meta, val=example)
    node.args, node.kwargs = (token, torch.ops.declop.in_order.default, empty, []), {}
    node.meta["val"] = example, example
