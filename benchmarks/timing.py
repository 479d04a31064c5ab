"""Timing contestants side by side, so that whatever disturbs one disturbs all."""

import gc
import time


def interleaved(contestants, rounds, calls=200):
    """The best CPU time per call, in microseconds. Each round runs every contestant once, `calls` times in a row.

    A contestant is a function of no arguments, or such a function paired with a context to run it in.
    """
    best = dict.fromkeys(contestants, float("inf"))
    gc.collect()
    gc.disable()
    try:
        for _ in range(rounds + 1):
            for name, contestant in contestants.items():
                function, context = contestant if isinstance(contestant, tuple) else (contestant, None)
                if context is None:
                    best[name] = min(best[name], _time(function, calls))
                else:
                    with context():
                        best[name] = min(best[name], _time(function, calls))
    finally:
        gc.enable()
    return best


def _time(function, calls):
    repeats = range(calls)
    start = time.thread_time_ns()
    for _ in repeats:
        function()
    return (time.thread_time_ns() - start) / calls / 1000
