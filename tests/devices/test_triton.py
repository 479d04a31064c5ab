"""`wrap_triton` in eager mode and in the compilers' caches. No kernel is really launched, so this needs no GPU."""

import importlib
import sys

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import codecache, compile_fx
from torch.library import wrap_triton

import declop
from declop import Op

from ..support import every_path

triton = pytest.importorskip("triton")
KERNELS = f"{__package__}.triton_kernels"


@pytest.fixture
def launches(monkeypatch):
    found = []
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *args, **kwargs: found.append(kernel))
    monkeypatch.delitem(sys.modules, KERNELS, raising=False)
    monkeypatch.delattr(sys.modules[__package__], "triton_kernels", raising=False)
    return found


def doubling():
    class Double(Op, inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def cpu(self, x):
            from . import triton_kernels

            return triton_kernels.double(x)

        def backward(self, grad):
            from . import triton_kernels

            return triton_kernels.double(grad)

    return Double


@every_path
def test_an_eager_launch_leaves_nothing_behind(launches, path):
    op, before = doubling(), len(kernel_side_table.constant_args)
    with path():
        for call in 2 * [op.apply, declop.info(op).overload]:
            call(torch.ones(4))
            call(torch.ones(4, requires_grad=True)).sum().backward()
    assert (len(launches), len(kernel_side_table.constant_args)) == (12, before)


def test_other_callers_get_the_wrapper_as_before(launches):
    kernel = importlib.import_module(KERNELS).scale

    class Nested(Op):
        def forward(self, x: Tensor) -> Tensor:
            with torch._library.triton.set_wrap_triton_enabled(False):  # as a `triton_op` does
                return x * 2

    Nested.apply(torch.ones(4))
    assert wrap_triton(kernel) is not kernel


def test_a_kernel_that_is_imported_inside_the_method_is_inlined(launches):
    graphs, op = [], doubling()

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(lambda x: [x] * len(graph.graph.output_node().args[0]))

    torch.compile(lambda x: op.apply(x), backend=aot_autograd(fw_compiler=keep), fullgraph=True)(torch.ones(4))
    assert "triton_kernel_wrapper" in graphs[0] and "double" not in graphs[0]


def cache_keys(monkeypatch, factor=None, block=64, **settings):
    """AOTAutograd's key and Inductor's, for a call of an op whose kernel is autotuned with these settings."""
    inner, given = importlib.import_module(KERNELS).scale, {"FACTOR": 2}
    if factor is not None:
        inner, given = triton.heuristics({"FACTOR": lambda arguments: factor})(inner), {}
    configs = [triton.Config({"BLOCK": block}), triton.Config({"BLOCK": 128})]
    kernel, keys = triton.autotune(configs, key=["count"], do_bench=lambda *_, **__: [0], **settings)(inner), []

    class Tuned(Op, inline=True):
        def forward(self, x: Tensor) -> Tensor:
            y = torch.empty_like(x)
            wrap_triton(kernel)[(1,)](x, y, x.numel(), **given)
            return y

    def key_of_aot_autograd(*args, plain=autograd_cache.autograd_cache_key, **kwargs):
        key, details = plain(*args, **kwargs)
        keys.append(key)
        return key, details

    def key_of_inductor(graph, inputs, **options):
        keys.append(codecache.compiled_fx_graph_hash(graph, inputs, {}, [])[0])
        raise InterruptedError

    torch.compiler.reset()
    with monkeypatch.context() as patch, pytest.raises(Exception, match="Interrupted"):
        patch.setattr(autograd_cache, "autograd_cache_key", key_of_aot_autograd)
        backend = lambda graph, inputs: compile_fx.compile_fx(graph, inputs, key_of_inductor)  # noqa: E731
        torch.compile(lambda x: Tuned.apply(x), backend=backend, fullgraph=True)(torch.ones(4))
    return keys


def test_heuristics_and_autotune_settings_are_in_the_cache_keys(launches, monkeypatch):
    changes = [
        {"factor": 2},
        {"factor": 3},
        {"block": 32},
        {"reset_to_zero": ["target"]},
        {"restore_value": ["target"]},
    ]
    first, again, *others = (cache_keys(monkeypatch, **change) for change in [{}, {}, *changes])
    assert len(first) == 2 and first == again
    assert [len(set(keys)) for keys in zip(first, *others)] == [6, 6]
