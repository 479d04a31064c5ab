"""Reading `gufunc="(n,n),(n)->(n)"`, and pairing its entries with the tensors of an op."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._dispatch.operator import Operator
from .._errors import DefinitionError
from .._types.kind import Arity, Column

CoreDims: TypeAlias = tuple[str | int, ...]

_ENTRY = r"\(([^()]*)\)"
_SIDE = re.compile(rf"(\s*{_ENTRY}\s*(,\s*{_ENTRY}\s*)*)?\s*")
_EXAMPLE = 'Write it as NumPy does, with one entry for each tensor: "(n,n),(n)->(n)", "(3),(3)->(3)" or "(),()->()"'


class Operand(NamedTuple):
    """One tensor among the arguments or the returns."""

    name: str
    position: int
    """Of its slot, or of its return."""
    dims: CoreDims | None
    """Its core dimensions, each a name or a fixed size. None for a residual that the signature leaves out."""


class CoreSignature:
    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        assert definition.options.gufunc is not None
        self.title, self.text, self._place = operator.title, definition.options.gufunc, definition.place
        if definition.identity.existing:
            raise self._refuse("cannot describe the kernels of an existing op", "Write `fake` and `vmap` instead")
        left, right = self._parse()
        self.arguments = self._arguments(operator, left)
        self.written = [operand for operand in self.arguments if operand.position in operator.signature.updated]
        self.results, self.residuals = self._returns(operator, right)
        self.known: dict[Hashable, Any] = {}
        """What `shapes.fit` has found, by the shapes of the arguments."""

    def _refuse(self, problem: str, remedy: str) -> DefinitionError:
        return DefinitionError(f"{self.title} ({self._place}): gufunc={self.text!r} {problem}.\n{remedy}.")

    def _parse(self) -> list[list[CoreDims]]:
        sides = self.text.split("->")
        if len(sides) != 2:
            raise self._refuse('must have one "->" between the arguments and the results', _EXAMPLE)
        for side in sides:
            if not _SIDE.fullmatch(side):
                raise self._refuse(f"has {side.strip()!r} where it needs parentheses separated by commas", _EXAMPLE)
        return [[self._dims(entry) for entry in re.findall(_ENTRY, side)] for side in sides]

    def _dims(self, entry: str) -> CoreDims:
        words = [word.strip() for word in entry.split(",")] if entry.strip() else []
        for word in words:
            if word in ("...", "*"):
                raise self._refuse(f"has {word!r}, but leading dimensions are implied", "List only the core dimensions")
            if word.endswith("?"):
                raise self._refuse(f"has the optional dimension {word!r}", "Let callers add it with unsqueeze")
            if not (word.isidentifier() or word.isdecimal()):
                raise self._refuse(f"has the dimension {word!r}, which is neither a name nor a size", _EXAMPLE)
        return tuple(int(word) if word.isdecimal() else word for word in words)

    def _arguments(self, operator: Operator, entries: Sequence[CoreDims]) -> list[Operand]:
        signature = operator.signature
        slots = [slot for argument in signature.arguments for slot in argument.slots]
        tensors = {signature.slots[slot].name: slot for slot in slots if slot in signature.with_values}
        for name, slot in tensors.items():
            self._require_one_tensor(name, signature.slots[slot].column)
        if not tensors:
            raise self._refuse("has nothing to broadcast, since forward takes no tensor", "Remove gufunc=")
        if len(entries) != len(tensors):
            problem = f"has {_count(len(entries))} before the arrow, but forward takes {_listed(list(tensors))}"
            raise self._refuse(
                problem, "Give one for each tensor argument, in order, and none for Scratch or other arguments"
            )
        return [Operand(name, slot, dims) for (name, slot), dims in zip(tensors.items(), entries)]

    def _returns(self, operator: Operator, entries: Sequence[CoreDims]) -> tuple[list[Operand], list[Operand]]:
        """A `Mut` tensor that is returned has an entry, but is no return of the schema."""
        signature = operator.signature
        results = signature.result.kind.columns
        columns = signature.residuals.kind.columns if signature.residuals else ()
        for column in columns:
            if column.is_handle and column.arity is not Arity.ONE:
                problem = f"cannot describe residuals{column.suffix}, which is a list or an option of Opaque objects"
                raise self._refuse(problem, "Put Opaque around the whole of it, as in Opaque[list[T]]")
        residuals = tuple(column for column in columns if not column.is_handle)  # an object serves the whole call
        names = [
            f"{word}{column.suffix}" for word, own in (("result", results), ("residuals", residuals)) for column in own
        ]
        for name, column in zip(names, results + residuals):
            self._require_one_tensor(name, column)
        if len(entries) not in (len(results), len(names)):
            problem = (
                f"has {_count(len(entries))} after the arrow, but forward returns {_listed(names[: len(results)])}"
            )
            then = ", and then one for each residual or for none of them" if residuals else ""
            raise self._refuse(problem, f"Give one for each tensor of the result{then}")
        by_slot = {operand.position: operand for operand in self.written}
        for index, slot in zip(signature.result.aliases, signature.mutable):
            if entries[index] != by_slot[slot].dims:
                problem = f"gives {names[index]} other dimensions than {by_slot[slot].name}, which is the same tensor"
                raise self._refuse(problem, "Give both the same entry")
        returned = [index for index in range(len(names)) if index not in signature.result.aliases]
        positions = (position for position in range(len(signature.returns)) if position not in signature.handles)
        operands = [
            Operand(names[index], position, entries[index] if index < len(entries) else None)
            for position, index in zip(positions, returned)
        ]
        return operands[: len(signature.result.columns)], operands[len(signature.result.columns) :]

    def _require_one_tensor(self, name: str, column: Column) -> None:
        if column.arity is Arity.MANY:
            remedy = "Use a tuple of fixed length or one stacked tensor, or remove gufunc="
            raise self._refuse(f"cannot describe {name}, which holds any number of values", remedy)
        if not column.is_tensor:
            problem = f"cannot describe {name}, which is no tensor and so has no leading dimensions"
            raise self._refuse(problem, "Return it as a tensor, or remove gufunc=")


def _count(number: int) -> str:
    return "1 entry" if number == 1 else f"{number} entries"


def _listed(names: Sequence[str]) -> str:
    if not names:
        return "no tensor"
    return f"{'1 tensor' if len(names) == 1 else f'{len(names)} tensors'} ({', '.join(names)})"


def of(operator: Operator) -> CoreSignature:
    return operator.kept(CoreSignature)
