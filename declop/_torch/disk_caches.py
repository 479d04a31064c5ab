"""Tracing a function as AOTAutograd would, and hashing the graph as Inductor would, to get a key for their caches.

This is imported only while one of them makes a key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache
from torch.fx.experimental.symbolic_shapes import DimDynamic

from . import T, tracing

Bypass = autograd_cache.BypassAOTAutogradCache


def is_before_autograd(key: object) -> bool:
    """Whether this is AOTAutograd's key, of Dynamo's graph. Inductor's is of a graph that AOTAutograd has traced."""
    return isinstance(key, autograd_cache.AOTAutogradCacheDetails)


def inputs_of(key: Any) -> list[Any]:
    return list(key.example_inputs)


class FreshInputs:
    """Makes inputs like a compile's own in another fake mode, so that a trace adds no guards or symbols to it."""

    def __init__(self) -> None:
        self.mode: Any = tracing.new_fake_mode()
        self._symbols: dict[object, torch.SymInt] = {}

    def number(self, value: Any) -> Any:
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        hint, shapes = value.node.hint, self.mode.shape_env
        if hint is None:
            raise Bypass("an input has a size that depends on data")
        if not isinstance(value, torch.SymInt) or value.node.expr.is_number:
            return hint
        if value.node.expr not in self._symbols:
            source: Any = ConstantSource(f"size{len(self._symbols)}")
            symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, positive=True if hint >= 0 else None)
            self._symbols[value.node.expr] = shapes.create_symintnode(symbol, hint=hint, source=source)
        return self._symbols[value.node.expr]

    def empty(self, shape: Sequence[Any], strides: Sequence[Any], requires_grad: bool, **options: Any) -> Tensor:
        with self.mode:
            tensor = torch.empty_strided(list(map(self.number, shape)), list(map(self.number, strides)), **options)
        return tensor.requires_grad_(requires_grad)

    def like(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return self.number(value)
        if tracing.is_wrapper(value) or value.layout is not torch.strided:
            return self.mode.from_tensor(value)
        return self.empty(value.shape, value.stride(), value.requires_grad, dtype=value.dtype, device=value.device)


class _GraphCaptured(BaseException):
    """Ends AOTAutograd's work once it has traced."""


def _capture(graph: torch.fx.GraphModule, *args: object, **kwargs: object) -> NoReturn:
    raise _GraphCaptured(graph)


def hash_of_trace(function: Callable[..., object], inputs: Sequence[object], mode: Any) -> str:
    """A hash of the forward and backward graph, with its constants and Triton kernels, and the sizes that it is for."""
    context, outer = T._guards.TracingContext(mode), T._guards.TracingContext.try_get()
    if outer is not None:  # What the trace reads must be guarded, since after a hit nothing else will read it.
        context.guards_context = outer.guards_context
    try:
        with T._guards.tracing(context), torch.enable_grad():
            options: Any = {"fw_compiler": _capture, "partition_fn": _capture, "enable_log": False, "dynamic": True}
            aot_autograd.aot_function(function, **options)(*inputs)
    except _GraphCaptured as captured:
        [graph] = captured.args
    graph.recompile()
    details: Any = codecache.FxGraphHashDetails(graph, [], {}, [])
    details.size_guards = [str(guard.expr) for guard in mode.shape_env.guards]
    return str(codecache.FxGraphCachePickler(graph, bool(details.user_defined_triton_source)).get_hash(details))
