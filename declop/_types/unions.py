"""The kind for unions, which include optionals."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .collections import Entries, Items
from .kind import Arity, Column, Columns, Inline, Kind, Namer, Shortcut, has_type, nest
from .leaves import Nothing
from .records import AbsentKey, Record, is_absent, writes_all_or_none


class Union(Kind):
    """Each option has columns of its own, and only those of the chosen one get entries.

    Which option that was shows from the columns that are filled. Where it would not, a column says so.
    """

    def __init__(self, path: str, arity: Arity, options: Sequence[Kind]) -> None:
        self.path, self.members = path, tuple(options)
        self.label = " or ".join(option.label for option in options)
        self.tagged = arity is Arity.MANY or sum(option.count_column is None for option in options) > 1
        self.columns, self.offsets = nest(options, _suffixes(options))
        if self.tagged:
            self.count_column = len(self.columns)
            self.columns += (Column("_option", "SymInt", arity, structural=True),)
        self.options = tuple(option for option in options if not isinstance(option, Nothing | AbsentKey))
        self.is_optional = len(options) == 2 and isinstance(options[1], Nothing) and not self.tagged
        self.plain = options[0].exact if self.is_optional else None
        """None, and a value of exactly this type, are their own single slot."""

    @property
    def is_own_slot(self) -> bool:
        return len(self.columns) == 1 and len(self.options) == 1 and self.options[0].is_own_slot

    def _choose(self, value: object, strictly: bool) -> int | None:
        for index, option in enumerate(self.members):
            if option.accepts(value, strictly):
                return index
        return None

    def accepts(self, value: Any, strictly: bool) -> bool:
        return self._choose(value, strictly) is not None

    def _option_of(self, value: object) -> int:
        if len(self.options) == 1 and value is not None and not is_absent(value):
            return 0  # The one real option can say more exactly what is wrong.
        index = self._choose(value, True)
        if index is None:
            index = self._choose(value, False)
        if index is None:
            self.refuse(value)
        return index

    def put(self, value: Any, columns: Columns, at: int) -> None:
        index = self._option_of(value)
        if self.tagged:
            columns[at + len(self.columns) - 1].append(index)
        self.members[index].put(value, columns, at + self.offsets[index])

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        index = columns[at + len(self.columns) - 1].pop() if self.tagged else self._filled_option(columns, at)
        return self.members[index].take(columns, at + self.offsets[index], gradient)

    def _filled_option(self, columns: Columns, at: int) -> int:
        otherwise = 0
        for index, option in enumerate(self.members):
            if option.count_column is None:
                otherwise = index
            elif columns[at + self.offsets[index] + option.count_column]:
                return index
        return otherwise

    def rebuild(self, slots: Sequence[Any], gradient: bool = False) -> Any:
        if self.plain is not None and (slots[0] is None or type(slots[0]) is self.plain) and not gradient:
            return slots[0]
        return super().rebuild(slots, gradient)

    def _rebuilding(self, slots: Sequence[str], name: Namer, gradient: bool) -> str | None:
        if not (self.is_optional and len(slots) == 1 and self.columns[0].arity is Arity.MAYBE):
            return None
        present = self.members[0].rebuilding(slots, name, gradient)
        return present if present == slots[0] else f"(None if {slots[0]} is None else {present})"

    def normalise(self, value: Any) -> Any:
        return self.members[self._option_of(value)].normalise(value)

    def _is_separable(self) -> bool:
        """Whether the type of a value alone picks its option, so that generated code may try them in any order."""
        rich = [option for option in self.options if option.exact is None]
        return len(self.options) == 1 or not rich or (len(rich) == 1 and isinstance(rich[0], Record | Items | Entries))

    def shortcut(self, source: str, name: Namer) -> Shortcut | None:
        parts = [part for option in self.members if (part := option.shortcut(source, name))]
        if len(parts) < len(self.members) or not (self.options and self._is_separable() and writes_all_or_none(self)):
            return None
        # The option with no exact type comes last, and takes whatever the others do not.
        last = self.members.index(max(self.options, key=lambda option: option.exact is None))
        main = parts.pop(last)
        others = [option for index, option in enumerate(self.members) if index != last]
        is_simple = " or ".join(part.test or has_type(source, Tensor, name) for part in parts)
        tensors = []
        if any(option.exact is Tensor for option in others):
            tensors.append(f"*(({source},) if {has_type(source, Tensor, name)} else ())")
        if main.tensors:
            tensors.append(f"*(() if {is_simple} else ({', '.join(main.tensors)},))")
        test = main.test and f"({is_simple} or {main.test})"
        return Shortcut(test, main.value and f"({source} if {is_simple} else {main.value})", tuple(tensors))

    def inline(self, source: str, name: Namer) -> Inline | None:
        parts = [part for option in self.members if (part := option.inline(source, name))]
        if len(parts) < len(self.members) or self.tagged or not self._is_separable():
            return None
        slots = []
        for option, part in zip(self.members, parts):
            chosen = f"{source} is not None" if len(self.options) == 1 else part.test
            for column, slot in zip(option.columns, part.slots):
                empty = "[]" if column.arity is Arity.MANY else "None"
                slots.append(slot if self.plain is not None else f"({slot} if {chosen} else {empty})")
        return Inline(f"({' or '.join(part.test for part in parts[::-1])})", tuple(slots))


def word_for(option: Kind) -> str:
    """What the slots of an option are called: `tensor`, `int`, `list`, or the name of a class."""
    word = "literal" if option.label.startswith("one of ") else re.sub(r"^an? ", "", option.label).split()[0]
    return word.lower()


def _suffixes(options: Sequence[Kind]) -> list[str]:
    if sum(bool(option.columns) for option in options) <= 1:
        return [""] * len(options)
    words = [word_for(option) for option in options]
    return [f"_{word}{index}" if words.count(word) > 1 else f"_{word}" for index, word in enumerate(words)]
