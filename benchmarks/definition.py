"""The cost of defining ops, of importing declop, and of the first call."""

import compileall
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

import declop
from declop import Op

_numbers = itertools.count()


def define_with_declop():
    class Scale(Op, namespace="defined", name=f"scale_{next(_numbers)}"):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        def cpu(self, x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        def fake(self, x: Tensor, weight: Tensor) -> Tensor:
            return torch.empty_like(x)

        def backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            return grad * weight, grad * x


def define_with_custom_op():
    @torch.library.custom_op(f"peer_defined::scale_{next(_numbers)}", mutates_args=())
    def scale(x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    @scale.register_kernel("cpu")
    def _(x, weight):
        return x * weight

    @scale.register_fake
    def _(x, weight):
        return torch.empty_like(x)

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, grad * x

    scale.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def growth(count):
    """Microseconds for each of the first tenth of `count` definitions, and for each of the last tenth."""
    times = []
    for _ in range(count):
        start = time.thread_time_ns()
        define_with_declop()
        times.append((time.thread_time_ns() - start) / 1000)
    tenth = count // 10
    return [sorted(part)[tenth // 2] for part in (times[:tenth], times[-tenth:])]


_START = """
import json, sys, time
start = time.process_time()
import torch
with_torch = time.process_time()
import declop
imported = time.process_time()
class Add(declop.Op):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y
Add.apply(torch.ones(1), torch.ones(1))
called = time.process_time()
print(json.dumps([with_torch - start, imported - with_torch, called - imported, "torch._dynamo" in sys.modules]))
"""


def start_up(runs):
    """The best seconds for `import torch`, `import declop`, and a first op and call; and whether Dynamo was loaded."""
    with tempfile.TemporaryDirectory() as folder:
        # As an installer would leave it: a copy of the package, with its bytecode.
        shutil.copytree(Path(declop.__file__).parent, Path(folder, "declop"))
        compileall.compile_dir(folder, quiet=1)
        # The first run writes torch's bytecode, if that is missing.
        command, env = [sys.executable, "-c", _START], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        found = [json.loads(subprocess.check_output(command, cwd=folder, env=env)) for _ in range(runs)]
    *times, loaded = zip(*found)
    return (*map(min, times), any(loaded))
