"""`Tuning`: which calls an entry matches, and what is said of a file that is wrong."""

import itertools
import json
import random
import re

import pytest
import torch
from torch import Tensor

import declop
from declop import Op, Tuning
from declop._tuning import entries, lookup

from ..support import every_path, run_python

ran = []


class Shift(Op, namespace="tuned"):
    by: float = 1.0

    def forward(
        self, x: Tensor, bias: Tensor | None = None, position: int = 0, dims: list[int] | None = None
    ) -> Tensor:
        ran.append("forward")
        return x + self.by

    @declop.kernel("cpu", priority=3)
    def usual(self, x, bias=None, position=0, dims=None):
        ran.append("usual")
        return x + self.by

    @declop.kernel("cpu", priority=2, when=lambda op, x, *rest: x.numel() != 7)
    def other(self, x, bias=None, position=0, dims=None):
        ran.append("other")
        return x + self.by

    @declop.kernel("cpu", requires="not_installed_anywhere")
    def absent(self, x, bias=None, position=0, dims=None):
        raise AssertionError


def entry(kernel="other", **keys):
    return {"op": "tuned::shift", "kernel": kernel, **keys}


def kernel_for(*args, op=Shift(), **kwargs):  # noqa: B008 (ops are frozen)
    """The same on a first call and on those that are remembered."""
    ran.clear()
    for _ in range(3):
        op(*args, **kwargs)
    [name] = set(ran)
    return name


@every_path
def test_an_entry_matches_only_calls_that_agree_in_all_that_it_names(path):
    tensor = {"dtype": "float32", "shape": ["2..4", 6], "contiguous": True}
    arguments = {"x": tensor, "bias": None, "position": "10..", "dims": [0, "..1"]}
    here = entries.device_model(torch.device("cpu"))
    x, rest = torch.ones(2, 6), {"position": 10, "dims": [0, -1]}
    with path(), Tuning([entry(device=here, fields={"by": 1}, arguments=arguments)]):
        assert kernel_for(x, **rest) == kernel_for(torch.ones(4, 6), position=99, dims=[0, 1]) == "other"
        for unlike in (
            x.double(),
            x.reshape(3, 4),
            x.reshape(2, 6, 1),
            x.t().contiguous().t(),
            x[:1],
            torch.ones(5, 6),
        ):
            assert kernel_for(unlike, **rest) == "usual"
        for changed in ({"position": 9}, {"dims": [0, 2]}, {"dims": None}, {"bias": x}, {"op": Shift(by=2.0)}):
            assert kernel_for(x, **rest | changed) == "usual"
        assert kernel_for(x, **rest) == "other"
    assert kernel_for(x, **rest) == "usual"


def test_the_first_entry_wins_and_when_use_and_prefer_still_apply():
    x = torch.ones(3)
    with Tuning([entry("forward", arguments={"x": {"shape": [3]}}), entry()]):
        assert [kernel_for(torch.ones(size)) for size in (3, 4, 7)] == ["forward", "other", "usual"]
        assert kernel_for(x, x) == "forward"
        with declop.use(Shift, "usual"):
            assert kernel_for(x) == "usual"
        with declop.prefer("other"):
            assert kernel_for(x) == "other"
        with Tuning():
            assert kernel_for(x) == "usual"


def test_a_compiled_call_looks_the_tuning_up_as_it_runs():
    compiled = torch.compile(lambda x: Shift()(x * 2), backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.ones(5))
    with Tuning([entry(arguments={"x": {"shape": ["..4"]}})]):
        compiled(torch.ones(3))  # The first call of a size also runs the fake.
        assert [kernel_for(torch.ones(size), op=compiled) for size in (3, 5)] == ["other", "usual"]


def test_calls_in_any_order_get_their_own_kernels():
    tuning = Tuning([entry(arguments={"x": {"shape": ["2.."], "dtype": "float32"}, "position": "..1"})])
    chooser, rng = tuning.chooser(Shift._declop), random.Random(0)
    kinds = list(itertools.product((1, 2, 3), (torch.float32, torch.int32), (1, 2)))
    for size, dtype, position in kinds * 3 + rng.choices(kinds, k=300):
        expected = "other" if size > 1 and dtype is torch.float32 and position == 1 else None
        assert chooser(torch.ones(size, dtype=dtype), None, position, None, 1.0) == expected


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(lookup, "_REMEMBERED", 10)
    chooser = Tuning([entry(arguments={"x": {"shape": ["20.."]}})]).chooser(Shift._declop)
    names = [chooser(torch.ones(size), None, 0, None, 1.0) for size in [*range(40), 3, 30]]
    assert names == [None] * 20 + ["other"] * 20 + [None, "other"]
    memo = chooser.find_known.__globals__["_g_find"].__self__
    assert 0 < len(memo.guarded) <= 10 and len(memo.by_form) <= 10


