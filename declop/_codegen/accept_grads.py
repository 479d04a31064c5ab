"""Accepting what `backward` returns: a quick test, as source, for gradients that plainly fit their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import guards, memory
from .._types.collections import Items
from .._types.kind import Kind, Namer, all_of, tupled
from .._types.records import Record
from .._types.unions import Union
from .layout import Layout
from .source import indented
from .variables import names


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


def _in_order(value: Any, words: Sequence[str]) -> Sequence[object]:
    """Gradients that came by name, if there is one for each of these arguments and no other."""
    named = value if type(value) is dict else value._asdict() if hasattr(value, "_fields") else {}
    return [named[word] for word in words] if named.keys() == set(words) else ()


class _Precedent:
    """The first gradients that fitted their saved arguments. One guard tells that later ones are just like them."""

    def __init__(self) -> None:
        self.holds: Callable[..., bool] | None = None
        self.is_open = True

    def set(self, *tensors: Any) -> None:
        self.is_open = False
        if all(guards.is_plain(t) and not t.is_complex() for t in tensors) and guards.can_guard(tensors):
            self.holds = guards.tensor_guard(tensors, with_sizes=True)


class _Tests:
    def __init__(self, layout: Layout, name: Namer) -> None:
        self.layout, self.name, self.inputs = layout, name, iter(layout.inputs)
        self.tests: list[str] = []
        self.entries: list[str] = []
        """One for each of the node's inputs."""

    def add(self, kind: Kind, source: str) -> bool:
        """For the gradient of one value. False if there is no quick test for it."""
        name, layout = self.name, self.layout
        if not kind.differentiable:
            return True
        if isinstance(kind, Union):
            options = [option for option in kind.members if option.differentiable]
            return len(options) == 1 and self.add(options[0], source)
        if isinstance(kind, Record):
            test, sources = kind.sources(source, name)
            self.tests.append(f"({source} is None or {test})")
            return all(map(self.add, kind.members, [f"(None if {source} is None else {inner})" for inner in sources]))
        part = next(self.inputs)
        shape = layout.measure(part).name if part in layout.shaped else part.each("{}.shape")
        test, entry = f"{name(type)}({source}) is {name(Tensor)} and {source}.shape == {shape}", source
        test += f" and (not {source}.is_complex() or {name(_all_complex)}(_d_ctx))"
        if isinstance(kind, Items):
            test = f"{name(_all_fit)}(_d_ctx, {source}, {shape})"
            entry = f"*({source} or [None] * {name(len)}({shape}))"
        self.tests.append(f"({source} is None or {test})")
        self.entries.append(entry)
        return True


def accepting(layout: Layout, name: Namer) -> list[str]:
    """Lines that return the gradients in `_d_value` if they pass, and else fall through."""
    arguments = {p.name: p.kind for p in layout.parameters if p.kind.differentiable}
    sources, found = [f"_d_for_{word}" for word in arguments], _Tests(layout, name)
    if not all(map(found.add, arguments.values(), sources)):
        return []
    accept = f"return {tupled([*map(repr, layout.no_gradient), *found.entries])}"
    lines = [f"if {all_of(*found.tests)}:", f"    {accept}"]
    if found.entries == sources and not set(layout.inputs) & set(layout.shaped):
        precedent, tensors = name(_Precedent(), "precedent"), ", ".join(sources + names(layout.inputs))
        lines[1:1] = indented([f"if {precedent}.is_open:", f"    {precedent}.set({tensors})"])
        lines[:0] = [f"if {precedent}.holds is not None and {precedent}.holds({tensors}):", f"    {accept}"]
    if len(sources) == 1:
        return [f"{sources[0]} = _d_value", *lines]
    by_name = f"{name(_in_order)}(_d_value, {tuple(arguments)!r})"
    return [
        f"_d_in_order = _d_value if {name(type)}(_d_value) is {name(tuple)} else {by_name}",
        f"if {name(len)}(_d_in_order) == {len(sources)}:",
        *indented([f"{', '.join(sources)} = _d_in_order", *lines]),
    ]
