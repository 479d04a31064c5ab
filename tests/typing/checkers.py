"""Running each type checker over a project, set up as docs/typing.md says, and reading its errors."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def _run(project, *arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=project, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stdout + done.stderr
    return done.stdout


def _lines(output, pattern):
    return [(file, int(line), text) for file, line, text in re.findall(pattern, output, re.MULTILINE)]


def mypy(project, python, files):
    cache = ROOT / ".mypy_cache"  # reading torch takes most of the time, and the repository's own check has done it
    output = _run(project, "mypy", "--python-executable", python, "--cache-dir", cache, *files)
    return _lines(output, r"^(.+?):(\d+): error: (.*)")


def pyright(project, python, files):
    report = json.loads(_run(project, "pyright", "--pythonpath", python, "--outputjson", *files))
    return [
        (str(Path(found["file"])), found["range"]["start"]["line"] + 1, found["message"])
        for found in report["generalDiagnostics"]
        if found["severity"] == "error" or '"declop.ops.aten"' in found["message"]  # or a warning about the import
    ]


def ty(project, python, files):
    output = _run(project, "ty", "check", "--python", python, "--output-format", "concise", *files)
    return _lines(output, r"^(.+?):(\d+):\d+: error(.*)")


def pyrefly(project, python, files):
    output = _run(project, "pyrefly", "check", "--python-interpreter-path", python, "--output-format", "json", *files)
    return [(found["path"], found["line"], found["description"]) for found in json.loads(output)["errors"]]


CHECKERS = {checker.__name__: checker for checker in (mypy, pyright, ty, pyrefly)}
