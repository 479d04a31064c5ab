"""Timing contestants side by side, so that whatever disturbs one disturbs all."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import time
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    contestants: dict
    """Functions of no arguments, by name. "declop" is held against the others."""
    targets: dict
    context: object = contextlib.nullcontext
    calls: int = 100
    """How many in a row make one round."""


def sides(*arguments, **functions):
    """Contestants that each call a function with these arguments."""
    return {name: lambda f=f: f(*arguments) for name, f in functions.items()}


class Times(dict):
    """For each contestant, the microseconds of one call in each round."""

    def typical(self, name):
        return statistics.median(self[name])

    def over_rounds(self, figure):
        """The median of a figure that is worked out within each round. A machine's speed drifts between rounds."""
        return statistics.median(figure(dict(zip(self, times))) for times in zip(*self.values()))

    def ratio(self, name, peer):
        return self.over_rounds(lambda times: times[name] / times[peer])


def interleaved(contestants, rounds, calls=100):
    """Each round runs every contestant `calls` times in a row. Their order turns round from one to the next."""
    times, order = Times({name: [] for name in contestants}), list(contestants)
    for function in contestants.values():
        _time(function, calls)
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in order:
                times[name].append(_time(contestants[name], calls))
            order.reverse()
    finally:
        gc.enable()
    return times


def side_by_side(contestants, rounds):
    """For work that takes so long that the machine's speed changes meanwhile. It needs Linux.

    In each round, every contestant runs once in a fork of this process. The forks share one core, and so take turns.
    """
    times, context = Times({name: [] for name in contestants}), multiprocessing.get_context("fork")
    for function in contestants.values():
        function()
    gc.collect()
    gc.freeze()  # a collection would copy every page
    finished = context.SimpleQueue()

    def run(name):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        finished.put((name, _time(contestants[name], 1)))

    for _ in range(rounds):
        forks = [context.Process(target=run, args=(name,)) for name in contestants]
        for fork in forks:
            fork.start()
        for fork in forks:
            fork.join()
            if fork.exitcode:
                raise RuntimeError("A contestant failed.")
            name, microseconds = finished.get()
            times[name].append(microseconds)
    return times


def _time(function, calls):
    repeats = range(calls)
    start = time.thread_time_ns()
    for _ in repeats:
        function()
    return (time.thread_time_ns() - start) / calls / 1000
