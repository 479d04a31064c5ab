"""`declop.tune`, on a clock that only the kernels move."""

import itertools
import json
import random
import types

import pytest
import torch
from torch import Tensor

import declop
from declop import Mut, Op, Scratch, WithResiduals
from declop._cli.main import main
from declop._tuning import contest, ranges
from declop.testing import _timing

from . import library

ran = []


class Clock:
    now = 0.0


def spend(name, seconds):
    ran.append(name)
    Clock.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    for module in (contest, _timing):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: Clock.now))


def tuned(function, *, quiet=True):
    with declop.record() as calls:
        function()
    return declop.tune(calls, seconds=0, quiet=quiet)


def kernel_for(op, *args):
    ran.clear()
    op(*args)
    return ran[-1]


class Double(Op, namespace="raced"):
    def forward(self, x: Tensor) -> Tensor:
        spend("forward", 100 + len(x))
        return x * 2

    @declop.kernel("cpu", priority=2)
    def for_large(self, x):
        spend("for_large", 20 + len(x) / 10)
        return x + x

    @declop.kernel("cpu", priority=1)
    def for_small(self, x):
        spend("for_small", len(x))
        return x + x

    @declop.kernel("cpu", when=lambda op, x: declop.Unsupported("it is never ready"))
    def unready(self, x):
        return x + x


def test_each_call_gets_its_fastest_kernel_and_so_do_sizes_near_it(capsys, tmp_path):
    tuned(lambda: [Double()(torch.randn(size)) for size in (2, 3, 16, 25, 100)], quiet=False).save(tmp_path / "t.json")
    out, err = capsys.readouterr()
    assert "Double: timing forward pass 5 of 5" in err and "Double.unready: it is never ready" in out
    assert "for_large 21600.00 ms  for_small 16000.00 ms  1.35x" in out
    with declop.Tuning.load(tmp_path / "t.json") as tuning:
        small = [size for size in range(1, 120) if kernel_for(Double(), torch.ones(size)) == "for_small"]
        assert kernel_for(Double(), torch.ones(2).double()) == "for_large"
    assert small == [*range(1, 5), *range(8, 21)] and len(tuning.entries) == 2


def triple(name, seconds, grad):
    spend(name, seconds)
    return grad * 3


class Triple(Op, namespace="raced"):
    """Its backward kernels take no argument, so only the gradient tells its calls apart."""

    def forward(self, x: Tensor) -> Tensor:
        return x * 3

    @declop.kernel("cpu", backward=True, priority=3)
    def for_large(self, grad):
        return triple("for_large", 20, grad)

    @declop.kernel("cpu", backward=True, priority=2)
    def for_small(self, grad):
        return triple("for_small", len(grad), grad)

    @declop.kernel("cpu", backward=True, priority=1)
    def wrong(self, grad):
        return grad * 3.01

    @declop.kernel("cpu", backward=True, when=lambda op, grad: len(grad) > 1000)
    def unready(self, grad):
        return grad * 3


def train(op, size):
    x = torch.ones(size, requires_grad=True)
    op(x * 1).sum().backward()
    return x.grad


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_backward_kernels_are_verified_timed_and_looked_up(is_compiled, capsys):
    op = Triple()
    model = torch.compile(lambda x: op(x * 1), backend="aot_eager", dynamic=True) if is_compiled else op
    tuning = tuned(lambda: [train(model, size) for size in (4, 100)], quiet=False)
    rejected, _, declined = capsys.readouterr().out.partition("Rejected:")[2].partition("Declined")
    assert "Triple.wrong" in rejected and "the gradient of x differs" in rejected and "Triple.unready" in declined
    with tuning:
        chosen = [kernel_for(train, model, size) for size in (4, 100, 5, 100) * 3]
        assert train(model, 4).tolist() == [3] * 4
    assert chosen == ["for_small", "for_large"] * 6


def test_calls_with_no_backward_pass_get_no_backward_kernel():
    assert tuned(lambda: Triple()(torch.ones(4))).entries == []


