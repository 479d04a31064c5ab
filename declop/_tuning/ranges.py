"""From the calls that were timed to entries that also cover calls of sizes near theirs.

A model seldom repeats a sequence length exactly, but a time says little about sizes far away. So each size reaches from
half to twice what was measured, and stops halfway to any call that had another winner.

A number that took more than four values, such as a position, gets a range like a size. A float like that is left out.
"""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from .entries import JSON

_REACH = 2
_FEW_VALUES = 4
"""A number that takes more values than this in a recording, such as a position or a learning rate, is no option that
selects another computation. A whole number then counts as a size, and any other is left out."""


@attrs.frozen
class CallShape:
    """The description of a call, split into its sizes and all else."""

    family: str
    """As JSON, with `{"#": index}` for each size. One entry covers only calls of one family."""
    sizes: tuple[int, ...]

    def described(self, sizes: Sequence[object]) -> JSON:
        def restore(value: JSON) -> Any:
            return sizes[value["#"]] if value.keys() == {"#"} else value

        found: JSON = json.loads(self.family, object_hook=restore)
        return found


def varying_numbers(descriptions: Sequence[JSON]) -> set[str]:
    """The names of the arguments that take many values among these calls of one op."""
    values = collections.defaultdict(set)
    for described in descriptions:
        for name, value in described["arguments"].items():
            if type(value) in (int, float):
                values[name].add(value)
    return {name for name, seen in values.items() if len(seen) > _FEW_VALUES}


def split(described: JSON, varying: Collection[str]) -> CallShape:
    sizes: list[int] = []

    def size(value: int) -> JSON:
        sizes.append(value)
        return {"#": len(sizes) - 1}

    def without_sizes(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"shape": [size(each) for each in value["shape"]]}
        return [without_sizes(item) for item in value] if isinstance(value, list) else value

    arguments = {}
    for name, value in described["arguments"].items():
        if name in varying and type(value) is int and value >= 0:
            arguments[name] = size(value)
        elif not (name in varying and type(value) is float):
            arguments[name] = without_sizes(value)
    grad = {"grad": without_sizes(described["grad"])} if "grad" in described else {}
    return CallShape(json.dumps(described | {"arguments": arguments} | grad), tuple(sizes))


def entries_for(winners: dict[CallShape, JSON]) -> Iterator[tuple[CallShape, JSON]]:
    """The entries, each with the call that it was made for. `winners` has {} for a call on which the default stays."""
    covered: set[CallShape] = set()
    for call, winner in winners.items():
        if not winner or call in covered:
            continue
        family = [other for other in winners if other.family == call.family]
        bounds = [[-(-size // _REACH), size * _REACH] for size in call.sizes]
        for other in sorted(family, key=lambda other: max(_distances(call, other), default=0)):
            if winners[other] != winner and _is_within(other, bounds):
                _stop_halfway(bounds, call, other)
        covered.update(other for other in family if _is_within(other, bounds))
        yield call, call.described([low if low == high else f"{low}..{high}" for low, high in bounds]) | winner


def _distances(call: CallShape, other: CallShape) -> list[float]:
    return [abs(math.log((ours + 1) / (theirs + 1))) for ours, theirs in zip(call.sizes, other.sizes)]


def _is_within(call: CallShape, bounds: Sequence[Sequence[int]]) -> bool:
    return all(low <= size <= high for size, (low, high) in zip(call.sizes, bounds))


def _stop_halfway(bounds: list[list[int]], call: CallShape, other: CallShape) -> None:
    """At the geometric mean, in the size in which the two differ most."""
    distances = _distances(call, other)
    index = distances.index(max(distances))
    ours, theirs = call.sizes[index], other.sizes[index]
    middle = math.isqrt(ours * theirs)
    if ours < theirs:
        bounds[index][1] = middle
    else:
        bounds[index][0] = middle + 1
