"""Reading an op's fields, and its arguments that are no tensors, from the constants of matched code.

These are only guesses. `forward` is traced again with each, so a wrong one matches nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from .._lower.signature import Flat
from .._torch import fx_graphs
from .patterns import SoughtOp

_MOST_CALLS = 24
_FORMS: list[Callable[[Any], Any]] = [lambda value: -value, lambda value: 1 - value, lambda value: 1 / value]
"""How a field may show in `forward`, other than as itself. Each is its own inverse."""


def calls(target: SoughtOp, flat: Flat, pairs: Sequence[tuple[Any, Any]], symbols: Collection[str]) -> Iterator[Flat]:
    """Variants of an outline's call, the likeliest first.

    Each pair holds a constant of the outline and that of the code. `symbols` are the symbolic numbers that the graph
    has a node for.
    """
    signature = target.operator.signature
    fixed = {at for field in signature.fields for at in field.slots} if target.instance is not None else set()
    pairs = [*pairs, *(pair for a, b in pairs if type(a) is type(b) is tuple for pair in zip(a, b))]
    options = []
    for at, (slot, value) in enumerate(zip(signature.slots, flat)):
        is_read = not (at in fixed or at == signature.needs or slot.column.is_tensor or slot.column.structural)
        found = [*(_guesses(value, pairs) if is_read else ()), *([slot.default] if is_read else ()), value]
        usable = (each for each in found if each is value or _fits(each, value, symbols))
        options.append(list({repr(each): each for each in usable}.values()) if is_read else [value])
    is_float = [isinstance(value, float) for value in flat]
    # The made-up value of a float is no guess, unless there is no other.
    options = [each[:-1] if made_up and len(each) > 1 and each[-1] is value else each
               for each, made_up, value in zip(options, is_float, flat)]  # fmt: skip
    return map(list, itertools.islice(itertools.product(*options), _MOST_CALLS))


def _guesses(value: Any, pairs: Sequence[tuple[Any, Any]]) -> Iterator[Any]:
    if isinstance(value, list):
        yield from (list(theirs) for _, theirs in pairs if isinstance(theirs, tuple))
    elif isinstance(value, str):
        yield from (theirs for ours, theirs in pairs if isinstance(ours, str) and ours == value)
    elif type(value) in (int, float):
        numbers = [(a, b) for a, b in pairs if type(a) in (int, float) and _is_number(b)]
        for ours, theirs in numbers:
            if ours == value:
                yield _like(value, fx_graphs.specialized(theirs))
        for form, (ours, theirs) in itertools.product(_FORMS if value else (), numbers):
            if ours == form(value) and isinstance(theirs := fx_graphs.specialized(theirs), int | float) and theirs:
                yield _like(value, float(f"{form(theirs):.15g}"))
        if type(value) is int:  # It may be a dimension, which terms count from the end.
            yield from (theirs for ours, theirs in numbers if type(ours) is int and not isinstance(theirs, float))


def _is_number(value: object) -> bool:
    return type(value) in (int, float, torch.SymInt, torch.SymFloat)


def _like(value: Any, number: Any) -> Any:
    if type(value) is float and type(number) is int:
        return float(number)
    return int(number) if type(value) is int and type(number) is float and number.is_integer() else number


def _fits(guess: Any, value: Any, symbols: Collection[str]) -> bool:
    if isinstance(value, list) and isinstance(guess, list):
        return all(_fits(item, value[0] if value else 0, symbols) for item in guess)
    if isinstance(guess, fx_graphs.SYMBOLIC):
        return str(guess) in symbols and type(value) is (int if isinstance(guess, torch.SymInt) else float)
    return type(guess) is type(value)
