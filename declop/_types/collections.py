"""Types with any number of items: lists, variadic tuples and dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .kind import Arity, Column, Columns, Kind, Namer, Shortcut, nest
from .leaves import Leaf, TensorKind


def is_sequence(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    return isinstance(value, (Sequence, torch.nn.ParameterList)) and not isinstance(value, (str, bytes))


class Items(Kind):
    """A list, a `tuple[T, ...]` or a `torch.Size`.

    One that stands alone needs no length: it goes on until its items' columns are used up.
    """

    def __init__(self, path: str, arity: Arity, item: Kind, container: type) -> None:
        self.path, self.item, self.container, self.members = path, item, container, (item,)
        self.label = f"a {container.__name__}"
        self.counted = arity is not Arity.ONE or item.witness is None
        self.columns = item.columns
        if self.counted:
            self.witness = len(item.columns)
            self.columns += (
                Column("_lengths" if arity is Arity.MANY else "_length", "SymInt", arity, structural=True),
            )

    def accepts(self, value: Any, strictly: bool) -> bool:
        if not (isinstance(value, self.container) if strictly else is_sequence(value)):
            return False
        return all(self.item.accepts(item, strictly) for item in value)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if not is_sequence(value):
            self.refuse(value)
        if self.counted:
            columns[at + len(self.item.columns)].append(len(value))
        for item in value:
            self.item.put(item, columns, at)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        if self.counted:
            length = columns[at + len(self.item.columns)].pop()
        else:
            length = len(columns[at + (self.item.witness or 0)])
        items = [self.item.take(columns, at, gradient) for _ in range(length)]
        if gradient and not self.differentiable:
            return None
        return items if self.container is list else self.container(items)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        variable = f"_d_item{len(self.walk())}"
        item = self.item.shortcut(variable, name)
        if item is None or item.value or (item.tensors and not isinstance(self.item, TensorKind)):
            return None
        kind = f"{name(type)}({source})"
        test = f"({kind} is {name(list)} or {kind} is {name(tuple)} or {kind} is {name(torch.Size)})"
        if item.test:
            test += f" and {name(all)}([{item.test} for {variable} in {source}])"
        value = f"[*{source}]" if self.container is list else f"{name(self.container)}({source})"
        return Shortcut(test, value, (f"*{source}",) if item.tensors else ())


class OptionalItems(Leaf):
    """A list of plain values that may be absent. The schema has a type for that: `SymInt[]?`."""

    def __init__(self, items: Items) -> None:
        super().__init__(items.path, items.label, Column("", items.columns[0].type, Arity.MAYBE))
        self.items = items

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self.items.accepts(value, strictly)

    def lower(self, value: Any) -> Any:
        return self.items.flatten(value)[0]

    def restore(self, slot: Any) -> Any:
        return self.items.rebuild([slot])

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return self.items.shortcut(source, name)


class Entries(Kind):
    """A dict. It keeps its order."""

    label = "a dict"

    def __init__(self, path: str, arity: Arity, key: Kind, value: Kind) -> None:
        self.path, self.key, self.value, self.members = path, key, value, (key, value)
        self.counted = arity is not Arity.ONE
        self.columns, (_, self.values_at) = nest((key, value), ("_keys", "_values"))
        if self.counted:
            self.witness = len(self.columns)
            self.columns += (
                Column("_lengths" if arity is Arity.MANY else "_length", "SymInt", arity, structural=True),
            )

    def accepts(self, value: Any, strictly: bool) -> bool:
        if not isinstance(value, (dict, Mapping)):
            return False
        return all(self.key.accepts(key, strictly) and self.value.accepts(value[key], strictly) for key in value)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if not isinstance(value, (dict, Mapping, torch.nn.ParameterDict)):
            self.refuse(value)
        if self.counted:
            columns[at + len(self.columns) - 1].append(len(value))
        for key, item in value.items():
            self.key.put(key, columns, at)
            self.value.put(item, columns, at + self.values_at)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        length = columns[at + len(self.columns) - 1].pop() if self.counted else len(columns[at])
        entries = {
            self.key.take(columns, at, False): self.value.take(columns, at + self.values_at, gradient)
            for _ in range(length)
        }
        return None if gradient and not self.differentiable else entries
