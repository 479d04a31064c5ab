"""`prefer` and tunings. Each kernel returns a number of its own, so that a result shows which one ran."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, MissingRuleError, Op, kernel, use
from declop._dispatch import backend_kernel, forcing

from ..extending.support import compiled, ran
from ..support import run_python


class Pick(Op, namespace="preferring"):
    by: int = 0

    def forward(self, x: Tensor) -> Tensor:
        return x * 0 + 1

    def cpu(self, x):
        return x * 0 + 2

    @kernel("cpu", priority=-1, when=lambda op, x: len(x) < 3 or declop.Unsupported("x is too long"))
    def short(self, x):
        return x * 0 + 3

    @kernel("cpu", priority=-2, dtypes=torch.float32)
    def single(self, x):
        return x * 0 + 4

    @kernel("cuda")
    def triton(self, x): ...


class Table:
    def __init__(self, chooser):
        self.function, self.asked = chooser, []

    def chooser(self, operator):
        self.asked.append(operator.qualname)
        return self.function if operator.cls is Pick else None


def test_the_first_name_that_can_run_wins():
    with declop.prefer("triton", "unheard_of", "short", "single"):
        assert [ran(Pick, x) for x in (torch.zeros(1), torch.zeros(5), torch.zeros(5).double())] == [3, 4, 2]
        with declop.prefer("short", "forward", "single"):
            assert [ran(Pick, x) for x in (torch.zeros(1), torch.zeros(5))] == [3, 1]
        with declop.prefer():
            assert ran(Pick) == 2
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(ran, Pick).result() == 2
    assert ran(Pick) == 2


def test_it_reaches_ops_that_are_defined_inside_the_block():
    with declop.prefer("late"):

        class Late(Pick):
            @kernel("cpu", priority=-5)
            def late(self, x):
                return x * 0 + 9

        assert ran(Late) == 9


def test_strict_raises_with_the_reasons_for_ops_that_have_such_a_kernel():
    class Other(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    x, reasons = torch.zeros(5), r"(?s)is strict.*not short: x is too long\n  not triton: it is for CUDA"
    with declop.prefer("triton", "short", strict=True):
        assert (ran(Pick), ran(Other)) == (3, 1)
        assert Pick.apply(x.to("meta")).is_meta
        for call in (Pick.apply, torch.ops.preferring.pick, compiled(Pick.apply)):
            with pytest.raises(MissingRuleError, match=reasons):
                call(x)
        assert "not short: x is too long" in declop.explain(Pick, x)
    with declop.prefer("short", "forward", strict=True):
        assert ran(Pick, x) == 1


def test_use_wins_over_prefer_which_wins_over_a_tuning():
    with forcing.Tuned(Table(lambda x, by: "single")):
        assert ran(Pick) == 4
        assert "chosen by the tuning" in declop.explain(Pick, torch.zeros(1))
        with declop.prefer("short"):
            assert (ran(Pick), ran(Pick, torch.zeros(5))) == (3, 4)
            assert "not cpu: short is preferred by declop.prefer" in declop.explain(Pick, torch.zeros(1))
            with use(Pick, "forward"), declop.prefer("cpu"):
                assert ran(Pick) == 1


def test_a_tuning_gets_the_flat_call_and_its_answer_must_accept_it():
    table = Table(lambda x, by: [None, "short", "single", "forward", "triton", "unheard_of"][by])
    for _ in range(2):
        with forcing.Tuned(table):
            for x, expected in [(torch.zeros(1), [2, 3, 4, 1, 2, 2]), (torch.zeros(5).double(), [2, 2, 2, 1, 2, 2])]:
                assert [Pick(by=by)(x)[0] for by in range(6)] == expected
                with torch.profiler.profile():
                    assert [Pick(by=by)(x)[0] for by in range(6)] == expected
    assert table.asked == ["preferring::pick"]


@pytest.mark.parametrize("inline", [False, True])
def test_compiled_code_honours_them(inline):
    class Child(Pick, inline=inline): ...

    class Every:
        def chooser(self, operator):
            return lambda x, by: "short"

    graph = torch.compile(Child.apply, backend="aot_eager", fullgraph=True)
    blocks = [declop.prefer("forward"), contextlib.nullcontext(), declop.prefer("single"), forcing.Tuned(Every())]
    for block, expected in zip(2 * blocks, 2 * [1, 2, 4, 3]):
        with block:
            assert graph(torch.zeros(1)) == expected


@pytest.mark.parametrize(
    "block",
    [lambda: use(Pick, "short"), lambda: declop.prefer("short"), lambda: forcing.Tuned(Table(lambda *_: "short"))],
)
def test_calls_stay_in_generated_code(block, monkeypatch):
    x = torch.zeros(1, requires_grad=True)
    for _ in range(4):
        Pick.apply(x)
    monkeypatch.setattr(backend_kernel, "run", None)
    with block():
        assert Pick.apply(x) == Pick.apply(x.detach()) == torch.ops.preferring.pick(x) == 3


def test_wrong_arguments_are_refused():
    with pytest.raises(ArgumentError, match="takes names of kernels"):
        declop.prefer(["cpu"])
    with pytest.raises(ArgumentError, match="strict= must be True or False"):
        declop.prefer("cpu", strict="yes")


def test_the_environment_sets_both_for_the_whole_process():
    source = """
        import torch, declop, pytest
        from tests.kernels.test_prefer import Pick, Table, forcing, ran

        forcing.load_tuning = lambda: Table(lambda x, by: "single")
        assert ran(Pick) == 3
        with pytest.raises(declop.MissingRuleError, match="DECLOP_PREFER is strict"):
            Pick.apply(torch.ones(5))
        with declop.prefer():
            assert ran(Pick) == 4
    """
    run_python(source=source, env={"DECLOP_PREFER": "triton, short,strict=1", "DECLOP_TUNING": "any.json"})