def test_a_wrong_backward_kernel_gives_way_to_the_derivative_of_forward():
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        @declop.kernel("cpu", backward=True, contiguous=True)
        def halved(self, grad, x):
            return grad * x

    with tuned(lambda: train(Square(), 3)) as tuning:
        assert [train(Square(), 4).tolist() for _ in range(4)] == [[2] * 4] * 4
    assert tuning.entries[0]["arguments"] == {"x": {"dtype": "float32", "shape": ["2..6"]}}


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_the_kernels_of_a_random_op_are_verified_too(p, capsys):
    class Dropout(Op, random=True):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            spend("forward", 9)
            mask = (torch.rand_like(x) >= p) / (1 - p) if p else torch.ones_like(x)
            return WithResiduals(x * mask, mask)

        @declop.kernel("cpu", priority=1)
        def doubled(self, x):
            mask = 2 * (torch.rand_like(x) >= p) / (1 - p)
            return WithResiduals(x * mask, mask)

        @declop.kernel("cpu", backward=True, priority=1)
        def halved(self, grad, residuals):
            return grad * residuals / 2

        @declop.kernel("cpu", backward=True)
        def right(self, grad, residuals):
            spend("right", 9)
            return grad * residuals

    forward, backward = tuned(lambda: train(Dropout(), 8), quiet=False).entries
    assert (forward["kernel"], backward["backward"]) == ("forward", "right")
    assert "Dropout.doubled: " in (out := capsys.readouterr().out) and "Dropout.halved: " in out


def test_tuning_leaves_the_recording_the_callers_tensors_and_the_generator_alone():
    class Add(Op):
        def forward(self, total: Mut[Tensor], x: Tensor) -> None:
            spend("forward", 1)
            total.add_(x)

        def cpu(self, total, x):
            spend("cpu", 5)
            total += x

    total = torch.ones(3)
    with declop.record() as calls:
        Add()(total, torch.ones(3))
    state = torch.get_rng_state()
    with torch.inference_mode():
        [entry] = declop.tune(calls, seconds=0, quiet=True).entries
    assert entry["kernel"] == "forward" and torch.equal(state, torch.get_rng_state())
    assert total.tolist() == [2, 2, 2] and calls.samples(Add)[0].args[0].tolist() == [1, 1, 1]


def test_a_kernel_with_out_and_a_workspace_can_win():
    class Sum(Op):
        def forward(self, x: Tensor, workspace: Scratch[Tensor]) -> Tensor:
            spend("forward", 9)
            return x.sum(0)

        @declop.kernel("cpu", priority=1)
        def slow(self, x, workspace):
            return self.forward(x, workspace)

        @declop.kernel("cpu", contiguous=True)
        def filling(self, x, workspace, *, out):
            torch.sum(workspace.copy_(x), 0, out=out)

    [entry] = tuned(lambda: Sum()(torch.randn(3, 2).t(), torch.empty(2, 3))).entries
    assert entry["kernel"] == "filling"


def caching(x, cache={}):  # noqa: B006 (that is its fault)
    return cache.setdefault(x.data_ptr(), (x, x.exp()))[1].clone()


