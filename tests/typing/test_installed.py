"""declop's wheel and two packages built on it, installed: a program runs, and four type checkers agree on it.

A line of `project/` that ends in `# error` must be reported, and no other. `assert_type` pins the inferred types, and
fails for `Any`. `# error: mypy ty` is for a mistake that only those checkers have to see.
"""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import ROOT

from .checkers import CHECKERS

HERE = Path(__file__).parent
MARK = re.compile(r"# error(?:: ([a-z ]+))?$")


def run(*command, cwd):
    """Without PYTHONPATH, which would show this checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of a new environment, which borrows torch from this one."""
    build = pytest.importorskip("hatchling.builders.wheel", reason="building the wheels needs hatchling")
    pytest.importorskip("pip", reason="installing the wheels needs pip")
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=os.name != "nt")
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip()
    sources = [ROOT, *(path.parent for path in sorted(HERE.glob("packages/*/pyproject.toml")))]
    wheels = [
        wheel
        for source in sources
        for wheel in build.WheelBuilder(str(source)).build(directory=str(folder / "wheels"), versions=["standard"])
    ]
    options = ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check", "--target", packages]
    run(sys.executable, "-m", "pip", "install", *options, *wheels, cwd=folder)
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    return python


@pytest.fixture(scope="module")
def project(python, tmp_path_factory):
    folder = shutil.copytree(HERE / "project", tmp_path_factory.mktemp("user") / "project")
    run(python, "-m", "declop", "stubs", "vision_ops", "vision_fast", "--import", "vision_fast", cwd=folder)
    return folder


def test_the_program_runs(python, project):
    assert f"ran with {python.parent.parent}" in run(python, "program.py", cwd=project)


def test_the_wheel_ships_the_stub_of_aten(python):
    (shipped,) = python.parent.parent.glob("**/site-packages/declop/ops/aten.pyi")
    assert shipped.read_bytes() == (ROOT / "stubs/declop/ops/aten.pyi").read_bytes()
    assert (shipped.parent.parent / "py.typed").is_file()


@pytest.mark.parametrize(
    "checker",
    [
        pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}"))
        for name in CHECKERS
    ],
)
def test_a_checker_reports_the_marked_lines_and_no_others(checker, python, project, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    files = sorted(path.relative_to(project) for path in project.rglob("*.py*") if path.suffix in (".py", ".pyi"))
    marked = {
        (str(file), number): mark
        for file in files
        for number, line in enumerate((project / file).read_text().splitlines(), 1)
        if (mark := MARK.search(line))
    }
    expected = {place: mark.string for place, mark in marked.items() if checker in (mark[1] or checker).split()}
    reported = {
        (os.path.relpath(project / file, project), line): message
        for file, line, message in CHECKERS[checker](project, python, files)
    }
    faults = [f"{file}:{line}: missed: {expected[file, line]}" for file, line in expected.keys() - reported.keys()]
    faults += [f"{file}:{line}: {reported[file, line]}" for file, line in reported.keys() - marked.keys()]
    assert len(expected) > 50
    assert not faults, "\n".join(sorted(faults))
