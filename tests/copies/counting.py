"""Counting the large tensors that a block of code makes."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from declop import Op

from ..support import Passing, generally, through_dispatcher

SIZE = 100_000
"""The elements of a large tensor. Nothing else in these tests comes near it."""

every_path = pytest.mark.parametrize(
    "path",
    [contextlib.nullcontext, through_dispatcher, generally, Passing],
    ids=["direct", "dispatcher", "general", "mode"],
)


class Base(Op, namespace="copies"):
    pass


def large(requires_grad=False):
    return torch.rand(SIZE // 100, 100, requires_grad=requires_grad)


@contextlib.contextmanager
def allocations():
    """Fills a list with the bytes of each large allocation. Autograd's and Inductor's own count too.

    An op notices the profiler by a flag, and then takes the dispatcher. With that flag cleared it takes its usual path.
    """
    found = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        torch.autograd.profiler._is_profiler_enabled = False
        yield found
    events = run.profiler.kineto_results.events()
    found += [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() >= SIZE]
