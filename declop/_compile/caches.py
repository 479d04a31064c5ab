"""What declop adds to the keys of the compilers' disk caches, which know an op only by its name.

Inductor's key is of a traced graph, so it lacks only each op's schema and tags, and what its fake returned.

AOTAutograd's key is of Dynamo's graph, from before any `backward` or inlined `forward` was traced. So each distinct
call that Dynamo has met is traced once more, with its backward pass, and the key gets a hash of that trace. Whatever
the rules read, from wherever, shows there. Under `torch.func` or with Tensor subclasses a call cannot be traced apart
from its surroundings, and then the whole graph is.

A method that bakes in a new value in every run never hits the cache. Warm starts save less under `torch.func`, with
subclasses, with `existing=` and with sizes that depend on data.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._dispatch import kernels, registry
from .._dispatch.operator import Operator
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, compilers, keys, library, transforms, triton
from . import functional_variant, invalidation, out_variant

if TYPE_CHECKING:
    from .._torch.disk_caches import FreshInputs


@dataclasses.dataclass
class _Input:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class _TracedCalls:
    """The distinct calls that Dynamo has met in one compile."""

    def __init__(self) -> None:
        self.calls: dict[str, tuple[Operator, Flat]] = {}
        self.need_whole_graph = False
        self.is_closed = False
        """Later calls come from traces that a hit would have spared, so they must not change a key."""
        self.hash: str | None = None


_met: weakref.WeakKeyDictionary[object, _TracedCalls] = weakref.WeakKeyDictionary()


def _current() -> _TracedCalls:
    guard = compilers.current_compile()
    return _TracedCalls() if guard is None else _met.setdefault(guard, _TracedCalls())


def note(operator: Operator, where: object, flat: Flat) -> None:
    """A call on fake tensors has reached a dispatch key, a mode or a Tensor subclass."""
    invalidation.note_traced(operator)
    met, tensors = _current(), tensors_in(flat)
    if met.is_closed:
        return
    has_other_autograd = operator.definition.identity.existing or kernels.replaces_autograd(
        operator, keys.backend_of(tensors)
    )
    if has_other_autograd or transforms.active() or autograd.in_dual_level() or not all(map(_is_plain, tensors)):
        met.need_whole_graph = True
    elif where == "Autograd" or not isinstance(where, str):
        trains = where == "Autograd" and torch.is_grad_enabled()
        call = map_slots(lambda t: _Input(t.shape, t.stride(), t.dtype, t.device, trains and t.requires_grad), flat)
        text = repr((operator.qualname, call))
        if trains or not any(known.replace("requires_grad=True", "requires_grad=False") == text for known in met.calls):
            met.calls[text] = operator, call


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in compilers.TRACING_TENSORS and tensor.layout is torch.strided and not tensor.is_nested


def describe(key: object, graph: object) -> list[object]:
    """Empty for a graph that does not depend on declop."""
    from .._torch import disk_caches

    nodes = list(compilers.nodes_in(graph))
    found: list[object] = [line for node in nodes for line in _describe_node(node)]
    if found or _current().calls or _current().need_whole_graph:  # An inlined op has left only its Triton kernels.
        found += [line for node in nodes for line in triton.autotune_settings(node)]
    if disk_caches.is_before_autograd(key) and (found or _current().need_whole_graph):
        try:
            found.append(_hash_of_rules(key, graph, nodes))
        except Exception as error:  # If the fault is the program's, the real trace will report it.
            raise disk_caches.Bypass(f"declop cannot trace the rules of this graph's ops: {error!r}") from error
    return [_own_code(), *found] if found else []


def _overloads_in(node: torch.fx.Node) -> Iterator[library.Overload]:
    """declop's, and the helper ops. A higher-order op, such as auto_functionalized, has the op among its arguments."""
    for value in (node.target, *node.args):
        for overload in compilers.overloads_of(value):
            if overload.name() in registry.registrations or overload.namespace in (
                "declop",
                functional_variant.NAMESPACE,
            ):
                yield overload


def _describe_node(node: torch.fx.Node) -> Iterator[str]:
    for overload in _overloads_in(node):
        tags = sorted(tag.name for tag in overload.tags)
        yield f"{library.schema_of(overload)} {tags} {compilers.describe_value(node.meta.get('val'))}"
        if out_variant.exists(overload):
            yield "with an out variant"


def _hash_of_rules(key: object, graph: Any, nodes: list[torch.fx.Node]) -> str:
    from .._torch import disk_caches

    met, fresh = _current(), disk_caches.FreshInputs()
    met.is_closed = True
    known = {operator.overload.overloadpacket for operator, _ in met.calls.values()}
    is_covered = all(overload.overloadpacket in known for node in nodes for overload in _overloads_in(node))
    if is_covered and not met.need_whole_graph and all(node.target is not torch.autograd.grad for node in nodes):
        with contextlib.suppress(disk_caches.Bypass):  # A size depends on data, and only the whole graph gives it.
            met.hash = met.hash or _hash_of_calls(list(met.calls.values()), disk_caches.FreshInputs())
            return met.hash
    inputs = list(map(fresh.like, disk_caches.inputs_of(key)))
    return disk_caches.hash_of_trace(lambda *args: graph(*args), inputs, fresh.mode)


def _hash_of_calls(calls: list[tuple[Operator, Flat]], fresh: FreshInputs) -> str:
    from .._torch import disk_caches

    values: list[object] = []

    def call_each(*inputs: object) -> list[Tensor]:
        remaining, outputs = iter(inputs), []
        for operator, flat in calls:
            signature = operator.signature
            flat = map_slots(lambda _: next(remaining), flat, kind=_VARYING)
            flat = map_slots(torch.clone, flat, signature.mutable)
            with keys.without_autocast():
                returns = operator.call(flat)
            residuals = [i for i in range(len(returns)) if i not in signature.differentiable_returns]
            outputs += tensors_in(map_slots(Tensor.detach, returns, residuals)) + pick(flat, signature.mutable)
            values.append(compilers.describe_value(returns))
        return outputs

    inputs = [
        fresh.empty(leaf.shape, leaf.strides, leaf.requires_grad, dtype=leaf.dtype, device=leaf.device)
        if isinstance(leaf, _Input)
        else fresh.number(leaf)
        for _, flat in calls
        for leaf in tensors_in(flat, _VARYING)
    ]
    return disk_caches.hash_of_trace(call_each, inputs, fresh.mode) + repr(values)


_VARYING: Any = (_Input, torch.SymInt, torch.SymFloat, torch.SymBool)


@functools.cache
def _own_code() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
