"""How a result travels as the returns of a schema.

Compilers and export take fewer types in returns than in arguments. Tensors and lone ints go as they are, and so does
every result that `torch.library.infer_schema` takes. All other values are encoded in the sizes of one more return, a
tensor with no elements. A fake tensor has sizes too, so a tracer learns the values without running the op.

That return is the *outline*, and stored programs depend on its form. Its first size is 0. For each slot there follows
the number of its values, and then for each value:

- for an int `n`, the sizes `0`, `max(n, 0)` and `max(-n, 0)`;
- for any other, the length of its text plus one, and then the code of each letter. The text is a letter for the type
  and then the value: `sceil`, `f0.5`, `i3` and `c1j` (in a `Scalar`), `b1` for true and `b` for false.

So the keys of `{"y": tensor}` give the shape `[0, 1, 3, ord("s"), ord("y")]`. In an op that writes, lone ints go into
the outline too, and `Tensor?` is written `Tensor`, since compilers take only that from such an op.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import tracing
from . import leaves
from .collections import Items
from .kind import Arity, Column, Kind, Mismatch
from .records import Tuple

ENCODED_VALUES = Column("_outline", "Tensor", Arity.ONE, structural=True)

VIEWED = "Tensor(a)"
"""In a schema, a `View` result and each argument that it may be a view of."""

_PARSERS = {"b": bool, "f": float, "i": int, "c": complex, "s": str}


def encode_in_sizes(sizes: Sequence[int]) -> Tensor:
    """Contiguous strides for such sizes would overflow, so this tensor must be made anew and never copied."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.uint8, device="cpu")


def _is_native(kind: Kind) -> bool:
    if isinstance(kind, Items):
        return isinstance(kind.item, leaves.TensorKind) and not kind.counted
    return isinstance(kind, leaves.TensorKind | leaves.Int | leaves.Float | leaves.Bool | leaves.Scalar)


class Packing:
    """A result, or the residuals, as returns. A `Mut` tensor takes no return: it is an argument."""

    def __init__(self, kind: Kind, mutating: bool) -> None:
        self.kind = kind
        native = all(map(_is_native, kind.members if isinstance(kind, Tuple) else [kind]))
        self.aliases = tuple(index for index, column in enumerate(kind.columns) if column.mutable)
        own = [(index, column) for index, column in enumerate(kind.columns) if not column.mutable]
        ints = [index for index, column in own if column.type == "SymInt" and not (mutating or column.structural)]
        self.returned = tuple(index for index, column in own if native or column.is_tensor or index in ints)
        self.encoded = tuple(index for index, _ in own if index not in self.returned)
        self.columns = tuple(kind.columns[index] for index in self.returned)
        if self.encoded:
            self.columns += (ENCODED_VALUES,)
        self.is_plain = kind.exact is Tensor and not self.aliases
        is_tuple = isinstance(kind, Tuple) and kind.cls is tuple
        self.is_tensors = is_tuple and not self.aliases and all(member.exact is Tensor for member in kind.members)
        """The result is the tuple of its returns."""

    def pack(self, value: object, mutated: Sequence[Tensor] | None = None) -> list[Any]:
        if self.is_plain and isinstance(value, Tensor):
            return [value]
        slots = self.kind.flatten(value)
        for index, argument in zip(self.aliases, mutated or ()):
            given, own = (slot if isinstance(slot, list | tuple) else [slot] for slot in (slots[index], argument))
            if list(map(id, given)) != list(map(id, own)):
                raise Mismatch(f"a Mut tensor in {self.kind.path} must be the next Mut argument itself, but is another")
        return self.returns(slots)

    def returns(self, slots: Sequence[Any]) -> list[Any]:
        """The inverse of `slots`."""
        returns = [slots[index] for index in self.returned]
        if self.encoded:
            sizes = [0]
            for index in self.encoded:
                sizes += _encode(self.kind.columns[index], slots[index])
            returns.append(encode_in_sizes(sizes))
        return returns

    def slots(self, returns: Sequence[Any], mutated: Sequence[Any] = ()) -> list[Any]:
        slots: list[Any] = [None] * len(self.kind.columns)
        for index, value in [*zip(self.returned, returns), *zip(self.aliases, mutated)]:
            slots[index] = value
        if self.encoded:
            sizes = tracing.sizes_of(returns[-1])[::-1][:-1]
            for index in self.encoded:
                slots[index] = _decode(self.kind.columns[index], sizes)
        return slots

    def unpack(self, returns: Sequence[Any], mutated: Sequence[Any] = ()) -> Any:
        if self.is_plain or self.is_tensors:
            return returns[0] if self.is_plain else tuple(returns)
        return self.kind.rebuild(self.slots(returns, mutated))

    def schema_types(self, mutating: bool) -> list[str]:
        # Compilers functionalize an op that writes only if it returns plain `Tensor`s, and None may stand for one.
        types = ["Tensor" if mutating and column.type == "Tensor?" else column.type for column in self.columns]
        return [kind.replace("Tensor", VIEWED) if column.is_view else kind for kind, column in zip(types, self.columns)]


def _encode(column: Column, slot: Any) -> list[int]:
    """The number of entries, and then each: an int as (0, positive part, negative part), else as a tagged text."""
    entries = slot if column.arity is Arity.MANY else [] if slot is None else [slot]
    sizes = [len(entries)]
    for entry in entries:
        if column.base == "SymInt" or (column.base == "Scalar" and isinstance(entry, torch.SymInt)):
            is_size = tracing.surely(entry >= 0)
            sizes += [0, entry, 0] if is_size else [0, torch.sym_max(entry, 0), torch.sym_max(-entry, 0)]
        else:
            text = _text(entry)
            sizes += [len(text) + 1, *map(ord, text)]
    return sizes


def _text(entry: object) -> str:
    if isinstance(entry, bool | torch.SymBool):
        return "b1" if entry else "b"
    if isinstance(entry, float | torch.SymFloat):
        return f"f{float(entry)!r}"
    if isinstance(entry, int | complex):
        return f"{type(entry).__name__[0]}{entry!r}"
    return f"s{entry}" if isinstance(entry, str | torch.device) else "s" + str(entry).removeprefix("torch.")


def _decode(column: Column, sizes: list[int]) -> Any:
    entries: list[Any] = []
    for _ in range(sizes.pop()):
        length = sizes.pop()
        if length == 0:
            entries.append(sizes.pop() - sizes.pop())
            continue
        text = "".join([chr(sizes.pop()) for _ in range(length - 1)])
        entries.append(_PARSERS[text[0]](text[1:]))
    return entries if column.arity is Arity.MANY else entries[0] if entries else None
