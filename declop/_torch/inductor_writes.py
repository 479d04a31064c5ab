"""Preparing Inductor's graph for the pass that turns `auto_functionalized` nodes into calls that write in place."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import T, compilers, inductor_variants, tracing

MayOverlap = Callable[[Tensor, Tensor], bool]


def is_wrapper(node: Node, overloads: Container[object]) -> bool:
    wrappers = T.ops.higher_order.auto_functionalized, T.ops.higher_order.auto_functionalized_v2
    return node.target in wrappers and node.args[0] in overloads


def prepare(graph: Graph, overloads: Container[object], may_overlap: MayOverlap) -> None:
    for node in list(graph.nodes):
        if is_wrapper(node, overloads):
            if node.kwargs.get("_all_bases") == []:
                _unwrap(node)
            else:
                _restore_offsets(node)
                _copy_what_is_returned(node)
                _copy_what_is_read(node, may_overlap)
    inductor_variants.choose(graph, may_overlap)


def without_unused_nodes(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A dynamic slice leaves an unused size behind, and asking a tensor for its tangent leaves an unused alias."""
    for node in reversed(module.graph.nodes):
        is_arithmetic = node.op == "call_function" and getattr(node.target, "__module__", "") == "_operator"
        # A `getitem` may be where a size that depends on data comes from.
        is_size = node.target is not operator.getitem and isinstance(node.meta.get("val"), torch.SymInt)
        if not node.users and ((is_arithmetic and is_size) or node.target is torch.ops.aten.alias.default):
            module.graph.erase_node(node)
    module.recompile()
    return module


def _written_arguments(overload: Any, kwargs: Any) -> dict[str, Any]:
    """By name, from the keywords of a wrapper. The second wrapper holds bases, and how to make the views of them."""
    wrapping = T._higher_order_ops.auto_functionalize
    names, types = wrapping.get_mutable_args(overload)
    if "_all_bases" not in kwargs:
        return {name: kwargs[name] for name in names}
    views = wrapping.read_view_information_from_args(names, types, dict(kwargs), kwargs["_all_bases"])

    def view_of(info: Any) -> Any:
        if isinstance(info, list):
            return list(map(view_of, info))
        return None if info is None else info.regenerate_view(kwargs["_all_bases"])

    return {name: view_of(info) for name, info in views.items()}


def _insert_before(node: Node, op: Any, *args: Any) -> Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, args)
    new.meta["val"] = op(*map_arg(args, lambda source: source.meta["val"]))
    return new


def _restore_offsets(node: Node) -> None:
    """Earlier passes replace a copy by its source, even if that is a view which starts elsewhere in its storage.

    The wrapper finds what to write by the storage offsets that were traced, so such a base is copied after all.
    """
    bases: Any = node.kwargs.get("_all_bases")
    if not bases:
        return
    recorded = node.meta.get("eager_input_vals")
    traced = recorded[1]["_all_bases"] if recorded else node.meta["val"][-len(bases) :]

    def restored(base: Node, expected: Tensor) -> Node:
        if tracing.surely(base.meta["val"].storage_offset() == expected.storage_offset()):
            return base
        return _insert_before(node, torch.ops.aten.clone.default, base)

    with T._inductor.virtualized.V.fake_mode:
        node.update_kwarg("_all_bases", list(map(restored, bases, traced)))


def _base_of_result(node: Any) -> int | None:
    """For a node that picks the new value of a base from a wrapper's results, the position of that base."""
    wrapper = node.args[0] if node.target is operator.getitem else None
    if wrapper is None or wrapper.target is not T.ops.higher_order.auto_functionalized_v2:
        return None
    position: int = node.args[1] - len(wrapper.meta["val"]) + len(wrapper.kwargs["_all_bases"])
    return position if position >= 0 else None


