"""What graphs take from a fake on trust, held against what the kernel really returns.

A number, a string or a None that a fake returns becomes a constant of the graph. If it was only a placeholder, the
compiled code would go on with the wrong value, and nothing else would notice.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import ContractError
from .._lower.signature import Flat, map_slots
from .._torch import tracing
from .._types.kind import Arity
from .._types.results import OUTLINE
from . import shapes
from .operator import Operator

_REMEMBERED = 256
_OPEN = "any"
_FOR_VALUES = (
    "In `fake`, give an int that depends on data as declop.dynamic_size(); return other such values in tensors"
)


def are_made(operator: Operator) -> bool:
    """A fake that is `forward` itself assumes nothing, unless `forward` gives something else on each run."""
    definition, signature = operator.definition, operator.signature
    if definition.fake is None and signature.returns and shapes.describes(signature):
        return True
    has_values = any(c is OUTLINE or not c.is_tensor or c.arity is Arity.MAYBE for c in signature.returns)
    return has_values and (definition.fake is not None or definition.draws or definition.options.effects)


def watch(operator: Operator, fake: Callable[[Operator, Flat], Flat]) -> None:
    if getattr(operator, "audit", None) is None:
        operator.audit = functools.partial(_audit, fake)
        operator.changed()
        if any(column is OUTLINE or not column.is_tensor for column in operator.signature.returns):
            tracing.keep_in_graphs(operator.overload)


def _known(value: Any) -> object:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return _OPEN if tracing.hint(value) is None else tracing.hint(value)


def _facts(operator: Operator, returns: Flat) -> list[tuple[object, ...]]:
    with_shapes = operator.definition.fake is None and shapes.describes(operator.signature)
    facts: list[tuple[object, ...]] = []
    for column, value in zip(operator.signature.returns, returns):
        if column is OUTLINE or with_shapes:
            facts.append((value.dtype, *map(_known, value.shape)))
        else:
            facts.append((value is None,) if column.is_tensor else (_known(value),))
    return facts


def _agree(assumed: list[tuple[object, ...]], actual: list[tuple[object, ...]]) -> bool:
    return assumed == actual or all(
        len(ours) == len(theirs) and all(a is _OPEN or repr(a) == repr(b) for a, b in zip(ours, theirs))
        for ours, theirs in zip(assumed, actual)
    )


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _show(operator: Operator, returns: Flat) -> str:
    signature = operator.signature
    shown = [
        value if column is OUTLINE else map_slots(lambda t: _Shown(f"{t.dtype}{list(t.shape)}"), [value])[0]
        for column, value in zip(signature.returns, returns)
    ]
    count, values = len(signature.result.columns), []
    for packing, part in ((signature.result, shown[:count]), (signature.residuals, shown[count:])):
        values += packing.slots(part) if packing else []
    return repr(values[0] if len(values) == 1 else tuple(values))


def _audit(fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat, returns: Flat) -> None:
    known: dict[str, tuple[list[tuple[object, ...]], str] | None] = operator.cache.setdefault("assumed", {})
    key = repr(map_slots(lambda tensor: (tensor.shape, tensor.dtype, tensor.is_cpu), flat))
    if key not in known and len(known) > _REMEMBERED:
        known.clear()
    assumed = known[key] if key in known else known.setdefault(key, _assumed(fake, operator, flat))
    if assumed is None or _agree(assumed[0], _facts(operator, returns)):
        return
    if operator.definition.fake is None and shapes.describes(operator.signature):
        source, remedy = (
            "its annotations",
            "Correct the shapes, and name an exact dtype such as Float32; or write `fake`",
        )
    else:
        source, remedy = "its fake" if operator.definition.fake else "forward, when traced", _FOR_VALUES
    raise ContractError(
        f"{operator.title} ({operator.definition.place}) returned something other than what traced code assumes.\n"
        f"  from {source}: {assumed[1]}\n  from the kernel: {_show(operator, returns)}\n{remedy}."
    )


def _assumed(
    fake: Callable[[Operator, Flat], Flat], operator: Operator, flat: Flat
) -> tuple[list[tuple[object, ...]], str] | None:
    try:
        with tracing.new_fake_mode() as imitate:
            returns = fake(operator, map_slots(imitate, flat))
            return _facts(operator, returns), _show(operator, returns)
    except Exception:  # No graph can have been traced with such arguments.
        return None


def confirm(operator: Operator, returns: Flat, from_forward: Callable[[], Flat]) -> None:
    """An exported program may run in a process that has traced nothing. So ask `forward` now, if it can tell."""
    try:
        with tracing.private_sizes(()):
            actual = from_forward()
    except Exception:  # With a fake written, forward need not run without data.
        return
    if not _agree(_facts(operator, returns), _facts(operator, actual)):
        raise ContractError(
            f"{operator.title}.fake returns {_show(operator, returns)}, which an exported program would keep as "
            f"a constant, but forward computes something else, or from data.\n{_FOR_VALUES}."
        )
