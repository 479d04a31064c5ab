"""What a tuning costs and gains: `python -m benchmarks.tuning [ROUNDS]`.

The gain is measured on the calls that the example model makes for two prompts and the tokens that follow them.
"""

import contextlib
import functools
import random
import statistics
import sys
from operator import truediv

import torch
from torch import Tensor

import declop
from declop import Op
from declop._calls.calls import calls_of
from declop._dispatch import kernels, registry

from .report import line
from .timing import Row, _time, interleaved, sides

PROMPTS, TOKENS = (16, 256), 8


class UntunedAdd(Op, namespace="bench"):
    """It has no kernel to choose, so it never looks at a tuning."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)


class TunedAdd(Op, namespace="bench"):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def cpu(self, x, y):
        return torch.add(x, y)


def rows():
    tensor = {"dtype": "float32", "shape": ["2..8"], "contiguous": True}
    entry = {"op": "bench::tuned_add", "device": "cpu", "arguments": {"x": tensor, "y": tensor}, "kernel": "forward"}
    tuning, functions = (
        declop.Tuning([entry]),
        {"declop": TunedAdd.apply, "untuned": UntunedAdd.apply, "add": torch.add},
    )
    yield Row("a tuned call", sides(torch.ones(4), torch.ones(4), **functions), {}, lambda: tuning)
    pairs = [(torch.ones(size), torch.ones(size)) for size in range(1, 17)]
    for order, listed in (("turn", pairs * 4), ("no order", random.Random(0).choices(pairs, k=64))):
        loops = {name: lambda f=f, listed=listed: [f(x, y) for x, y in listed] for name, f in functions.items()}
        yield Row(f"64 tuned calls of 16 sizes, in {order}", loops, {}, lambda: tuning, calls=2)


def look_up(rounds):
    for row in rows():
        with row.context():
            times = interleaved(row.contestants, rounds, row.calls)
        added = times.over_rounds(lambda each: (each["declop"] - each["untuned"]) / each["add"])
        line(row.work, f"{times.typical('declop'):.1f} µs", f"adds {added:.2f}x torch.add", "0.5x")


def record_generation():
    from transformers import LlamaForCausalLM

    from .model import FusedLlama, _config

    torch.manual_seed(0)
    config = _config(layers=2)
    config.vocab_size = 256
    model = FusedLlama(LlamaForCausalLM(config).eval())
    with declop.record() as calls:
        for length in PROMPTS:
            model.generate(torch.randint(256, (1, length)), TOKENS)
    return calls


def _in_block(block, function):
    """Microseconds for one call. The first calls in a block work out what it asks for, and fill the CPU's caches."""
    with block:
        function()
        count = max(1, min(20, int(500 / _time(function, 1))))
        if count > 1:
            _time(function, count)
        return _time(function, count)


@torch.no_grad()
def _time_call(operator, flat, tuning, rounds):
    """With the tuning, with the fixed priorities, and with the best kernel named by `prefer`, which looks nothing up.

    The best is picked in some rounds and measured in others, since the least of several noisy times is too low.
    """
    args, kwargs = operator.signature.rebuild(flat)
    function = functools.partial(operator.instance(flat), *args, **kwargs)

    def medians(blocks, rounds):
        times = [[] for _ in blocks]
        for _ in range(rounds):
            for index in random.sample(range(len(blocks)), len(blocks)):
                times[index].append(_in_block(blocks[index], function))
        last = times[-1]  # A machine's speed drifts, so the others are measured against this one within each round.
        return [statistics.median(last) * statistics.median(map(truediv, own, last)) for own in times]

    accepted = kernels.accepting(operator, kernels.candidates(operator, "CPU"), flat)
    named = [declop.prefer(name) for name in (*(kernel.method.name for kernel in accepted), "forward")]
    best = min(zip(medians(named, rounds // 3 + 1), named), key=lambda pair: pair[0])[1]
    return medians([tuning, contextlib.nullcontext(), best], rounds)


def library(rounds):
    calls = record_generation()
    tuning, totals = declop.tune(calls, quiet=True), {}
    for name in calls.counts:
        operator = registry.current(name)
        for call in calls_of(calls, operator):
            times = torch.tensor(_time_call(operator, call.flat(operator), tuning, rounds)) * call.count
            totals[name] = totals.get(name, 0) + times
    totals[f"all {sum(calls.counts.values())} calls, of {len(calls)} kinds"] = sum(totals.values())
    for work, (tuned, fixed, best) in totals.items():
        ratios = f"{tuned / best:.3f}x the best for each call; fixed priorities: {fixed / best:.3f}x"
        line(f"tuned: {work}", f"{tuned / 1000:.2f} ms", ratios, "1.05x" if work not in calls.counts else "")


if __name__ == "__main__":
    torch.set_num_threads(1)
    count = int(sys.argv[1]) if sys.argv[1:] else 40
    look_up(10 * count)
    library(count)
