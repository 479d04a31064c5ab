"""`declop check`, `declop bench` and `pytest --declop`."""

import json
import re

import pytest

from declop._cli.main import main

from ..support import run_python

LIBRARY = "tests.checking.library"


def test_check_prints_progress_failures_and_a_table(capsys):
    assert main(["check", LIBRARY, "--only", "kernels,backward"]) == 1
    out, err = capsys.readouterr()
    assert "[2/3] Square: kernels backward ... FAILED" in err
    assert "[backward] Square.backward (library.py:" in out and "there are no samples" in out
    assert [line.split() for line in out.splitlines()[-6:-2]] == [
        ["op", "kernels", "backward"],
        ["Scale(by=2.0)", "ok", "ok"],
        ["Square", "-", "FAIL"],
        ["Unsampled", "?", "?"],
    ]
    assert out.endswith("3 ops checked, 2 failed.\n")


def test_check_prints_json_and_nothing_else(capsys):
    assert main(["check", f"{LIBRARY}:Scale", "--json", "--skip", "compile,export", "--skip", "fake"]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    assert record["qualname"] == "checked::scale" and record["failed"] == []
    assert "backward" in record["passed"] and record["skipped"]["fake"] == "not asked for"


@pytest.mark.parametrize("words", [["--only", "everything"], ["--device", "abacus"]])
def test_check_refuses_bad_options(words, capsys):
    assert main(["check", LIBRARY, *words]) == 2
    assert words[1] in capsys.readouterr().err


def test_bench_times_each_kernel_beside_forward(capsys):
    words = ["bench", "tests.checking.sound:RMSNorm", "--seconds", "0", "--device", "cpu", "--sample", "0"]
    assert main([*words, "--backend", "eager", "--size", "5=7", "--json"]) == 0
    (record,) = json.loads(capsys.readouterr().out)
    assert "x=float32[7, 64]" in record["sample"]
    timed = {row["name"]: (row["forward"] is not None, row["backward"] is not None) for row in record["timings"]}
    assert timed == dict.fromkeys(["cpu", "forward", "compiled forward"], (True, True)) | {"cuda": (False, False)}
    assert main([*words, "--no-compile"]) == 0
    assert re.search(r"cpu +[\d.]+ [um]s +[\d.]+x .* gradients from backward_cpu", capsys.readouterr().out)
    assert main([*words, "--size", "9=7"]) == 2


def pytest_with(*words, cwd, **keywords):
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return run_python("-m", "pytest", "-p", "pytest_declop", *words, cwd=cwd, env=env, **keywords)


def test_the_plug_in_collects_one_test_for_each_op_and_check(tmp_path):
    chosen = "kernels or backward or samples"
    done = pytest_with(
        "--declop",
        LIBRARY,
        "--declop",
        "missing",
        "--continue-on-collection-errors",
        "-v",
        "-rs",
        "-k",
        chosen,
        cwd=tmp_path,
        check=False,
    )
    outcomes = dict(re.findall(r"library::(\S+) .*?(PASSED|FAILED|SKIPPED)", done.stdout))
    assert outcomes == {
        "Scale(by=2.0)::kernels": "PASSED",
        "Scale(by=2.0)::backward": "PASSED",
        "Square::kernels": "SKIPPED",
        "Square::backward": "FAILED",
        "Unsampled::samples": "FAILED",
    }, done.stdout
    for text in ("20 deselected", "forward is the only kernel here", "0.5 times the reference's", "no module missing"):
        assert text in done.stdout
    assert done.returncode == 1


def test_the_plug_in_imports_nothing_unless_it_is_asked_for(tmp_path):
    source = "import sys\ndef test():\n    assert not {'torch', 'declop'} & set(sys.modules)\n"
    (tmp_path / "test_light.py").write_text(source)
    assert "1 passed" in pytest_with(cwd=tmp_path, fresh=True).stdout