@pytest.mark.parametrize(
    ("ignored", "words"),
    [
        (entry("triton"), "Shift has no kernel 'triton' for cpu, but usual, other, absent, forward"),
        (entry("absent"), "requires not_installed_anywhere"),
        (entry("usual", device="NVIDIA H9000"), "this machine has no NVIDIA H9000"),
        (entry("usual", op="tuned::shfit"), "Did you mean tuned::shift"),
        (entry("usual", arguments={"by": 1.0}), "no 'by' among its arguments: x, bias, position, dims"),
        (entry("usual", arguments={"position": "1-16"}), "which '1-16' cannot match"),
        (entry("usual", arguments={"x": [3]}), "x of Shift has the type Tensor"),
    ],
)
def test_an_entry_for_what_is_not_there_is_ignored_with_one_warning(ignored, words):
    tuning = Tuning([ignored, ignored, entry()], source="mine.json")
    with pytest.warns(declop.DeclopWarning, match=re.escape(words)) as caught:
        for size in (2, 3):
            with tuning:
                assert kernel_for(torch.ones(size)) == "other"
    assert len(caught) == 1 and "entries[0] of mine.json is ignored" in str(caught[0].message)


def file_with(*entries, **top):
    return json.dumps({"format": "declop tuning", "version": 1, "entries": entries} | top, indent=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1, column 1 is not valid JSON"),
        (file_with(entry()).replace('shift",', 'shift"'), "line 7, column 4 is not valid JSON"),
        ("[]", "the file is not a tuning"),
        (file_with(version=2, novelty=1), '"version" is 2, but this declop reads versions up to 1'),
        (file_with(version="one"), '"version" must be a whole number'),
        (file_with(entires=[]), "Did you mean entries"),
        (file_with(entry(), 3), "entries[1] must be an object, but is 3"),
        (file_with(entry(op="Shift")), "entries[0].op must be a qualified name"),
        (file_with(entry(None)), "entries[0] names no kernel"),
        (file_with(entry(grad={})), 'entries[0] has "kernel" and "grad"'),
        (file_with(entry(kernal="x")), 'entries[0] has the unknown key "kernal"'),
        (file_with(entry(note="x")).replace("note", "kernel"), 'entries[0] has the key "kernel" twice'),
        (file_with(entry(arguments={"x": {"dtype": "flaot16"}})), "entries[0].arguments.x.dtype must be a dtype"),
        (file_with(entry(arguments={"x": {"shape": [1, "2-4"]}})), "entries[0].arguments.x.shape[1] must be a size"),
        (file_with(entry(arguments={"x": {"shape": ["9..2"]}})), "shape[0] must be a range from the lower end"),
        (file_with(entry(arguments={"x": {"contiguous": "no"}})), "x.contiguous must be true or false"),
    ],
)
def test_a_malformed_file_is_an_error_that_names_the_place(text, words, tmp_path):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(declop.DeclopError, match=r"mine\.json: (?s:.*)" + re.escape(words)):
        Tuning.load(tmp_path / "mine.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it_and_written_as_it_was_read(encoding, tmp_path):
    typed = entry(" other", note="3 µs", arguments={"x": {"dtype": "torch.half", "shape": ["4", 2.0, " 1 .. 2"]}})
    (tmp_path / "typed.json").write_text(file_with(typed), encoding=encoding, newline="\r\n")
    Tuning.load(tmp_path / "typed.json").save(tmp_path / "saved.json")
    expected = entry(note="3 µs", arguments={"x": {"dtype": "float16", "shape": [4, 2, " 1 .. 2"]}})
    assert Tuning.load(tmp_path / "saved.json").entries == [expected]
    assert json.loads(str(Tuning()))["entries"] == []


def test_the_environment_names_a_tuning_for_the_whole_process(tmp_path):
    Tuning([{"op": "stored_calls::affine", "kernel": "narrow"}]).save(tmp_path / "mine.json")
    source = """
        import sys, torch
        from tests.tuning.stored import Affine, ran
        Affine()(torch.ones(2), [torch.ones(2)])
        print(ran, "torch._dynamo" in sys.modules)
    """
    assert (
        run_python(source=source, env={"DECLOP_TUNING": str(tmp_path / "mine.json")}, fresh=True).stdout
        == "['narrow'] False\n"
    )


def test_a_missing_file_in_the_environment_is_an_error(monkeypatch):
    from declop._tuning.tuning import from_environment

    monkeypatch.setenv("DECLOP_TUNING", "nowhere.json")
    with pytest.raises(declop.DeclopError, match=r"DECLOP_TUNING=nowhere\.json cannot be read"):
        from_environment()


def test_the_benchmark_compares_like_with_like():
    from benchmarks import tuning

    for row in tuning.rows():
        with row.context():
            found = {name: contestant() for name, contestant in row.contestants.items()}
        torch.testing.assert_close([found["declop"], found["untuned"]], [found["add"]] * 2)
