"""Running a Python program in a fork of a server that has imported torch, which saves several seconds each time.

The server never imports declop, so a program still sees what happens on that import.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

IS_POSSIBLE = sys.platform == "linux"


def run(arguments, cwd, env, timeout):
    """Like `subprocess.run` for the arguments of `python`: a script, or `-m` or `-c` and what follows."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx"])
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        process = context.Process(target=_program, args=(arguments, cwd or os.getcwd(), env, streams))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams))


def _program(arguments, cwd, env, streams):
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    first, *rest = arguments
    sys.path[:0] = [
        os.getcwd() if first.startswith("-") else os.path.dirname(first),
        *env["PYTHONPATH"].split(os.pathsep),
    ]
    if first == "-c":
        sys.argv, sys.modules["__main__"] = ["-c", *rest[1:]], types.ModuleType("__main__")
        exec(rest[0], vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")
