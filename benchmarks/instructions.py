"""Instructions for each call, where times are too close to tell apart. It needs valgrind, and a few minutes.

python -m benchmarks.instructions "forward and backward" "recording a gradient"
"""

import gc
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 1000


def _control(*options):
    subprocess.run(["callgrind_control", *options, str(os.getpid())], check=True, capture_output=True)


def _count(folder, function, calls):
    _control("--zero")
    for _ in range(calls):
        function()
    _control("--dump")
    newest = max(folder.glob("out.*"), key=lambda path: int(path.suffix[1:]))
    return int(re.search(r"^summary: (\d+)", newest.read_text(), re.MULTILINE)[1])


def _under_valgrind(folder, works):
    import torch

    from . import calls, gradients

    torch.set_num_threads(1)
    rows = [row for part in (calls, gradients) for row in part.rows() if row.work in works]
    for function in [function for row in rows for function in row.contestants.values()] * 20:
        function()
    gc.disable()
    _control("--instr=on")
    for row in rows:
        # The difference of two counts leaves out the counting.
        with row.context():
            found = {
                name: (_count(folder, function, 2 * CALLS) - _count(folder, function, CALLS)) / CALLS
                for name, function in row.contestants.items()
            }
        ours = found.pop("declop")
        ratios = ", ".join(f"{ours / count:.3f}x {name}" for name, count in found.items())
        print(f"| {row.work} | {ours:.0f} instructions | {ratios} |", flush=True)
    _control("--instr=off")


def main():
    if "CALLGRIND_FOLDER" in os.environ:
        _under_valgrind(Path(os.environ["CALLGRIND_FOLDER"]), sys.argv[1:])
        return
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/out"]
        command = ["valgrind", *options, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        subprocess.run(command, check=True, env={**os.environ, "CALLGRIND_FOLDER": folder})


main()