@pytest.mark.parametrize(
    ("fast", "words"),
    [
        (lambda x: x.exp() * 1.001, "result differs from what forward gives"),
        (lambda x: x.exp_().clone(), "it writes to x"),
        (lambda x: x.exp() if len(x) < 4 else x.exp2(), "on Exp()(x=float32[4])"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (torch.empty_like, "result differs"),
        (caching, "the same tensors hold new values"),
    ],
)
def test_a_fast_kernel_that_is_wrong_is_rejected_with_the_reason(fast, words, capsys):
    class Exp(Op):
        def forward(self, x: Tensor) -> Tensor:
            spend("forward", 9)
            return x.exp()

        @declop.kernel("cpu", priority=1)
        def right(self, x):
            spend("right", 5)
            return x.exp()

        @declop.kernel("cpu")
        def wrong(self, x):
            return fast(x)

    with declop.record() as calls:
        Exp()(torch.randn(3)), Exp()(torch.randn(4))
    assert declop.tune(calls, seconds=0).entries == []
    assert words in capsys.readouterr().out.partition("Rejected:\n  Exp.wrong: ")[2]


def test_a_default_that_is_wrong_is_replaced_by_a_slower_kernel():
    class Neg(Op):
        def forward(self, x: Tensor) -> Tensor:
            spend("forward", 9)
            return -x

        def cpu(self, x):
            return x.abs()

    [entry] = tuned(lambda: Neg()(torch.ones(3))).entries
    assert (entry["kernel"], entry["note"]) == ("forward", "forward 9000.00 ms against cpu, which is wrong")


def test_ops_with_effects_or_without_a_steady_reference_are_left_alone(capsys):
    class Log(Op, effects=True):
        def forward(self, x: Tensor) -> None:
            spend("log", 1)

        def cpu(self, x):
            spend("log", 9)

    counter = itertools.count()

    class Drift(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + next(counter)

        def cpu(self, x):
            spend("cpu", 9)
            return x + 1

    ran.clear()
    assert tuned(lambda: (Log()(torch.ones(1)), Drift()(torch.ones(1))), quiet=False).entries == []
    out = capsys.readouterr().out
    assert (
        ran.count("log") == 1 and "Log: it has effects=True" in out and "Drift: its kernels cannot be verified" in out
    )


def test_a_number_that_changes_with_each_call_is_a_range_or_is_left_out():
    class Step(Op):
        def forward(self, x: Tensor, position: int, rate: float, dim: int) -> Tensor:
            spend("forward", 1)
            return x * rate

        def cpu(self, x, position, rate, dim):
            spend("cpu", 5)
            return x * rate

    [entry] = tuned(lambda: [Step()(torch.ones(1), position, 1 / position, 1) for position in range(10, 15)]).entries
    x = {"dtype": "float32", "shape": ["1..2"], "contiguous": True}
    assert entry["arguments"] == {"x": x, "position": "5..20", "dim": 1}


def test_there_must_be_calls_of_ops_that_are_defined():
    with pytest.raises(declop.ArgumentError, match=r"takes a declop\.Calls, but got 'calls\.pt'"):
        declop.tune("calls.pt")
    with declop.record() as calls:
        Double()(torch.ones(1))
    with pytest.raises(declop.ArgumentError, match="commanded::cube: no call of it was recorded"):
        declop.tune(calls, ops=[library.Cube])


def test_the_command_writes_a_tuning(tmp_path, capsys):
    with declop.record() as calls:
        Double()(torch.ones(2))
    calls.save(tmp_path / "calls.pt")
    words = ["tune", __name__, "--calls", str(tmp_path / "calls.pt"), "--seconds", "0", "-o"]
    assert main([*words, str(tmp_path / "t.json")]) == 0
    assert [entry["kernel"] for entry in json.loads((tmp_path / "t.json").read_text())["entries"]] == ["for_small"]
    assert "for_small 2000.00 ms" in capsys.readouterr().out
    assert main([*words, str(tmp_path / "calls.pt")]) == main([*words, str(tmp_path / "no" / "t.json")]) == 2


@pytest.mark.parametrize(
    ("cost", "noise", "least", "most"), [(1, 0.3, 0, 3), (0.98, 0, 0, 0), (0.96, 0, 100, 100), (0.8, 0.1, 100, 100)]
)
def test_the_default_changes_only_for_a_win_beyond_the_noise(cost, noise, least, most):
    draw = random.Random(0).lognormvariate
    timers = {"default": lambda: draw(0, noise), "other": lambda: cost * draw(0, noise)}
    assert least <= sum(contest.decide(timers, 0).winner == "other" for _ in range(100)) <= most


def test_each_recorded_call_is_matched_by_its_own_winner_only():
    from declop._tuning.entries import matches

    rng = random.Random(0)
    for _ in range(50):
        described = [{"arguments": {"x": {"shape": [rng.randrange(9), rng.randrange(40)]}}} for _ in range(12)]
        winners = {ranges.split(each, ()): rng.choice([{}, {"kernel": "a"}, {"kernel": "b"}]) for each in described}
        found = [entry for _, entry in ranges.entries_for(winners)]
        for each in described:
            names = {entry["kernel"] for entry in found if matches(entry, each)}
            assert names == set(winners[ranges.split(each, ())].values())
