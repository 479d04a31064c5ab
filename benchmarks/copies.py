"""Calls whose cost must not grow with the size of their arguments."""

import torch
from torch import Tensor

from declop import Mut, Op, View, WithResiduals

from .timing import Row

WIDTH, FEW, MANY = 1024, 4, 4096
"""A few rows take 16 kB, and many take 16 MB."""


class SetRow(Op, namespace="bench"):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> None:
        cache[0] = row

    def backward(self, grad_cache: Tensor) -> tuple[Tensor, Tensor]:
        return grad_cache.index_fill(0, torch.tensor([0]), 0), grad_cache[0]


class SetRowAndSum(Op, namespace="bench"):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> Tensor:
        cache[0] = row
        return row.sum()

    def backward(self, grad: Tensor, grad_cache: Tensor) -> tuple[Tensor, Tensor]:
        return grad_cache.index_fill(0, torch.tensor([0]), 0), grad_cache[0] + grad


class SetRowListed(Op, namespace="bench"):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> list[Tensor]:
        cache[0] = row
        return [row.sum()]


class SetRowAtRandom(Op, namespace="bench", random=True):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> Tensor:
        cache[0] = torch.rand_like(row)
        return row.sum()


class SetRowWithEffects(Op, namespace="bench", effects=True):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> Tensor:
        cache[0] = row
        return row.sum()


class FirstSquared(Op, namespace="bench"):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x[0].square(), x.t())

    def backward(self, grad: Tensor, residuals: Tensor) -> Tensor:
        return torch.cat([2 * grad[None] * residuals.t()[:1], torch.zeros_like(residuals.t()[1:])])


class Reverse(Op, namespace="bench", surrogate=True):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x

    def backward(self, grad: Tensor) -> Tensor:
        return -grad


class ReverseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def by_size(work, call, requires_grad=False):
    def contestant(count):
        cache = torch.ones(count, WIDTH, requires_grad=requires_grad)
        return lambda: call(cache)

    return Row(work, {"declop": contestant(MANY), "16 kB": contestant(FEW)}, {"16 kB": 1.5}, calls=20)


def rows():
    row, constant = torch.ones(WIDTH, requires_grad=True), torch.ones(WIDTH)
    # Each call detaches the cache, so that its history does not grow.
    yield by_size("a recorded write of one row to 16 MB", lambda cache: SetRow.apply(cache.detach(), row))
    yield by_size("the same through a view, beside a result", lambda cache: SetRowAndSum.apply(cache.detach()[1:], row))
    for op, how in [(SetRowListed, "returns a list"), (SetRowAtRandom, "draws"), (SetRowWithEffects, "has effects")]:
        compiled = torch.compile(lambda cache, row, op=op: op.apply(cache, row), dynamic=False, fullgraph=True)
        yield by_size(f"compiled, in an op that {how}", lambda cache, compiled=compiled: compiled(cache, constant))
    yield by_size("a residual that is a view of 16 MB", FirstSquared.apply, requires_grad=True)
    x = torch.ones(MANY, WIDTH, requires_grad=True)
    sides = {"declop": lambda: Reverse.apply(x), "Function": lambda: ReverseFunction.apply(x)}
    yield Row("gradient reversal on 16 MB", sides, {"Function": 2}, calls=20)


def peak_bytes(function):
    """The most memory that one call holds at a time, beyond what was there before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
