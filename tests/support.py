"""What tests of several areas share."""

import contextlib
import os
import subprocess
import sys
import textwrap
import unittest.mock
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from declop._dispatch import fast_path
from declop._dispatch.first_calls import FirstCalls
from declop._register.entry import Entry

from . import forked

ROOT = Path(__file__).parent.parent


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def run_python(*arguments, source=None, cwd=None, env=None, check=True, timeout=600, fresh=False):
    """Run another interpreter that imports this checkout's declop. `source` is a program to run.

    Unless it is `fresh`, it has imported torch and Dynamo already, and it ends without running exit handlers.
    """
    path = os.pathsep.join(filter(None, [(env or {}).get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")]))
    words = [*map(str, arguments), *(["-c", textwrap.dedent(source)] if source else [])]
    options = {"cwd": cwd, "env": {**os.environ, **(env or {}), "PYTHONPATH": path}, "timeout": timeout}
    if fresh or not forked.IS_POSSIBLE:
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
    else:
        done = forked.run(words, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def through_dispatcher():
    """Turn the direct path off, by a sign that changes nothing else: the flag that says a profiler is running."""
    with unittest.mock.patch.object(torch.autograd.profiler, "_is_profiler_enabled", True):
        yield


@contextlib.contextmanager
def generally():
    """Turn off every shortcut, so that the general rules take each call."""
    declining = property(lambda entry: lambda *args, **kwargs: NotImplemented, _set_dispatcher_kernel)
    with (
        through_dispatcher(),
        unittest.mock.patch.object(Entry, "dispatcher_kernel", declining, create=True),
        unittest.mock.patch.object(fast_path, "direct_backend", lambda operator, key_set: None),
    ):
        yield


def _set_dispatcher_kernel(entry, kernel):
    vars(entry)["dispatcher_kernel"] = kernel


@contextlib.contextmanager
def past_first_calls():
    """An op's first recorded calls are checked by the general rules. This lets generated nodes take those too."""
    with unittest.mock.patch.multiple(FirstCalls, is_due=lambda self: False, meet_objects=lambda self, *objects: False):
        yield


every_path = pytest.mark.parametrize(
    "path", [contextlib.nullcontext, through_dispatcher, generally], ids=["direct", "dispatcher", "general"]
)
