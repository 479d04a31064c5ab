"""Slots as the local names of generated code. One may hold a tensor, an optional one, a list, or a plain value."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._types.kind import Arity, Column, Namer, tupled


class Part(NamedTuple):
    name: str
    """Or any source that gives the slot."""
    column: Column

    @property
    def is_list(self) -> bool:
        return self.column.arity is Arity.MANY

    @property
    def spread(self) -> str:
        """Its entries, as items of a display."""
        return "*" * self.is_list + self.name

    def called(self, name: str) -> Part:
        return Part(name, self.column)

    def prefixed(self, word: str) -> Part:
        """The local that holds something about each of its entries."""
        return self.called(f"_d_{word}_" + re.sub("^_d_", "of_", self.name))

    def each(self, template: str) -> str:
        """Source for the slot with each tensor put into the template. None stays None."""
        entry = "_d_tensor" if self.is_list else self.name
        source = template.format(entry)
        if self.column.has_optional_items or self.column.arity is Arity.MAYBE:
            source = f"(None if {entry} is None else {source})"
        return f"[{source} for _d_tensor in {self.name}]" if self.is_list else source

    def any(self, template: str, name: Namer) -> str:
        """Source that is true if the template is for any of its tensors."""
        return f"{name(any)}({self.each(template)})" if self.is_list else self.each(template)


def tensors(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if part.column.is_tensor]


def names(parts: Iterable[Part]) -> list[str]:
    return [part.name for part in parts]


def packing(parts: Iterable[Part], *more: str) -> str:
    """Source for one tuple of all their entries."""
    return tupled([*(part.spread for part in parts), *more])


def unpacking(
    parts: Sequence[Part], source: str, length: Callable[[Part], str], name: Namer, rest: str = ""
) -> list[str]:
    """The inverse of `packing`. Whatever follows the parts goes into the list `rest`."""
    if sum(part.is_list for part in parts) + bool(rest) < 2:
        return [f"{packing(parts, *[f'*{rest}'] * bool(rest))} = {source}"] * bool(parts or rest)
    lines = [f"_d_entries = {name(iter)}({source})"]
    for part in parts:
        taken = f"[*{name(itertools.islice)}(_d_entries, {length(part)})]" if part.is_list else ""
        lines.append(f"{part.name} = {taken or f'{name(next)}(_d_entries)'}")
    return lines + [f"{rest} = [*_d_entries]"] * bool(rest)


def split(parts: Iterable[Part], entries: Iterable[Any], length: Callable[[Part], int]) -> dict[str, list[Any]]:
    """`unpacking`, for code that is not generated. Each part gets a list, even if it has one entry."""
    remaining = iter(entries)
    return {part.name: [*itertools.islice(remaining, length(part) if part.is_list else 1)] for part in parts}
