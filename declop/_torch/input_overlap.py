"""A guard on where the inputs of a compiled function lie in memory, for those that an op writes to.

A graph is traced for inputs that overlap in one way, or not at all. Dynamo checks that distinct inputs stay distinct
objects, but not that they stay in distinct memory, so it would run the same graph for two views of one tensor.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import T, memory

Describe = Callable[[Sequence[Tensor], Sequence[bool]], object]


def guard(written: Sequence[Tensor], arguments: Sequence[Tensor], describe: Describe) -> None:
    """Compile again when `describe` changes its answer for the inputs behind these fake tensors. Only under Dynamo."""
    utils: Any = sys.modules.get("torch._dynamo.utils")
    if not (utils and utils.get_current_node()):
        return
    translator = getattr(T._dynamo.symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return
    written_storages, storages = (set(map(memory.storage_identity, each)) - {None} for each in (written, arguments))
    is_written = {}
    for node in translator.output.root_tracer.graph.find_nodes(op="placeholder"):
        source, fake = getattr(node.meta.get("grapharg"), "source", None), node.meta.get("example_value")
        if source is not None and isinstance(fake, Tensor) and memory.storage_identity(fake) in storages:
            is_written[source] = memory.storage_identity(fake) in written_storages
    if len(is_written) > 1 and any(is_written.values()):
        build = functools.partial(DECLOP_OVERLAP, inputs=tuple(is_written.items()), describe=describe)
        T._dynamo.guards.install_guard(T._guards.Guard(T._dynamo.source.GlobalStateSource(), build))


def DECLOP_OVERLAP(builder: Any, guard: Any, *, inputs: tuple[tuple[Any, bool], ...], describe: Describe) -> None:
    """Dynamo names a kind of guard after the function that builds it."""
    built = vars(builder).setdefault("declop_overlaps", set())
    if inputs in built:
        return
    built.add(inputs)
    sources, flags = zip(*inputs)
    expected = describe([builder.get(source) for source in sources], flags)
    names = ", ".join(builder.arg_ref(source.name) for source in sources)
    code = [f"___overlap(({names}), {flags}) == {expected}"]
    scope = {**T._dynamo.guards._get_closure_vars(), "___overlap": describe}
    builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars=scope)
