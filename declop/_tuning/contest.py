"""Timing kernels against each other on one call, and deciding whether the fastest has really beaten the default."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_LEAST_GAIN = 0.03
_DEVIATIONS = 2.5
"""By chance, two equal kernels each win half of the rounds. A winner must be so many standard deviations above that."""
_LEAST_ROUNDS, _ROUNDS_IF_CLOSE, _MOST_ROUNDS = 12, 60, 1000
_OUT_AFTER, _OUT_FACTOR = 4, 2.0
"""A kernel is timed no further once its best time in so many rounds is so many times the leader's median."""


class Outcome(NamedTuple):
    winner: str
    seconds: dict[str, float]
    """The median of each kernel."""


def decide(timers: Mapping[str, Callable[[], float]], seconds: float) -> Outcome:
    """The first timer is the default's. Each round runs all of them in turn, so that drift affects all alike."""
    default, running, times = next(iter(timers)), list(timers), {name: list[float]() for name in timers}
    end, leader = time.perf_counter() + seconds, default
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name in running if rounds % 2 else running[::-1]:
            times[name].append(timers[name]())
        medians = {name: statistics.median(times[name]) for name in running}
        leader = min(running, key=medians.__getitem__)
        if rounds >= _OUT_AFTER:
            running = [name for name in running if min(times[name]) <= _OUT_FACTOR * medians[leader]]
        is_close = default in running and _gains(times[leader], times[default]) != _is_sure(
            times[leader], times[default]
        )
        is_enough = rounds >= (_ROUNDS_IF_CLOSE if is_close else _LEAST_ROUNDS) and time.perf_counter() >= end
        if is_enough or len(running) == 1:
            break
    is_won = default not in running or _is_sure(times[leader], times[default])
    return Outcome(leader if is_won else default, {name: statistics.median(found) for name, found in times.items()})


def _gains(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return statistics.median(ours) < (1 - _LEAST_GAIN) * statistics.median(theirs)


def _is_sure(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    lead = sum(1 if one < other else -1 for one, other in zip(ours, theirs))
    return _gains(ours, theirs) and lead >= _DEVIATIONS * math.sqrt(len(ours))
