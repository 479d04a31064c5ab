"""What an op's fake says about the results of a real call, found without running the fake for each call.

Calls have the same *form* if they differ only in the data of their tensors. What the fake gave while a graph was traced
is kept for that form. Any other form comes from dynamic shapes, or from a graph that another process traced. Then the
fake runs once on symbolic sizes, which answers for all the sizes that take the same branches in it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._lower.signature import Flat, map_slots, tensors_in
from .._torch import compilers, keys, tracing
from .._torch.symbolic_sizes import SymbolicRun
from . import shared_results
from .operator import Operator

MAX_FORMS = 1024
_MAX_SYMBOLIC_RUNS = 8
"""For calls that differ only in sizes. A fake that needs more than this fixes a size, as `int()` does."""
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class DataDependent:
    """Stands for a number that the fake left open."""

    def __repr__(self) -> str:
        return "?"


ANY = DataDependent()


class OutputMetadata(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    subclass: type | None
    """One that has a `__torch_dispatch__`. To a graph, any other is a plain tensor."""
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    inner: tuple[OutputMetadata, ...]
    places: tuple[tuple[int, Any], ...] = ()
    """For a `View`, each argument with the same storage: its index among the tensors, and the distance from it."""


def describe(value: Any) -> Any:
    """Returns, real or fake, with an `OutputMetadata` in place of each tensor."""
    if not isinstance(value, Tensor):
        return [describe(item) for item in value] if isinstance(value, list | tuple) else value
    kind = type(value)
    is_plain = kind is Tensor or issubclass(kind, compilers.TRACING_TENSORS) or not tracing.overrides_dispatch(kind)
    basics = value.dtype, value.device, value.layout, None if is_plain else kind
    if value.is_nested:
        return OutputMetadata(*basics, (), (), 0, ())
    if is_plain and value.layout is torch.strided:
        return OutputMetadata(*basics, tuple(value.shape), value.stride(), value.storage_offset(), ())
    inner = tracing.inner_tensors(value) if tracing.is_wrapper(value) else []
    return OutputMetadata(*basics, tuple(value.shape), (), 0, tuple(describe(inner)))


def describe_returns(operator: Operator, flat: Flat, returns: Flat) -> Flat:
    described: Flat = describe(returns)
    views, tensors = operator.signature.views, tensors_in(flat)

    def placed(view: Tensor) -> OutputMetadata:
        found, own = shared_results.sources(operator, flat, view), describe(view)
        places = [
            (index, own.offset * view.element_size() - tensor.storage_offset() * tensor.element_size())
            for index, tensor in enumerate(tensors)
            if any(tensor is source for source in found)
        ]
        metadata: OutputMetadata = own._replace(offset=0, places=tuple(places)) if places else own
        return metadata

    for position in views:
        described[position] = map_slots(placed, [returns[position]])[0]
    return described


def _with_numbers(value: Any, evaluate: Callable[[Any], Any]) -> Any:
    """A description with no symbolic number left in it."""
    if isinstance(value, _SYMBOLIC):
        number = evaluate(value)
        return ANY if number is None else number
    if not isinstance(value, list | tuple):
        return value
    items = [_with_numbers(item, evaluate) for item in value]
    return OutputMetadata(*items) if isinstance(value, OutputMetadata) else type(value)(items)


def _is_size(operator: Operator, slot: int) -> bool:
    column = operator.signature.slots[slot].column
    return column.base == "SymInt" and not column.structural


def form_of(operator: Operator, flat: Flat) -> tuple[Hashable, tuple[Any, ...]]:
    """The part that no graph leaves dynamic, and the sizes, strides and ints."""
    fixed: list[Hashable] = []
    numbers: list[Any] = []
    for index, slot in enumerate(flat):
        entries = slot if isinstance(slot, list | tuple) else [slot]
        fixed.append(len(entries))
        for entry in entries:
            if isinstance(entry, Tensor):
                fixed.append((entry.dtype, entry.device, entry.layout, entry.dim()))
                if not entry.is_nested:
                    numbers += (*entry.shape, *entry.stride()) if entry.layout is torch.strided else entry.shape
            elif entry is not None and _is_size(operator, index):
                fixed.append(int)
                numbers.append(entry)
            elif not isinstance(entry, torch.Generator):
                fixed.append(repr(tracing.hint(entry) if isinstance(entry, _SYMBOLIC) else entry))
    return tuple(fixed), tuple(numbers)


class ExpectedOutputs:
    """For one op. Each answer is a description of its returns, or None where the fake cannot tell."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, list[Flat]] = {}
        """A fake that reads a global may have told two graphs different things."""
        self._found: dict[Hashable, Flat | None] = {}
        self._runs: dict[Hashable, list[tuple[SymbolicRun, Flat] | None]] = {}

    def note(self, operator: Operator, flat: Flat, returns: Flat) -> None:
        """Keep what the fake has just told a tracer."""
        fixed, numbers = form_of(operator, flat)
        hints = tuple(map(tracing.hint, numbers))
        self._found, self._runs = {}, {}
        if None not in hints:
            if len(self._traced) > MAX_FORMS:
                self._traced.clear()
            told = self._traced.setdefault((fixed, hints), [])
            expected = _with_numbers(describe_returns(operator, flat, returns), tracing.hint)
            told[:] = [expected, *(other for other in told if other != expected)]

    def find(self, operator: Operator, flat: Flat, fits: Callable[[Flat], bool]) -> Flat | None:
        """What a graph expects of this call. Where there are several answers, one that `fits` is preferred."""
        form = form_of(operator, flat)
        if told := self._traced.get(form):
            return told[0] if len(told) == 1 else next(filter(fits, told), told[0])
        if operator.definition.options.effects and operator.definition.fake is None:
            return None  # Its fake would run `forward`, and so its effects.
        expected = self._found[form] if form in self._found else self._from_symbolic_run(operator, flat, *form)
        # Only the fake itself, on these very sizes, may refuse a result.
        if (form not in self._found) if expected is None else not fits(expected):
            expected = _from_fake(operator, flat)
        if len(self._found) > MAX_FORMS:
            self._found = {}
        self._found[form] = expected
        return expected

    def _from_symbolic_run(self, operator: Operator, flat: Flat, fixed: Hashable, numbers: Any) -> Flat | None:
        if len(self._runs) > MAX_FORMS:
            self._runs = {}
        runs = self._runs.setdefault(fixed, [])
        for run, described in filter(None, runs):
            if evaluate := run.substitute(numbers):
                expected: Flat = _with_numbers(described, evaluate)
                return expected
        if len(runs) >= _MAX_SYMBOLIC_RUNS or None in runs:
            return None
        runs.append(made := _run_symbolically(operator, flat))
        return None if made is None else _with_numbers(made[1], tracing.hint)


def _run_symbolically(operator: Operator, flat: Flat) -> tuple[SymbolicRun, Flat] | None:
    run = SymbolicRun()

    def symbolic(is_size: bool, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(functools.partial(symbolic, is_size), value))
        if isinstance(value, Tensor):
            return run.tensor(value)
        return run.number(value) if is_size and value is not None else value

    try:
        with compilers.apart_from_modes(mode=run.mode):
            return run, _call(operator, [symbolic(_is_size(operator, index), slot) for index, slot in enumerate(flat)])
    except Exception:  # The fake, or the layout of an argument, needs plain sizes.
        return None


def _from_fake(operator: Operator, flat: Flat) -> Flat | None:
    try:
        with compilers.apart_from_modes() as to_fake:
            expected: Flat = _with_numbers(_call(operator, map_slots(to_fake, flat)), tracing.hint)
            return expected
    except Exception:  # No graph can have been traced with such arguments.
        return None


def _call(operator: Operator, fakes: Flat) -> Flat:
    """Through the dispatcher, since a tracer would also get a fake that somebody else has registered."""
    with torch.no_grad(), keys.without_autocast():
        return describe_returns(operator, fakes, operator.call(fakes))
