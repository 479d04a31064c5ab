"""Repairs to how Inductor lowers an op that has effects or draws, which reaches it inside a higher-order op."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import VERSION

_WRAPPERS = ("with_effects", "run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state")
_served: set[object] = set()


def repair_lowerings(overload: object) -> None:
    """Nothing happens unless Inductor is loaded, and nothing changes for other ops than those given here."""
    _served.add(overload)
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    for name in _WRAPPERS if hasattr(lowering, "lowerings") else ():
        wrapper = getattr(torch.ops.higher_order, name, None)
        plain = lowering.lowerings.get(wrapper)
        if plain is not None and not hasattr(plain, "is_repaired"):
            lowering.lowerings[wrapper] = _repaired(lowering, plain, name == "with_effects")


def _repaired(lowering: Any, plain: Callable[..., object], is_effect: bool) -> Callable[..., object]:
    @functools.wraps(plain)
    def lower(*args: object, **kwargs: object) -> object:
        graph = lowering.V.graph
        op = next((arg for arg in args if isinstance(arg, torch._ops.OpOverload)), None)
        if op not in _served:
            return plain(*args, **kwargs)
        args, kwargs = _laid_out(lowering, op, args, kwargs)
        before, count = list(graph.effectful_ops.values()), len(graph.operations)
        result = plain(*args, **kwargs)
        # These versions file the order of effects under names that their scheduler never looks up.
        for operation in graph.operations[count:] if is_effect and VERSION < (2, 16) else ():
            graph.additional_buffer_deps[operation.get_operation_name()].update(last.get_name() for last in before)
        return result

    vars(lower)["is_repaired"] = True
    return lower


def _laid_out(lowering: Any, op: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Inductor heeds the op's tag for strides only where the op is the node's own target."""
    node, constraint = lowering.V.graph.current_node, lowering.maybe_layout_constraints(op)
    if constraint is None:
        return args, kwargs

    def constrained(value: Any, source: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([constrained(*pair) for pair in zip(value, source)])
        traced = source.meta.get("val") if isinstance(source, torch.fx.Node) else None
        if not (isinstance(traced, Tensor) and isinstance(value, lowering.TensorBox)):
            return value
        if constraint in (lowering.constrain_to_fake_tensors, lowering.constrain_to_fx_strides):
            value = lowering.constrain_to_fake_tensor(value, traced)
        else:
            value = lowering.ir.ExternKernel.require_contiguous_strides(value)
        return value if isinstance(value, lowering.TensorBox) else lowering.TensorBox(value)

    start = [arg is op for arg in args].index(True)
    own = constrained(args[start:], node.args[start:])
    return (*args[:start], *own), {name: constrained(value, node.kwargs.get(name)) for name, value in kwargs.items()}
