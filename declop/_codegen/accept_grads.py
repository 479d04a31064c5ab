"""A quick test, as source, for gradients that need nothing done to them. All others go to `check_grads`.

Those are None, or a plain tensor of its argument's shape that is complex only if the argument is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import check_grads
from .._torch import guards, memory
from .._types.collections import Entries, Items
from .._types.kind import Kind, Namer, all_of
from .._types.records import Record
from .._types.unions import Union
from .node_variables import NodeVariables
from .source import Module
from .variables import names

_SEVERAL = """
    _d_in_order = _d_value if $type(_d_value) is $tuple else $in_order(_d_value, $names)
    if $len(_d_in_order) == $count:
        $grads = _d_in_order
        $accept
"""

_WITH_GUARD = """
    if $first.holds is not None and $first.holds($tensors):
        $accept
    if $test:
        if $first.is_unset:
            $first.set($tensors)
        $accept
"""


def _all_complex(ctx: Any) -> bool:
    return all(dtype.is_complex for dtype, _ in memory.edge_metadata(ctx))


def _all_fit(ctx: Any, grads: Any, shapes: Sequence[torch.Size | None]) -> bool:
    if type(grads) not in (list, tuple) or len(grads) != len(shapes):
        return False
    has_complex = False
    for grad, shape in zip(grads, shapes):
        if grad is not None:
            if type(grad) is not Tensor or grad.shape != shape:
                return False
            has_complex |= grad.is_complex()
    return not has_complex or _all_complex(ctx)


def _has_keys(grads: Any, keys: Sequence[object]) -> bool:
    return type(grads) is dict and grads.keys() == set(keys)


def _in_order(value: Any, words: Sequence[str]) -> Sequence[object]:
    """Gradients that came by name, if there is one for each of these arguments and no other."""
    named = check_grads.as_named(value) or {}
    return [named[word] for word in words] if named.keys() == set(words) else ()


class _FirstGrads:
    """The first gradients that fitted their saved arguments. One guard tells that later ones are just like them."""

    def __init__(self) -> None:
        self.holds: Callable[..., bool] | None = None
        self.is_unset = True

    def set(self, *tensors: Any) -> None:
        self.is_unset = False
        if all(guards.is_plain(t) and not t.is_complex() for t in tensors) and guards.can_guard(tensors):
            self.holds = guards.tensor_guard(tensors, with_sizes=True)


class _GradTests:
    def __init__(self, node: NodeVariables, name: Namer) -> None:
        self.node, self.name, self.inputs = node, name, iter(node.inputs)
        self.tests: list[str] = []
        self.entries: list[str] = []
        """One for each of the node's inputs."""

    def add(self, kind: Kind, source: str) -> bool:
        """For the gradient of one value. False if there is no quick test for it."""
        name, node = self.name, self.node
        if not kind.differentiable:
            return True
        if isinstance(kind, Union):
            options = [option for option in kind.members if option.differentiable]
            return len(options) == 1 and self.add(options[0], source)
        if isinstance(kind, Record):
            test, sources = kind.sources(source, name)
            self.tests.append(f"({source} is None or {test})")
            return all(map(self.add, kind.members, [f"(None if {source} is None else {inner})" for inner in sources]))
        tensor = next(self.inputs)
        shape = node.meta(tensor) if tensor in node.with_shape else tensor.each("{}.shape")
        test, entry = f"{name(type)}({source}) is {name(Tensor)} and {source}.shape == {shape}", source
        test += f" and (not {source}.is_complex() or {name(_all_complex)}(_d_ctx))"
        if isinstance(kind, Items):
            test = f"{name(_all_fit)}(_d_ctx, {source}, {shape})"
            entry = f"*({source} or [None] * {name(len)}({shape}))"
        elif isinstance(kind, Entries):
            keys = node.at[next(at for at, variable in node.at.items() if variable is tensor) - 1].name
            in_order = f"[{source}[_d_key] for _d_key in {keys}]"
            test = f"{name(_has_keys)}({source}, {keys}) and {name(_all_fit)}(_d_ctx, {in_order}, {shape})"
            entry = f"*({in_order} if {source} else [None] * {name(len)}({shape}))"
        self.tests.append(f"({source} is None or {test})")
        self.entries.append(entry)
        return True


def accepting(node: NodeVariables, module: Module) -> list[str]:
    """Lines that return the gradients in `_d_value` if they pass, and else fall through."""
    arguments = {p.name: p.kind for p in node.parameters if p.kind.differentiable}
    grads, found = [f"_d_for_{word}" for word in arguments], _GradTests(node, module.name)
    if not all(map(found.add, arguments.values(), grads)):
        return []
    test, accept = all_of(*found.tests), node.returning(*found.entries)
    if found.entries == grads and set(node.inputs).isdisjoint(node.with_shape):
        tensors = ", ".join(grads + names(node.inputs))
        lines = module.fill(_WITH_GUARD, first=_FirstGrads(), tensors=tensors, test=test, accept=accept)
    else:
        lines = [f"if {test}:", f"    {accept}"]
    if len(grads) == 1:
        return [f"{grads[0]} = _d_value", *lines]
    words, count = repr(tuple(arguments)), str(len(grads))
    return module.fill(
        _SEVERAL,
        in_order=_in_order,
        names=words,
        count=count,
        grads=", ".join(grads),
        accept=lines,
    )
