"""Reading and rewriting the graphs that Dynamo and export write, before autograd has seen them."""

from __future__ import annotations

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from . import T, compilers, keys, patches, tracing

SYMBOLIC: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NewGuard(Exception):
    """Code has branched on a dynamic size, where the graph can take no further guard."""


def name_of(node: Node) -> str:
    """That of the function, method or op that it calls."""
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def value_key(node: Node) -> str:
    """Dynamo and export keep the fake value of a node under different keys of its `meta`."""
    return "example_value" if "example_value" in node.meta else "val"


def value_of(node: Node) -> Any:
    return node.meta.get(value_key(node))


def is_plain_fake(value: Any) -> bool:
    """False for subclasses, for the wrappers of `torch.func`, and for sparse, nested and quantized tensors."""
    if type(value) is not compilers.TRACING_TENSORS[0]:
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def fake_mode_of(tensor: Any) -> Any:
    return tensor.fake_mode


def is_overload(target: object) -> bool:
    return isinstance(target, T._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, T._ops.HigherOrderOperator)


def writes(overload: Any) -> bool:
    return bool(overload._schema.is_mutable)


def returns_view(overload: Any) -> bool:
    return any(each.alias_info is not None for each in overload._schema.returns)


def keyword_only(overload: Any) -> set[str]:
    return {argument.name for argument in overload._schema.arguments if argument.kwarg_only}


@contextlib.contextmanager
def undecomposed(fake_mode: Any) -> Iterator[None]:
    """Compute on fake tensors so that a dispatch mode sees `linear` or `softmax` whole, whatever the shapes.

    Such ops are decomposed at the autograd key, which is left out here. Calls may fail, so their errors are not logged.
    """
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        with faking(fake_mode), torch.enable_grad(), keys.below_in_place():
            yield
    finally:
        logger.disabled = before


@contextlib.contextmanager
def faking(fake_mode: Any) -> Iterator[None]:
    """Compute on fake tensors beside a graph, which need not bind the data-dependent sizes that this makes."""
    shapes = fake_mode.shape_env
    private = shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext()
    with fake_mode, private, T._dispatch.python.enable_python_dispatcher():
        yield


def ignoring_guards(fake_mode: Any) -> contextlib.AbstractContextManager[object]:
    shapes = fake_mode.shape_env
    block: contextlib.AbstractContextManager[object] = shapes.suppress_guards() if shapes else contextlib.nullcontext()
    return block


def refusing_guards(fake_mode: Any) -> contextlib.AbstractContextManager[object]:
    """Raise `NewGuard` before the shape environment learns anything, except inside `ignoring_guards`."""
    shapes = fake_mode.shape_env
    return patches.refuse_guards(shapes, NewGuard) if shapes else contextlib.nullcontext()


def specialized(number: Any) -> Any:
    """The value of a Python float that Dynamo has made symbolic, with a guard on it. Anything else stays as it is."""
    if not isinstance(number, torch.SymFloat) or tracing.hint(number) is None:
        return number
    is_from_sizes = any(symbol.is_integer for symbol in number.node.expr.free_symbols)
    return number if is_from_sizes else float(number)


def compile_with(backend: str | Callable[..., Any], graph: GraphModule, inputs: list[Tensor], **settings: Any) -> Any:
    """`settings` are the `mode` and `options` of `torch.compile`, which has a wrapper that hands them to Inductor."""
    if backend == "inductor":
        return T._TorchCompileInductorWrapper(settings.get("mode"), settings.get("options"), None)(graph, inputs)
    return T._dynamo.lookup_backend(backend)(graph, inputs, **settings)


def rewritten(program: Any, rewrite: Callable[[GraphModule], None]) -> torch.export.ExportedProgram:
    """A new program that shares the weights of this one. `rewrite` must keep the names of the graph's outputs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch warns of a class that it uses itself
        module = copy.deepcopy(program.graph_module)
    # A copy renames nodes that are named after builtins, such as `input`, and the signature has the old names.
    for new, old in zip(module.graph.nodes, program.graph.nodes):
        new.name = old.name
    rewrite(module)
    module.recompile()
    updated: torch.export.ExportedProgram = program._update(module, copy.deepcopy(program.graph_signature))
    return updated
