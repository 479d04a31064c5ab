"""Runs the tests of this folder on the simulated accelerator, in one child process."""

import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ..support import ROOT, run_python

FOLDER = Path(__file__).parent
FILES = ["test_checking", "test_comparison", "test_gradients", "test_mps", "test_placement", "test_waiting"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if missing := [tool for tool in ("g++", "ninja") if shutil.which(tool, path=path) is None]:
        pytest.skip(f"the simulated accelerator is built with {' and '.join(missing)}")
    report = tmp_path_factory.mktemp("simulated") / "report.xml"
    options = ["-p", "tests.devices.simulated", "-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
    done = run_python("-m", "pytest", *options, FOLDER, cwd=ROOT, env={"PATH": path}, check=False, timeout=1800)
    assert done.returncode in (0, 1) and report.exists(), done.stdout + done.stderr
    return list(ElementTree.parse(report).iter("testcase"))


@pytest.mark.parametrize("file", FILES)
def test_on_the_simulated_accelerator(results, file):
    cases = [case for case in results if case.get("classname").endswith(f".{file}")]
    faults = [(case, fault) for case in cases for fault in case if fault.tag in ("failure", "error")]
    if faults:
        pytest.fail("\n\n".join(f"{file}.py::{case.get('name')}\n{fault.text}" for case, fault in faults), False)
    assert any(case.find("skipped") is None for case in cases)


def test_every_result_of_the_child_is_looked_at(results):
    ran = (case for case in results if case.find("skipped") is None)
    assert {case.get("classname").rpartition(".")[2] for case in ran} == set(FILES)
