"""Letting Inductor run the functional variant of an op in place.

A variant copies the tensors that its op writes, and returns their new values last. It stays in the graph as it is, so
that every pass sees its draws and effects. Just before Inductor's own pass for in-place ops, `choose` marks the written
tensors whose old values nothing reads any more. The variant's lowering then calls a second op that makes no copies,
tells the scheduler of the writes, and gives those same tensors as the new values.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import T, memory, tracing

_MARK = "declop_in_place"


class InPlaceForm(NamedTuple):
    overload: Any
    """It has the variant's schema, but writes to its arguments and returns no new values."""
    written: Sequence[int]
    """The positions of those arguments in the schema, in the order of the new values."""


FORMS: dict[object, InPlaceForm] = {}
"""By variant."""


class _VariantCall:
    def __init__(self, node: Node) -> None:
        has_token = node.target is T.ops.higher_order.with_effects
        self.node, self.variant = node, node.args[1] if has_token else node.target
        arguments = node.args[2:] if has_token else node.args
        self.written: list[Node] = _written(self.variant, arguments, node.kwargs)
        self.read = _leaves(node, arguments)
        count = _return_count(self.variant) + has_token
        lists = _items(node, count - 1) if count > 1 else [node]
        self.new = [[new for each in lists for new in _items(each, index)] for index in range(len(self.written))]
        """For each written tensor, the nodes that give its new value."""

    @staticmethod
    def is_one(node: Node) -> bool:
        has_token = node.target is T.ops.higher_order.with_effects
        return node.op == "call_function" and (node.args[1] if has_token else node.target) in FORMS


def _return_count(variant: Any) -> int:
    return len(variant._schema.returns)


