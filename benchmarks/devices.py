"""The host's cost of a call on a device: `python -m benchmarks.devices --device cuda`.

On the CPU, a Triton launch is replaced by a function that does nothing.
"""

import argparse
import contextlib
import functools
import importlib.util
import unittest.mock

import torch
from torch import Tensor

from declop import Op

from .calls import Add, custom_add
from .report import table
from .timing import Row, sides


def training_step(function, x, grad):
    return torch.autograd.grad(function(x, x), x, grad)


@functools.cache
def triton_ops():
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks for the names of a kernel among the globals

    @triton.jit
    def double_in_blocks(source, target, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count) * 2, at < count)

    def double(x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        torch.library.wrap_triton(double_in_blocks)[(1,)](x, y, x.numel(), BLOCK=64)
        return y

    class Double(Op, namespace="bench"):
        def forward(self, x: Tensor) -> Tensor:
            return double(x)

    return Double.apply, torch.library.triton_op("peer::triton_double", double, mutates_args=())


def rows(device="cpu"):
    x = torch.ones(4, device=device)
    yield Row(f"a call on {device}", sides(x, x, declop=Add.apply, custom_op=custom_add), {})
    steps = {"declop": Add.apply, "custom_op": custom_add}
    steps = {name: functools.partial(training_step, f, x.clone().requires_grad_(), x) for name, f in steps.items()}
    # The clock is this thread's, so the backward pass has to run on it.
    yield Row(f"forward and backward on {device}", steps, {}, lambda: torch.autograd.set_multithreading_enabled(False))
    if importlib.util.find_spec("triton"):
        ours, theirs = triton_ops()
        stubbed = functools.partial(unittest.mock.patch, "triton.JITFunction.run", lambda *args, **kwargs: None)
        context = stubbed if device == "cpu" else contextlib.nullcontext
        yield Row(
            "a launch through `wrap_triton`", sides(x, declop=ours, triton_op=theirs), {"triton_op": 1.1}, context
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=100, help="how often each contestant is timed")
    options = parser.parse_args()
    table(rows(options.device), options.rounds)
