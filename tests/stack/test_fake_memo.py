"""Within one compile, a fake runs once for each form of call."""

import torch
from torch import Tensor

from declop import Op

from .support import compiled

RUNS = []
WIDTH = [1]


class Widen(Op, namespace="fake_memo"):
    def forward(self, x: Tensor, y: Tensor, k: int) -> Tensor:
        return torch.cat([x + y] * k * WIDTH[0]).contiguous()

    def fake(self, x, y, k):
        RUNS.append((x.shape, x.stride(), x.dtype, x is y, k))
        return x.new_empty(x.shape[0] * k * WIDTH[0], *x.shape[1:])


def model(x, y):
    calls = [(x, y, 1), (x, y, 2), (x, x, 1), (x.T, y, 1), (x.double(), y, 1), (x[:1], y[:1], 1)]
    results = [Widen.apply(*call) for call in calls * 3]
    return [(result, result.shape, result.dtype) for result in results]


def assert_agrees(function, *arguments):
    for actual, expected in zip(function(*arguments), model(*arguments), strict=True):
        assert torch.equal(actual[0], expected[0]) and actual[1:] == expected[1:]


def test_each_form_runs_it_once():
    RUNS.clear()
    assert_agrees(compiled(model), torch.randn(2, 2), torch.randn(2, 2))
    assert len(RUNS) == len(set(RUNS)) == 6


def test_the_next_compile_runs_it_again(monkeypatch):
    for width in (1, 3):
        monkeypatch.setitem(globals(), "WIDTH", [width])
        torch.compiler.reset()
        assert_agrees(compiled(model), torch.randn(2, 2), torch.randn(2, 2))


def test_symbolic_sizes_stay_symbolic():
    graphs = []
    function = compiled(model, graphs, dynamic=True)
    for size in (3, 5):
        assert_agrees(function, torch.randn(size, size), torch.randn(size, size))
    assert len(graphs) == 1
