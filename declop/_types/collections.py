"""Types with any number of items: lists, variadic tuples and dicts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .kind import Arity, Column, Columns, Inline, Kind, Mismatch, Namer, Shortcut, all_of, counter, has_type, nest
from .leaves import Leaf


def is_sequence(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    return isinstance(value, (Sequence, torch.nn.ParameterList)) and not isinstance(value, (str, bytes))


def is_mapping(value: object) -> bool:
    return isinstance(value, dict) or isinstance(value, (Mapping, torch.nn.ParameterDict))  # noqa: SIM101


class Items(Kind):
    """A list, a `tuple[T, ...]` or a `torch.Size`.

    A list that is not nested or optional needs no length column, if its items' `count_column` gives the length.
    """

    def __init__(self, path: str, arity: Arity, item: Kind, container: type) -> None:
        self.path, self.item, self.container, self.members = path, item, container, (item,)
        self.label = f"a {container.__name__}"
        self.counted = arity is not Arity.ONE or item.count_column is None
        self.columns = item.columns
        if self.counted:
            self.count_column = len(item.columns)
            self.columns += (counter(arity),)
        self.variable = f"_d_item{len(self.walk())}"

    @property
    def is_own_slot(self) -> bool:
        return not self.counted and self.item.exact is not None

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
            length = len(columns[at + (self.item.count_column or 0)])
        items = [self.item.take(columns, at, gradient) for _ in range(length)]
        if gradient and not self.differentiable:
            return None
        return items if self.container is list else self.container(items)

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        item = self.item.shortcut(self.variable, name)
        if item is None:
            return None
        items = f"[{item.value} for {self.variable} in {source}]" if item.value else f"[*{source}]"
        value = items if self.container is list else f"{name(self.container)}({items if item.value else source})"
        return Shortcut(self._test(source, item.test, name), value, _tensors(item, self.variable, source))

    def inline(self, source: str, name: Namer) -> Inline | None:
        item = self.item.inline(self.variable, name) if isinstance(self.item, Leaf) else None
        if item is None or item.slots != (self.variable,):
            return None
        slots = (f"[*{source}]", f"{name(len)}({source})")
        return Inline(self._test(source, item.test, name), slots[: len(self.columns)])

    def _test(self, source: str, of_item: str, name: Namer) -> str:
        container = " or ".join(has_type(source, cls, name) for cls in (list, tuple, torch.Size))
        return all_of(f"({container})", of_item and f"{name(all)}([{of_item} for {self.variable} in {source}])")

    def rebuild(self, slots: Sequence[Any], gradient: bool = False) -> Any:
        if gradient or not self.is_own_slot:
            return super().rebuild(slots, gradient)
        return self.container(slots[0])

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        if not self.is_own_slot:
            return None
        return f"[*{slots[0]}]" if self.container is list else f"{name(self.container)}({slots[0]})"

    def normalise(self, value: Any) -> Any:
        if not is_sequence(value):
            self.refuse(value)
        return self.container([self.item.normalise(item) for item in value])


def _tensors(item: Shortcut, variable: str, source: str) -> tuple[str, ...]:
    if item.tensors in ((), (variable,)):
        return (f"*{source}",) if item.tensors else ()
    return (f"*[_d_tensor for {variable} in {source} for _d_tensor in ({', '.join(item.tensors)},)]",)


class OptionalItems(Leaf):
    """A list of plain values that may be absent. The schema has a type for that: `SymInt[]?`."""

    def __init__(self, items: Items) -> None:
        super().__init__(items.path, items.label, Column("", items.columns[0].type, Arity.MAYBE))
        self.items, self.members = items, (items,)

    @property
    def is_own_slot(self) -> bool:
        return self.items.is_own_slot

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self.items.accepts(value, strictly)

    def lower(self, value: Any) -> Any:
        return self.items.flatten(value)[0]

    def restore(self, slot: Any) -> Any:
        return self.items.rebuild([slot])

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        return self.items.shortcut(source, name)

    def inline(self, source: str, name: Namer) -> Inline | None:
        return self.items.inline(source, name)

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        return self.items.rebuilding(slots, name)

    def normalise(self, value: Any) -> Any:
        return self.items.normalise(value)


def _paired(path: str, keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    if len(keys) != len(values):
        raise Mismatch(f"the slots of {path} do not make a dict")
    return dict(zip(keys, values))


class Entries(Kind):
    """A dict. It keeps its order."""

    label = "a dict"

    def __init__(self, path: str, arity: Arity, key: Kind, value: Kind) -> None:
        self.path, self.key, self.value, self.members = path, key, value, (key, value)
        self.counted = arity is not Arity.ONE
        self.columns, (_, self.values_at) = nest((key, value), ("_keys", "_values"))
        if self.counted:
            self.count_column = len(self.columns)
            self.columns += (counter(arity),)

    def accepts(self, value: Any, strictly: bool) -> bool:
        if not is_mapping(value):
            return False
        return all(self.key.accepts(key, strictly) and self.value.accepts(value[key], strictly) for key in value)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if not is_mapping(value):
            self.refuse(value)
        if self.counted:
            columns[at + len(self.columns) - 1].append(len(value))
        for key, item in value.items():
            self.key.put(key, columns, at)
            self.value.put(item, columns, at + self.values_at)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        length = columns[at + len(self.columns) - 1].pop() if self.counted else len(columns[at])
        start = at + self.values_at
        entries = {self.key.take(columns, at, False): self.value.take(columns, start, gradient) for _ in range(length)}
        return None if gradient and not self.differentiable else entries

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        k, v = (f"_d_{word}{len(self.walk())}" for word in ("key", "value"))
        key, value = self.key.shortcut(k, name), self.value.shortcut(v, name)
        if key is None or value is None:
            return None
        loop, each = f"for {k}, {v} in {source}.items()", all_of(key.test, value.test)
        test = all_of(has_type(source, dict, name), each and f"{name(all)}([{each} {loop}])")
        return Shortcut(test, f"{{{k}: {value.value or v} {loop}}}", _tensors(value, v, f"{source}.values()"))

    def inline(self, source: str, name: Namer) -> Inline | None:
        k, v = (f"_d_{word}{len(self.walk())}" for word in ("key", "value"))
        key, value = self.key.inline(k, name), self.value.inline(v, name)
        if not (key and value and self._has_plain_entries):
            return None
        each = f"{name(all)}([{all_of(key.test, value.test)} for {k}, {v} in {source}.items()])"
        return Inline(all_of(has_type(source, dict, name), each), (f"[*{source}]", f"[*{source}.values()]"))

    @property
    def _has_plain_entries(self) -> bool:
        return not self.counted and self.key.exact is not None and self.value.exact is not None

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        return f"{name(_paired)}({self.path!r}, {slots[0]}, {slots[1]})" if self._has_plain_entries else None

    def normalise(self, value: Any) -> Any:
        if not is_mapping(value):
            self.refuse(value)
        return {self.key.normalise(key): self.value.normalise(item) for key, item in value.items()}
