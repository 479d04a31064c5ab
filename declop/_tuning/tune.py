"""`declop.tune`: for each recorded call, the fastest kernel that is right."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._calls.calls import Calls, RecordedCall, calls_of, has_backward
from .._compare.tensors import is_dense, short
from .._dispatch import registry
from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._explain.report import table
from .._functions import current_operator
from .._lower.signature import Flat, tensors_in
from .._op import Op
from .._types.kind import describe
from ..testing._state import isolated
from ..testing._timing import duration
from ..testing._trial import Settings
from . import contest, entries, ranges
from .candidates import Candidates, CannotTune
from .entries import JSON
from .tuning import Tuning

_PASSES = {"kernel": "forward", "backward": "backward"}
"""The keys of an entry that name a kernel, and the pass that each is for."""
_Step: TypeAlias = tuple[RecordedCall, str]
"""One pass of one call: the call, and a key of `_PASSES`."""


class _TuneOptions(NamedTuple):
    seconds: float
    settings: Settings
    device: torch.device | str | None
    quiet: bool


class _Findings:
    """What is printed at the end."""

    def __init__(self) -> None:
        self.rows = [["op", "tensors (* not contiguous)", "calls", "pass", "default", "chosen", "gain", "others"]]
        self.rejected: dict[str, str] = {}
        self.declined: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    def __str__(self) -> str:
        blocks = ["\n".join(table(self.rows)) if self.rows[1:] else "No recorded call has kernels to choose between."]
        notes = {"Rejected": self.rejected, "Declined some calls": self.declined, "Not tuned": self.skipped}
        for title, reasons in notes.items():
            if reasons:
                blocks.append("\n".join([f"{title}:", *(f"  {name}: {reason}" for name, reason in reasons.items())]))
        return "\n\n".join(blocks)


def _in_brief(tensors: Iterable[Tensor]) -> str:
    """Such as `float32 2x8 8 int64 2`. A tensor that is not contiguous has a star."""
    words, dtype = [], None
    for tensor in tensors:
        if tensor.dtype is not dtype:
            words.append(short(dtype := tensor.dtype))
        words.append(("x".join(map(str, tensor.shape)) or "scalar") + ("" if tensor.is_contiguous() else "*"))
    return " ".join(words)


class _OpTuner:
    def __init__(self, operator: Operator, calls: Calls, options: _TuneOptions, findings: _Findings) -> None:
        self.operator, self.calls, self.options, self.findings = operator, calls, options, findings
        self.varying: set[str] = set()
        self.shapes: dict[_Step, ranges.CallShape] = {}
        self.taking: dict[_Step, list[str]] = {}
        """The kernels that take a step, with the default first."""
        self.wrong: set[tuple[str, str]] = set()
        """Families of calls, each with a kernel that is wrong on one. Entries reach beyond the sizes that were tried,
        so that kernel serves no call of the family."""

    def entries(self) -> Iterator[JSON]:
        described = self._forward_descriptions()
        self.varying = ranges.varying_numbers(list(described.values()))
        for count, call in enumerate(described, 1):
            self._show("verifying call", count, len(described))
            self.shapes[call, "kernel"] = ranges.split(described[call], self.varying)
            with self._unless_impossible(), self._candidates(call) as candidates:
                self._verify(call, candidates)
        for key, name in _PASSES.items():
            # Calls that an entry cannot tell apart are timed once, by the most frequent.
            by_shape = collections.defaultdict(list)
            for call in (call for call in described if (call, key) in self.shapes):
                by_shape[self.shapes[call, key]].append(call)
            winners: dict[ranges.CallShape, JSON] = {shape: {} for shape in by_shape}
            notes = {}
            for count, (shape, calls) in enumerate(by_shape.items(), 1):
                self._show(f"timing {name} pass", count, len(by_shape))
                with self._unless_impossible():
                    if found := self._choose(calls, key):
                        winners[shape][key], notes[shape] = found
            yield from (entry | {"note": notes[shape]} for shape, entry in ranges.entries_for(winners))

    def _forward_descriptions(self) -> dict[RecordedCall, JSON]:
        """With the most frequent call first."""
        described = {}
        for call in sorted(calls_of(self.calls, self.operator), key=lambda call: -call.count):
            flat = call.flat(self.operator, self.options.device)
            if all(map(is_dense, tensors_in(flat))):
                described[call] = self._describe(self.operator, flat)
            else:
                self.findings.skipped[self.operator.title] = "calls with sparse, quantized or nested tensors"
        return described

    def _describe(self, operator: Operator, flat: Flat) -> JSON:
        device = entries.device_model(entries.device_of(flat))
        return {"op": self.operator.qualname, "device": device} | entries.describe_call(operator, flat)

    @contextlib.contextmanager
    def _unless_impossible(self) -> Iterator[None]:
        try:
            yield
        except CannotTune as reason:
            self.findings.skipped[self.operator.title] = str(reason)

    @contextlib.contextmanager
    def _candidates(self, call: RecordedCall) -> Iterator[Candidates]:
        """On a copy that lives only for this block."""
        operator, options = self.operator, self.options
        with isolated(()):
            flat = call.flat(operator, options.device)
            candidates = Candidates(operator, flat, options.settings, has_backward(self.calls, call))
        with isolated(candidates.trial.devices, candidates.trial.generators):
            yield candidates

    def _verify(self, call: RecordedCall, candidates: Candidates) -> None:
        faults, backward_op = {"kernel": candidates.forward_faults()}, self.operator.backward_op
        right = [name for name, fault in faults["kernel"].items() if fault is None]
        if right and backward_op is not None and (flat := candidates.backward_call()) is not None:
            self.shapes[call, "backward"] = ranges.split(self._describe(backward_op, flat), self.varying)
            # The last is the reference. Only it is sure to draw the numbers that the right gradients belong to.
            kernel = right[-1] if self.operator.definition.is_random else right[0]
            faults["backward"] = candidates.backward_faults(flat, kernel)
        for key, found in faults.items():
            self.taking[call, key] = list(found)
            for name in filter(found.get, found):
                self.wrong.add((self.shapes[call, key].family, name))
                reason = f"on {candidates.trial}, {found[name]}"
                self.findings.rejected.setdefault(f"{self.operator.title}.{name}", reason)
        for name, reason in candidates.declined.items():
            self.findings.declined.setdefault(f"{self.operator.title}.{name}", reason)

    def _right(self, call: RecordedCall, key: str) -> list[str]:
        return [name for name in self.taking[call, key] if (self.shapes[call, key].family, name) not in self.wrong]

    def _choose(self, calls: Sequence[RecordedCall], key: str) -> tuple[str, str] | None:
        """The kernel that is to replace the default in one pass, and a note that says why."""
        call = next((call for call in calls if len(self.taking.get((call, key), ())) > 1), None)
        if call is None:
            return None
        default, names, forward = self.taking[call, key][0], self._right(call, key), self._right(call, "kernel")
        if not (names and forward):
            raise CannotTune(f"no kernel is right in the {_PASSES[key]} pass")
        with self._candidates(call) as candidates:
            if key == "kernel":
                timers = {name: candidates.forward_timer(name) for name in names}
            else:
                timers = {name: candidates.backward_timer(forward[0], name) for name in names}
            winner, seconds = contest.decide(timers, self.options.seconds)
            tensors = _in_brief(candidates.trial.inputs.values())
        timed = {name: f"{name} {duration(seconds[name])}" for name in names}
        before = timed.get(default, f"{default}, which is wrong")
        gain = f"{seconds[default] / seconds[winner]:.2f}x" if default in seconds and seconds[winner] else ""
        others = ", ".join(text for name, text in timed.items() if name not in (default, winner))
        chosen = ["the default", ""] if winner == default else [timed[winner], gain]
        count = str(sum(each.count for each in calls))
        self.findings.rows.append([self.operator.title, tensors, count, _PASSES[key], before, *chosen, others])
        return None if winner == default else (winner, f"{timed[winner]} against {before}")

    def _show(self, doing: str, count: int, total: int) -> None:
        """Before the work, so that a crash points at its cause."""
        if not self.options.quiet:
            print(f"{self.operator.title}: {doing} {count} of {total}", file=sys.stderr, flush=True)


def tune(
    calls: Calls,
    *,
    ops: Iterable[Op | type[Op]] | None = None,
    seconds: float = 0.2,
    rtol: float = 0.0,
    atol: float = 0.0,
    device: torch.device | str | None = None,
    quiet: bool = False,
) -> Tuning:
    """For each recorded call, find the fastest kernel that is right, forward and backward.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     def cpu(self, x):
    ...         return x + 1  # right only for ones
    >>> with declop.record() as calls:
    ...     _ = Double.apply(torch.zeros(2))
    >>> tuning = declop.tune(calls, seconds=0.01, quiet=True)
    >>> [entry["kernel"] for entry in tuning.entries]
    ['forward']

    Every kernel that takes a call is compared with `forward` in its results, writes and gradients, and is then timed on
    copies. The kernel with the highest priority stays, unless it is wrong or another wins by more than the noise.

    Args:
        calls: what `declop.record()` gives, or `Calls.load`.
        ops: the ops to tune. By default, all that have recorded calls.
        seconds: how long to time the kernels on one call, in each pass. Slow kernels take longer.
        rtol, atol: error to allow beyond rounding, for kernels that approximate on purpose.
        device: where to run the calls, if not where they were recorded.
        quiet: print neither the progress, to standard error, nor the table of times and rejected kernels.
    """
    if not isinstance(calls, Calls):
        remedy = "Pass what declop.record() gives, or declop.Calls.load(path)."
        raise ArgumentError(f"declop.tune takes a declop.Calls, but got {describe(calls)}.\n{remedy}")
    options, findings, found = _TuneOptions(seconds, Settings(rtol, atol), device, quiet), _Findings(), list[JSON]()
    for operator in _operators(calls, ops, findings):
        if operator.definition.options.effects:
            findings.skipped[operator.title] = "it has effects=True, so it must not run more often than it is called"
        elif operator.kernels or (operator.backward_op and operator.backward_op.kernels):
            found += _OpTuner(operator, calls, options, findings).entries()
    if not quiet:
        print(findings)
    return Tuning([{key: value for key, value in entry.items() if value} for entry in found])


def _operators(calls: Calls, ops: Iterable[Op | type[Op]] | None, findings: _Findings) -> list[Operator]:
    recorded = calls.counts
    names = list(recorded) if ops is None else list(dict.fromkeys(current_operator(op).qualname for op in ops))
    found = []
    for name in names:
        operator = registry.current(name)
        if operator is not None and name in recorded:
            found.append(operator)
        else:
            findings.skipped[name] = "no call of it was recorded" if operator else "it is not defined here"
    if not found:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in findings.skipped.items()) or " none was recorded."
        raise ArgumentError(
            f"declop.tune has no calls to tune:{reasons}\nImport the ops, and record code that calls them."
        )
    return found
