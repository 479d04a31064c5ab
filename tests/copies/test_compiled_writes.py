"""Inductor runs an op in place although it returns a list, draws or has effects."""

import torch
from torch import Tensor

import declop
from declop import Mut

from .counting import Base, allocations, large

ORDER = []


class Listed(Base):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> list[Tensor]:
        old = cache[0].clone()
        cache[0] += row
        return [old, row * 2]


class Draws(Base, random=True):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> None:
        cache[0] += row * torch.rand(row.shape)


class Logged(Base, effects=True):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> Tensor:
        ORDER.append(cache[0, 0].item())
        cache[0] += row
        return row * 2

    def fake(self, cache, row):
        return torch.empty_like(row)


class Counts(Base):
    def forward(self, caches: Mut[list[Tensor]], row: Tensor) -> int:
        for cache in caches:
            cache[0] += row
        return int(row.count_nonzero())

    def fake(self, caches, row):
        return declop.dynamic_size()


def both_ways(function, *arguments):
    """Checks the results, the writes and the effects against eager mode, and gives the large allocations."""
    compiled, found = torch.compile(function, fullgraph=True), []
    compiled(*map(torch.clone, arguments))
    for run in (function, compiled):
        own = [argument.clone() for argument in arguments]
        torch.manual_seed(0)
        ORDER.clear()
        with allocations() as made:
            results = run(*own)
        found.append((results, own, list(ORDER)))
    torch.testing.assert_close(*found)
    return made


def test_no_buffer_is_copied():
    def function(whole, layers, flat, listed, row):
        old = Listed.apply(whole, row)
        Draws.apply(whole, row)
        doubled = Logged.apply(whole, row)
        Logged.apply(layers[1], row)
        Listed.apply(flat.view(-1, 100), row)
        return old, doubled, Counts.apply([listed], row)

    arguments = large(), torch.stack([large(), large()]), large().flatten(), large(), torch.ones(100)
    assert both_ways(function, *arguments) == []


def test_a_value_that_is_still_needed_is_kept():
    def function(a, b, c, d, row):
        before, copy = a * 2, b.clone()
        Logged.apply(a, row)
        Listed.apply(copy, row)
        Listed.apply(c, row)
        between = c.clone()
        Logged.apply(c, row)
        Listed.apply(d[1:], d[1].clone())
        return before, a * 3, copy, between, d * 1

    both_ways(function, *(torch.rand(3, 2) for _ in range(4)), torch.ones(2))
