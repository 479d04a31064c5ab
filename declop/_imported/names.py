"""The Python names of ops and overloads. No two share one, and each leads back to its owner."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

VERBATIM = "op_"
"""Before an op's own name, this gives a name that always works. No name in camel case begins with a small letter."""

_TAKEN = frozenset({*keyword.kwlist, "apply", "forward", "mro"})


def camel_case(op: str) -> str:
    """`max_pool2d` gives `MaxPool2d`. Underscores at either end stay: `Add_`, `_Softmax`, `__And__`."""
    core = op.strip("_")
    joined = re.sub(r"(?:^|_)([^_])", lambda match: match[1].upper(), core)
    return op.replace(core, joined, 1)


def plain_op(name: str) -> str | None:
    """The op that has the first claim on a class name: no capitals, and no underscore before a digit."""
    core = name.strip("_")
    op = name.replace(core, re.sub(r"(?<=.)(?=[A-Z])", "_", core).lower(), 1)
    return op if camel_case(op) == name and not keyword.iskeyword(name) else None


def class_names(ops: Iterable[str]) -> dict[str, str]:
    """The class name of each op of a namespace. `complex` is `Complex`, which leaves `op_Complex` for `Complex`."""
    rivals: dict[str, list[str]] = {}
    for op in ops:
        rivals.setdefault(camel_case(op), []).append(op)
    names = {}
    for name, group in rivals.items():
        is_free = len(group) == 1 and not keyword.iskeyword(name)
        names.update({op: name if is_free or op == plain_op(name) else VERBATIM + op for op in group})
    return names


def attribute_name(overload: str) -> str:
    """The overload `from` is the attribute `from_`, and so `from_` has to be `from__`."""
    return f"{overload}_" if overload.rstrip("_") in _TAKEN else overload