def _leaves(node: Node, arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg((arguments, node.kwargs), found.append)
    return found


def _items(node: Node, index: int) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def _written(variant: Any, args: Sequence[Any], kwargs: Any) -> list[Any]:
    names = [argument.name for argument in variant._schema.arguments]
    slots = [args[at] if at < len(args) else kwargs.get(names[at]) for at in FORMS[variant].written]
    entries = (entry for slot in slots for entry in (slot if isinstance(slot, list | tuple) else [slot]))
    return [entry for entry in entries if entry is not None]


def _storage(node: object) -> int | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return memory.storage_identity(value) if isinstance(value, Tensor) else None


def _is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _is_view(node: Node) -> bool:
    return node.op == "call_function" and _storage(node) is not None and _storage(node) == _storage(_first(node))


def _first(node: Node) -> Any:
    return node.args[0] if node.args else None


def _is_write_back(node: Node) -> bool:
    """One of the nodes with which a graph ends, to give an input its new value."""
    return node.target is torch.ops.aten.copy_.default and _is_input(_first(node))


class _Uses:
    """Who reads which memory, in a graph that is still functional."""

    def __init__(self, graph: Graph) -> None:
        self.reinplace = T._inductor.fx_passes.reinplace
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.sharing: dict[int | None, list[Node]] = {}
        for node in graph.nodes:
            self.sharing.setdefault(_storage(node), []).append(node)
        self.write_backs = [node for node in graph.nodes if _is_write_back(node)]

    def readers(self, tensor: Node, after: Node) -> list[Node]:
        users = dict.fromkeys(user for node in self.sharing[_storage(tensor)] for user in node.users)
        return [user for user in users if self.order[user] > self.order[after] and self._reads(user, tensor)]

    def _reads(self, user: Node, tensor: Node) -> bool:
        if _is_write_back(user):
            return _storage(user.args[1]) == _storage(tensor)
        return not (user.target in self.reinplace.META_ONLY_OPS or _is_view(user))

    def may_be_input(self, tensor: Node) -> bool:
        """Whether it is an input, or may become one when other nodes are made to write in place."""
        origin = self.sharing[_storage(tensor)][0]
        while origin.target is operator.getitem:
            origin = _first(origin)
        return _is_input(origin) or (bool(self.write_backs) and self._may_write(origin))

    def _may_write(self, node: Node) -> bool:
        tables = self.reinplace.inplaceable_ops, self.reinplace.inplaceable_foreach_ops, FORMS
        return isinstance(node.target, T._ops.HigherOrderOperator) or any(node.target in table for table in tables)

    def outlives_graph(self, new: Node, seen: set[Node]) -> bool:
        """Whether a value, or one that may take its memory, is needed once the inputs get their new values."""
        if new in seen:
            return False
        seen.add(new)
        readers = self.readers(new, new)
        if any(reader.op == "output" for reader in readers) or sum(map(_is_write_back, readers)) > 1:
            return True
        later = (value for reader in readers if self._may_write(reader) for value in self._successors(reader, new))
        return any(self.outlives_graph(value, seen) for value in later)

    def _successors(self, node: Node, tensor: Node) -> Iterator[Node]:
        if _VariantCall.is_one(node):
            call = _VariantCall(node)
            yield from (n for old, new in zip(call.written, call.new) if _storage(old) == _storage(tensor) for n in new)
        elif "_all_bases" in node.kwargs:
            bases: Any = node.kwargs["_all_bases"]
            for index, base in enumerate(bases, len(node.meta["val"]) - len(bases)):
                yield from _items(node, index) if _storage(base) == _storage(tensor) else ()
        elif _storage(node) is None:
            yield from (user for user in node.users if _storage(user) is not None)
        elif _storage(_first(node)) == _storage(tensor):
            yield node

    def destinations(self, new: Node) -> set[int | None]:
        """The storages of the inputs that get this value, or one that may take its memory."""
        seen: set[Node] = set()
        self.outlives_graph(new, seen)
        return {_storage(_first(each)) for node in seen for each in self.readers(node, node) if _is_write_back(each)}


def choose(graph: Graph, may_overlap: Callable[[Tensor, Tensor], bool]) -> None:
    calls = [_VariantCall(node) for node in graph.nodes if _VariantCall.is_one(node)]
    if not calls or T._inductor.config.cpp_wrapper or T._inductor.virtualized.V.aot_compilation is True:
        return
    uses, scatters, values = _Uses(graph), list[Node](), set[int | None]()
    with T._inductor.virtualized.V.fake_mode:
        for call in calls:
            found = [_scatters_if_in_place(uses, call, index, may_overlap) for index in range(len(call.written))]
            if any(each is not None for each in found):
                call.node.meta[_MARK] = [each is not None for each in found]
                scatters += [scatter for each in found for scatter in each or ()]
                values.update(_storage(new) for nodes in call.new for new in nodes)
                _register_lowering(call.variant)
        for scatter in scatters:
            _scatter_in_place(scatter)
    for node in uses.write_backs:
        target, source = _first(node), node.args[1]
        if isinstance(source, Node) and _is_view(source) and _storage(source) in values:
            with graph.inserting_before(node):
                checked = graph.call_function(_lowering(_input_if_same, target), (source,))
            checked.meta["val"] = source.meta["val"]
            node.update_arg(1, checked)


def _scatters_if_in_place(
    uses: _Uses, call: _VariantCall, index: int, may_overlap: Callable[[Tensor, Tensor], bool]
) -> list[Node] | None:
    """None if a written tensor must be copied. Else the node, if any, that puts its new value back into its base."""
    tensor, new = call.written[index], call.new[index]
    storage, value = _storage(tensor), tensor.meta["val"]
    if storage is None or len(new) > 1 or any(tracing.surely(step == 0) for step in value.stride()):
        return None
    sharing = [other for other in call.read if _storage(other) == storage]
    if sum(_storage(other) == storage for other in call.written) > 1:
        return None
    if sum(other is tensor or may_overlap(value, other.meta["val"]) for other in sharing) > 1:
        return None
    readers = uses.readers(tensor, call.node)
    if readers and not (
        new and readers == uses.readers(new[0], call.node) and _puts_back(uses, readers, tensor, new[0])
    ):
        return None
    inputs = [node for node in uses.sharing[storage] if _is_input(node)]
    if inputs and (len(inputs) > 1 or not any(_first(node) is inputs[0] for node in uses.write_backs)):
        return None
    if uses.may_be_input(tensor):
        for result in readers or new:
            destinations = uses.destinations(result) | {_storage(node) for node in inputs}
            if uses.outlives_graph(result, set()) or len(destinations) > 1:
                return None
    return readers


def _puts_back(uses: _Uses, readers: Sequence[Node], tensor: Node, new: Node) -> bool:
    """Whether the only reader is a scatter of the new value into the very elements of the old one."""
    scatter: Any = readers[0]
    if len(readers) > 1 or scatter.target is not uses.reinplace._generalized_scatter:
        return False
    base, source, steps = scatter.args

    def value_of(node: Node) -> Any:
        return node.meta["val"]

    def if_in_place(node: Any) -> Any:
        if node is new:
            return value_of(tensor)
        return node.target(if_in_place(node.args[0]), *map_arg(node.args[1:], value_of), **node.kwargs)

    if _storage(base) != _storage(tensor) or _storage(source) != _storage(new):
        return False
    try:
        found, place = if_in_place(source), value_of(base)
        for step in steps:
            place = step.target(place, *map_arg(step.args, value_of), **step.kwargs)
    except Exception:  # The old value has strides that allow no such view.
        return False
    ours, theirs = ([each.storage_offset(), each.numel(), *each.shape, *each.stride()] for each in (found, place))
    pairs = [*zip(ours, theirs), (found.numel(), value_of(tensor).numel())]
    is_same_memory = memory.storage_identity(found) == _storage(tensor) and found.dtype is place.dtype
    return is_same_memory and len(ours) == len(theirs) and all(tracing.surely(a == b) for a, b in pairs)


def _scatter_in_place(scatter: Any) -> None:
    base, source, steps = scatter.args
    place = base
    with scatter.graph.inserting_before(scatter):
        for step in steps:
            value = step.target(*map_arg((place, *step.args), lambda node: node.meta["val"]), **step.kwargs)
            place = scatter.graph.call_function(step.target, (place, *step.args), step.kwargs)
            place.meta["val"] = value
    scatter.target, scatter.args = _lowering(_base_with), (base, place, source)


# Lowerings. They get Inductor's own values.


def _lowering(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """A target for a node, which Inductor calls when it lowers that node."""

    @functools.wraps(function)
    def target(*args: object) -> Any:
        return function(*first, *args)

    vars(target)["_inductor_lowering_function"] = True
    return target


def _is_same(first: Any, second: Any) -> bool:
    ir = T._inductor.ir
    if not (ir.is_storage_and_layout(first) and ir.is_storage_and_layout(second)):
        return False
    found = [ir.as_storage_and_layout(each) for each in (first, second)]
    ours, theirs = ((s.get_name(), at.dtype, at.offset, list(at.size), list(at.stride)) for s, at in found)
    return ours == theirs


def _base_with(base: Any, place: Any, source: Any) -> Any:
    """The kernel has written to `place`, unless Inductor gave it a copy with other strides."""
    if not _is_same(place, source):
        T._inductor.lowering.lowerings[torch.ops.aten.copy_.default](place, source)
    return base


def _input_if_same(target: Node, source: Any) -> Any:
    """Inductor drops a write-back only if it gets one object twice."""
    own = T._inductor.virtualized.V.graph.env[target]
    return own if _is_same(own, source) else source


def _register_lowering(variant: Any) -> None:
    T._inductor.lowering.lowerings[variant] = functools.partial(_lower, variant)


def _lower(variant: Any, *args: Any, **kwargs: Any) -> Any:
    ir, lowering, graph = T._inductor.ir, T._inductor.lowering, T._inductor.virtualized.V.graph
    node = graph.current_node
    if _MARK not in node.meta:
        return lowering.fallback_handler(variant, add_to_fallback_set=False)(*args, **kwargs)
    traced = node.meta["val"] if node.target is variant and _return_count(variant) == 1 else node.meta["val"][-1]
    names = [argument.name for argument in variant._schema.arguments]
    given, new, marks = dict(zip(names, args), **kwargs), list[Any](), zip(node.meta[_MARK], traced)

    def own(slot: Any) -> Any:
        if slot is None or isinstance(slot, list | tuple):
            return slot and list(map(own, slot))
        is_in_place, value = next(marks)
        tensor = slot if is_in_place else lowering.constrain_to_fake_tensor(lowering.clone(slot), value)
        tensor = ir.ExternKernel.realize_input(tensor)
        new.append(slot if is_in_place and _is_same(slot, tensor) else ir.TensorBox(tensor))
        graph.mark_buffer_mutated(tensor.get_name())  # Whatever has read it lazily so far is computed now.
        return new[-1]

    for name in (names[at] for at in FORMS[variant].written if names[at] in given):
        given[name] = own(given[name])
    count, positional = len(graph.operations), [given.pop(name) for name in names[: len(args)]]
    returns = lowering.fallback_handler(FORMS[variant].overload, add_to_fallback_set=False)(*positional, **given)
    kernel = next(each for each in graph.operations[count:] if isinstance(each, ir.FallbackKernel))
    for tensor in new:
        kernel.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=tensor.get_device()), tensor, kernel))
    return new if _return_count(variant) == 1 else (*returns[:-1], new)
