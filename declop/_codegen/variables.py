"""Slots as the local variables of generated code. One may hold a tensor, an optional one, a list, or a plain value."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._types.kind import Arity, Column, Kind, Namer, tupled


class Variable(NamedTuple):
    name: str
    """Or any source that gives the slot."""
    column: Column

    @property
    def is_list(self) -> bool:
        return self.column.arity is Arity.MANY

    @property
    def spread(self) -> str:
        """Its entries, as items of a tuple."""
        return f"*{self.name}" if self.is_list else self.name

    def prefixed(self, word: str) -> Variable:
        """The variable that holds something about each of its entries, such as `_d_grad_x` for `x`."""
        name = f"of_{self.name[3:]}" if self.name.startswith("_d_") else self.name
        return Variable(f"_d_{word}_{name}", self.column)

    def each(self, template: str) -> str:
        """Source for the slot with each tensor put into the template. None stays None."""
        source = self._of_entry(template)
        return f"[{source} for _d_tensor in {self.name}]" if self.is_list else source

    def _of_entry(self, template: str, *others: str) -> str:
        entry = "_d_tensor" if self.is_list else self.name
        source = template.format(entry, *others)
        may_be_none = self.column.has_optional_items or self.column.arity is Arity.MAYBE
        return f"(None if {entry} is None else {source})" if may_be_none else source

    def each_with(self, other: str, template: str, name: Namer) -> str:
        """Like `each`, with the matching entry of another such slot as `{1}`."""
        if not self.is_list:
            return self._of_entry(template, other)
        return f"[{self._of_entry(template, '_d_other')} for _d_tensor, _d_other in {name(zip)}({self.name}, {other})]"

    def any(self, template: str, name: Namer) -> str:
        """Source that is true if the template is for any of its tensors."""
        return f"{name(any)}({self.each(template)})" if self.is_list else self.each(template)


def tensors(variables: Iterable[Variable]) -> list[Variable]:
    return [variable for variable in variables if variable.column.is_tensor]


def names(variables: Iterable[Variable]) -> list[str]:
    return [variable.name for variable in variables]


def slots_in(kind: Kind | None, source: str, name: Namer) -> Sequence[str]:
    """Source for each slot of a value that has exactly the declared types."""
    inline = kind and kind.inline(source, name)
    return inline.slots if inline else ()


def packing(variables: Iterable[Variable], *more: str) -> str:
    """Source for one tuple of all their entries."""
    return tupled([*(variable.spread for variable in variables), *more])


def unpacking(
    variables: Sequence[Variable], source: str, lengths: Iterable[str], name: Namer, rest: str = ""
) -> list[str]:
    """The inverse of `packing`. `lengths` has an item for each variable. The `rest` is what follows them."""
    starred = [f"*{rest}"] if rest else []
    if sum(variable.is_list for variable in variables) + len(starred) < 2:
        return [f"{packing(variables, *starred)} = {source}"] if variables or rest else []
    lines = [f"_d_entries = {name(iter)}({source})"]
    for variable, length in zip(variables, lengths):
        if variable.is_list:
            lines.append(f"{variable.name} = [*{name(itertools.islice)}(_d_entries, {length})]")
        else:
            lines.append(f"{variable.name} = {name(next)}(_d_entries)")
    return [*lines, f"{rest} = [*_d_entries]"] if rest else lines
