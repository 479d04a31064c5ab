"""What tests of several areas share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*arguments, source=None, cwd=None, env=None, check=True, timeout=600):
    """Run a new interpreter that imports this checkout's declop. `source` is a program to run."""
    path = os.pathsep.join(filter(None, [(env or {}).get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")]))
    program = ["-c", textwrap.dedent(source)] if source else []
    done = subprocess.run(
        [sys.executable, *map(str, arguments), *program],
        cwd=cwd,
        env={**os.environ, **(env or {}), "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
