"""Checks that a kernel returns the values that its fake gave to a graph.

A number, a string or a None that a fake returns becomes a constant of the graph. If it was only a placeholder, the
compiled code would go on with the wrong value, and nothing else would notice.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch

from .._dispatch import graph_expectations
from .._dispatch.operator import Operator
from .._errors import ContractError
from .._lower.signature import Flat, map_slots
from .._torch import compilers, patches, tracing
from .._types.kind import Arity
from .._types.results import ENCODED_VALUES
from . import forms, invalidation, shape_annotations

Fake: TypeAlias = Callable[[Operator, Flat], Flat]
Facts: TypeAlias = list[tuple[object, ...]]


class Assumed(NamedTuple):
    facts: Facts
    with_shapes: bool
    text: str


_OPEN = "any"
_FOR_VALUES = (
    "In `fake`, give an int that depends on data as declop.dynamic_size(); return other such values in tensors"
)


def _gives_values(operator: Operator) -> bool:
    return any(column is ENCODED_VALUES or not column.is_tensor for column in operator.signature.returns)


def _has_assumptions(operator: Operator) -> bool:
    """A fake that is `forward` itself assumes nothing, unless `forward` gives something else on each run."""
    definition, signature = operator.definition, operator.signature
    if definition.fake is None and signature.returns and shape_annotations.describes(signature):
        return True
    has_constants = _gives_values(operator) or any(column.arity is Arity.MAYBE for column in signature.returns)
    return has_constants and (definition.fake is not None or definition.is_random or definition.options.effects)


def when_defined(operator: Operator, fake: Fake) -> None:
    """A program that is loaded from a file was traced in another process."""
    if _gives_values(operator) and _has_assumptions(operator):
        graph_expectations.of(operator).check = functools.partial(_check_returns, fake)


def when_traced(operator: Operator, fake: Fake) -> None:
    if not _has_assumptions(operator):
        return
    if graph_expectations.of(operator).check is None:
        graph_expectations.of(operator).check = functools.partial(_check_returns, fake)
    if _gives_values(operator):
        patches.keep_in_graphs(operator.overload)


def _comes_from_class() -> bool:
    """Whether the call is an eager one, whose caller gets what the kernel returned."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_d_dispatched":
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        is_passing = file.startswith("<declop") or module.startswith(("declop.", "torch._ops", "torch.overrides"))
        frame = frame.f_back if is_passing else None
    return frame is not None


def _known(value: Any) -> object:
    if type(value) is int or not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return _OPEN if tracing.hint(value) is None else tracing.hint(value)


def _facts(operator: Operator, returns: Flat, with_shapes: bool) -> Facts:
    facts: Facts = []
    for column, value in zip(operator.signature.returns, returns):
        if column is ENCODED_VALUES or with_shapes:
            facts.append((value.dtype, *map(_known, value.shape)))
        else:
            facts.append((value is None,) if column.is_tensor else (_known(value),))
    return facts


def _agree(assumed: Facts, actual: Facts) -> bool:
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
        value if column is ENCODED_VALUES else map_slots(lambda t: _Shown(f"{t.dtype}{list(t.shape)}"), [value])[0]
        for column, value in zip(signature.returns, returns)
    ]
    count, values = len(signature.result.columns), []
    for packing, part in ((signature.result, shown[:count]), (signature.residuals, shown[count:])):
        values += packing.slots(part) if packing else []
    return repr(values[0] if len(values) == 1 else tuple(values))


def _check_returns(fake: Fake, operator: Operator, flat: Flat, returns: Flat) -> None:
    if not (invalidation.was_traced(operator) or tracing.may_have_loaded_programs()):
        return
    assumed = forms.remembered(_assumed, fake, operator, flat)
    if assumed is None or _agree(assumed.facts, _facts(operator, returns, assumed.with_shapes)) or _comes_from_class():
        return
    if assumed.with_shapes:
        source, remedy = (
            "its annotations",
            "Correct the shapes, and name an exact dtype such as Float32; or write `fake`",
        )
    else:
        source, remedy = "its fake" if operator.definition.fake else "forward, when traced", _FOR_VALUES
    raise ContractError(
        f"{operator.title} ({operator.definition.place}) returned something other than what traced code assumes.\n"
        f"  from {source}: {assumed.text}\n  from the kernel: {_show(operator, returns)}\n{remedy}."
    )


def _assumed(fake: Fake, operator: Operator, flat: Flat) -> Assumed | None:
    with_shapes = operator.definition.fake is None and shape_annotations.describes(operator.signature)
    try:
        with compilers.apart_from_modes() as to_fake:
            returns = fake(operator, map_slots(to_fake, flat))
            return Assumed(_facts(operator, returns, with_shapes), with_shapes, _show(operator, returns))
    except Exception:  # No graph can have been traced with such arguments.
        return None
