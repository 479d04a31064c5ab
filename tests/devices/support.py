"""What the tests need of a device, in one form for CUDA, the simulated accelerator and the CPU."""

import contextlib
import warnings

import torch


def compiled(function, backend="aot_eager"):
    return torch.compile(lambda *args: function(*args), backend=backend, fullgraph=True)


def ones(device):
    return torch.ones(2, device=device, requires_grad=True)


def waits_of(device, function):
    """How often a function makes the host wait for the device, and what it returns."""
    if device == "sim":
        before, result = torch.sim.waits(), function()
        return torch.sim.waits() - before, result
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as undo:
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        result = function()
    return sum("called a synchronizing" in str(warning.message) for warning in caught), result


def captured(device, function):
    """What a function returns when it is captured in a graph, and that is replayed."""
    if device != "cuda":
        with torch.sim.capturing() if device == "sim" else contextlib.nullcontext():
            return function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    graph.replay()
    return result
