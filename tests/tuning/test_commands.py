"""`--calls` of `declop check` and `declop bench`, and what `bench` does before it times a kernel."""

import json

import pytest
import torch

import declop
from declop._cli import check
from declop._cli.main import main
from declop.testing import _timing

from . import library

LIBRARY = library.__name__


@pytest.fixture
def path(tmp_path):
    return library.save_calls(tmp_path / "calls.pt")


def test_check_takes_recorded_calls_as_samples(path, capsys):
    assert main(["check", LIBRARY, "--calls", path, "--only", "kernels", "--json"]) == 1
    out, err = capsys.readouterr()
    assert {record["qualname"]: record["failed"] for record in json.loads(out)} == {
        "commanded::rectify": ["kernels"],
        "commanded::cube": [],
    }
    assert "Rectify.copying" in out and "has no calls of them: commanded::negate." in err


@pytest.mark.parametrize("command", ["check", "bench"])
def test_calls_of_other_ops_and_other_files_are_refused(command, path, capsys):
    assert main([command, f"{LIBRARY}:Negate", "--calls", path]) == 2
    assert "no calls of commanded::negate. It has calls of commanded::rectify" in capsys.readouterr().err
    assert main([command, LIBRARY, "--calls", __file__]) == main([command, LIBRARY, "--calls", path + "x"]) == 2
    assert "holds no recorded calls" in capsys.readouterr().err


def test_nonfinite_reaches_the_checker(path, monkeypatch):
    seen, examine = [], check._examine
    monkeypatch.setattr(
        check, "_examine", lambda one, *rest: seen.append(one.settings.nonfinite) or examine(one, *rest)
    )
    for options in ([], ["--nonfinite"]):
        assert main(["check", f"{LIBRARY}:Cube", "--calls", path, "--only", "kernels", *options]) == 0
    assert seen == [False, True]


def test_bench_does_not_time_wrong_results_or_gradients(path, capsys):
    assert main(["bench", LIBRARY, "--calls", path, "--seconds", "0", "--backend", "eager", "--json"]) == 1
    largest, commonest, cube = json.loads(capsys.readouterr().out)
    assert "float32[5, 4]" in largest["sample"] and "float32[1, 4]" in commonest["sample"]
    rows = {row["name"]: row for row in largest["timings"] + cube["timings"]}
    timed = {name: (row["forward"] is not None, row["backward"] is not None) for name, row in rows.items()}
    right = dict.fromkeys(["clamping", "forward", "compiled forward"], (True, True))
    assert timed == right | {"copying": (False, False), "cpu": (True, False)}
    assert [name for name, row in rows.items() if row["wrong"]] == ["copying", "cpu"]
    assert "the gradient of x differs" in rows["cpu"]["wrong"]
    assert (
        main(["bench", f"{LIBRARY}:Rectify", "--calls", path, "--seconds", "0", "--no-compile", "--sample", "0"]) == 1
    )
    assert "WRONG: result differs from what forward gives" in capsys.readouterr().out


def test_bench_times_the_kernel_that_it_names_under_a_tuning(path, capsys):
    with declop.Tuning([{"op": "commanded::rectify", "kernel": "copying"}]):
        main(["bench", f"{LIBRARY}:Rectify", "--calls", path, "--seconds", "0", "--no-compile", "--json"])
    first = json.loads(capsys.readouterr().out)[0]["timings"][0]
    assert (first["name"], first["wrong"]) == ("clamping", None) and first["backward"] is not None


def test_bench_verifies_compiled_forward(path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda x: function(x) + 1)
    assert main(["bench", f"{LIBRARY}:Cube", "--calls", path, "--seconds", "0", "--json"]) == 1
    assert "result differs" in json.loads(capsys.readouterr().out)[0]["timings"][-1]["wrong"]


def test_timing_waits_for_the_device_that_the_tensors_are_on(monkeypatch):
    events = []

    class OnSecondDevice:
        flat, devices = [], [torch.device("xpu:1"), torch.device("cpu")]

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device=None: events.append(str(device)))
    _timing.time_once(OnSecondDevice, lambda: lambda: events.append("work"))
    assert events == ["xpu:1", "work", "xpu:1"]
