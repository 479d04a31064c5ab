"""Triton kernels. Tracing them needs the triton package; running them needs a GPU."""

import pytest
import torch
from torch import Tensor

import declop
from declop import Op

from .support import exported, targets


@pytest.fixture(params=["forward", "kernel"])
def doubling(request):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    globals()["tl"] = tl  # Triton looks for the names of a kernel among the globals

    @triton.jit
    def double(source, target, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count) * 2, at < count)

    def launch(x):
        x = x.contiguous()
        y = torch.empty_like(x)
        torch.library.wrap_triton(double)[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
        return y

    class InForward(Op, namespace="stack_triton", inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return launch(x)

        def backward(self, grad):
            return launch(grad)

    class InKernel(InForward):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def cuda(self, x):
            return launch(x)

        cpu, backward = cuda, InForward.backward

    return InForward if request.param == "forward" else InKernel


def test_a_wrapped_kernel_is_a_node_of_the_compilers_graph_but_not_of_an_exported_one(doubling):
    graphs = []

    def backend(graph, inputs):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def keep(graph, inputs):
            graphs.append(graph)
            return make_boxed_func(lambda x: [x] * len(graph.graph.output_node().args[0]))

        return aot_autograd(fw_compiler=keep)(graph, inputs)

    torch.compile(doubling(), backend=backend, fullgraph=True)(torch.ones(100))
    assert "triton_kernel_wrapper" in graphs[0].code and "stack_triton" not in graphs[0].code
    assert targets(exported(doubling(), torch.ones(100)).run_decompositions()) == [str(declop.info(doubling).overload)]


@pytest.mark.cuda
def test_inductor_launches_the_kernel_itself(doubling):
    from torch._inductor.utils import run_and_get_code

    x = torch.randn(100, device="cuda", requires_grad=True)
    y, (code, *_) = run_and_get_code(torch.compile(lambda x: doubling.apply(x.sin()), fullgraph=True), x)
    torch.testing.assert_close((y, doubling.apply(x.sin())), (2 * x.sin(), 2 * x.sin()))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.cos())
    assert "def double(" in code and "= torch.ops.stack_triton" not in code
