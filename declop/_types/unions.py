"""Unions, and so optionals."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .kind import Arity, Column, Columns, Kind, Namer, Shortcut, nest
from .leaves import Nothing


class Union(Kind):
    """Each option has columns of its own, and only those of the chosen one get entries.

    Which option that was shows from the columns that are filled. Where it would not, a column says so.
    """

    def __init__(self, path: str, arity: Arity, options: Sequence[Kind]) -> None:
        self.path, self.members = path, tuple(options)
        self.label = " or ".join(option.label for option in options)
        self.tagged = arity is Arity.MANY or sum(option.witness is None for option in options) > 1
        self.columns, self.offsets = nest(options, _suffixes(options))
        if self.tagged:
            self.witness = len(self.columns)
            self.columns += (Column("_option", "SymInt", arity, structural=True),)

    def _choose(self, value: object, strictly: bool) -> int | None:
        for index, option in enumerate(self.members):
            if option.accepts(value, strictly):
                return index
        return None

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self._choose(value, strictly) is not None

    def put(self, value: Any, columns: Columns, at: int) -> None:
        index = self._choose(value, True)
        if index is None:
            index = self._choose(value, False)
        if index is None:
            if value is None or len(self.members) > 2 or self.members[1].columns:
                self.refuse(value)
            index = 0  # An optional: its one real option can say more exactly what is wrong.
        if self.tagged:
            columns[at + len(self.columns) - 1].append(index)
        self.members[index].put(value, columns, at + self.offsets[index])

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        index = columns[at + len(self.columns) - 1].pop() if self.tagged else self._filled_option(columns, at)
        return self.members[index].take(columns, at + self.offsets[index], gradient)

    def _filled_option(self, columns: Columns, at: int) -> int:
        otherwise = 0
        for index, option in enumerate(self.members):
            if option.witness is None:
                otherwise = index
            elif columns[at + self.offsets[index] + option.witness]:
                return index
        return otherwise

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        if len(self.members) != 2 or not isinstance(self.members[1], Nothing):
            return None
        inner = self.members[0].shortcut(source, name)
        if inner is None:
            return None
        return Shortcut(
            inner.test and f"({source} is None or {inner.test})",
            inner.value and f"(None if {source} is None else {inner.value})",
            (f"*(() if {source} is None else ({', '.join(inner.tensors)},))",) if inner.tensors else (),
        )


def _suffixes(options: Sequence[Kind]) -> list[str]:
    if sum(bool(option.columns) for option in options) <= 1:
        return [""] * len(options)
    words = ["_" + re.sub(r"^(an?|one of) ", "", option.label).split()[0].lower() for option in options]
    words = [word if word.isidentifier() and word.isascii() else "_literal" for word in words]
    return [word + str(index) * (words.count(word) > 1) for index, word in enumerate(words)]