def _is_overwritten_later(result: Node) -> bool:
    """Whether this new value would lie in an input of the graph, which is given yet another value at the end."""
    source: Any = result
    while (position := _base_of_result(source)) is not None:
        source = source.args[0].kwargs["_all_bases"][position]
    copies = (user for user in source.users if user.target is torch.ops.aten.copy_.default and user.args[0] is source)
    return any(copy.args[1] is not result for copy in copies)


def _copy_what_is_returned(node: Node) -> None:
    """Inductor writes in place to an input even if the graph returns that value, or saves it for the backward pass,
    and then writes to the input again."""
    storage_of = T._inductor.fx_utils.get_node_storage
    for result in list(node.users):
        position = _base_of_result(result)
        if position is None or not _is_overwritten_later(result):
            continue
        if storage_of(result) in map(storage_of, node.graph.output_node().all_input_nodes):
            bases: Any = list(node.kwargs["_all_bases"])  # type: ignore[arg-type]
            with T._inductor.virtualized.V.fake_mode:
                bases[position] = _insert_before(node, torch.ops.aten.clone.default, bases[position])
            node.update_kwarg("_all_bases", bases)


def _copy_what_is_read(node: Node, may_overlap: MayOverlap) -> None:
    """Earlier passes drop clones and merge equal tensors, so a tensor that is read may now be one that is written."""
    overload: Any = node.args[0]
    with T._inductor.virtualized.V.fake_mode:
        arguments = _written_arguments(overload, map_arg(node.kwargs, lambda source: source.meta.get("val")))
        written = [value for value in T.utils._pytree.tree_leaves(arguments) if isinstance(value, Tensor)]

        def apart(source: Node) -> Node:
            value = source.meta.get("val")
            if not isinstance(value, Tensor) or not any(may_overlap(value, tensor) for tensor in written):
                return source
            return _insert_before(node, torch.ops.aten.clone.default, source)

        for argument in overload._schema.arguments:
            if argument.name in node.kwargs and argument.name not in arguments:
                node.update_kwarg(argument.name, map_arg(node.kwargs[argument.name], apart))


def _unwrap(node: Node) -> None:
    """A call that was given nothing to write is an ordinary one. Inductor fails on its wrapper."""
    overload: Any = node.args[0]

    def call(wrapped: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, arguments = {**wrapped, **_written_arguments(overload, wrapped)}, overload._schema.arguments
        keywords = {argument.name: given[argument.name] for argument in arguments if argument.kwarg_only}
        return tuple(given[argument.name] for argument in arguments if not argument.kwarg_only), keywords

    node.target, (node.args, node.kwargs) = overload, call(node.kwargs)
    if "eager_input_vals" in node.meta:  # the strides that the kernel must get
        node.meta["eager_input_vals"] = call(node.meta["eager_input_vals"][1])
    if len(overload._schema.returns) < 2:
        node.meta["val"] = node.meta["val"][0]
        for user in [user for user in node.users if user.target is operator.getitem]:
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)
        if "unbacked_bindings" in node.meta:
            node.meta["unbacked_bindings"] = {s: path[1:] for s, path in node.meta["unbacked_bindings"].items()}


_written_lazily: weakref.WeakSet[object] = weakref.WeakSet()


def note_lazy_write(view: Tensor) -> None:
    """Remember a traced write through a conjugate or negative view, for `has_unusable_base`.

    After such a write the base is itself a conjugate or negative view in the graph, though its fake tensor is not.
    """
    if compilers.is_functional(view):
        _written_lazily.add(view.untyped_storage())


def has_unusable_base(tensor: Tensor) -> bool:
    """The wrapper takes a view again from its base. It would write to the wrong part if that does not start where the
    storage does, and it fails on a base that is a conjugate or negative view."""
    base = T._higher_order_ops.auto_functionalize.get_base(tensor) if compilers.is_functional(tensor) else None
    if base is None:
        return False
    return base.untyped_storage() in _written_lazily or not tracing.surely(base.storage_offset() == 0)


def storage_offset(tensor: object) -> object:
    """The lowering of `sym_storage_offset`, which is the value that tracing found."""
    offset = T._inductor.virtualized.V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset
