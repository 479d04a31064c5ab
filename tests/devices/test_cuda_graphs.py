"""`mode="reduce-overhead"`. Inductor decides what a CUDA graph may hold before it looks at the device, so most of this
can be seen on the CPU."""

import pytest
import torch
from torch import Tensor
from torch._inductor import config, ir, utils
from torch._inductor.virtualized import V

from declop import Mut, Op

from ..gradients import uses
from .kinds import KINDS, plain

ON_CPU_AND_GPU = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
LOG = []


class Pure(Op, namespace="cuda_graphs"):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2


class Noisy(Op, namespace="cuda_graphs", random=True):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.rand_like(x)


class Logged(Op, namespace="cuda_graphs", effects=True):
    def forward(self, x: Tensor) -> Tensor:
        LOG.append(x.shape)
        return x * 2

    def fake(self, x):
        return torch.empty_like(x)


class LoggedWrite(Op, namespace="cuda_graphs", effects=True):
    def forward(self, x: Mut[Tensor]) -> None:
        LOG.append(x.shape)


def every_kind(x):
    y = Logged.apply(Noisy.apply(Pure.apply(x)))
    LoggedWrite.apply(y)
    return y


@pytest.mark.parametrize(
    ("function", "requires_grad", "expected"),
    [
        (every_kind, False, {"pure": False, "noisy": False, "logged": True, "logged_write": True}),
        (Logged.apply, True, {"taped": True}),
    ],
    ids=["inference", "training"],
)
def test_inductor_takes_only_effects_for_unsafe(function, requires_grad, expected):
    found, graphs = {}, []

    def look(nodes):
        for kernel in (node.node for node in nodes if isinstance(node.node, ir.FallbackKernel)):
            name = kernel.op_overload.name().partition("::")[2]
            found.update({own: utils.is_cudagraph_unsafe_op(kernel) for own in expected if own in name.split("__")})
        graphs.append(utils.get_first_incompatible_cudagraph_node(V.graph.module))
        raise InterruptedError  # The code itself is of no interest, and is slow to build.

    with (
        config.patch(_pre_fusion_custom_pass=look, force_disable_caches=True),
        pytest.raises(Exception, match="Interr"),
    ):
        torch.compile(lambda x: function(x), fullgraph=True)(torch.ones(4, requires_grad=requires_grad))
    assert found == expected
    assert graphs[0] is not None  # which is what counts where graphs are not partitioned


def test_the_check_for_a_missing_rule_can_be_in_a_graph():
    assert torch.Tag.cudagraph_unsafe not in torch.ops.declop.missing_rule.default.tags


@ON_CPU_AND_GPU
def test_a_replay_draws_anew_and_keeps_effects(where):
    f = torch.compile(lambda x: Logged.apply(Noisy.apply(Pure.apply(x))), mode="reduce-overhead", fullgraph=True)
    LOG.clear()
    draws = [f(torch.full((100,), float(step), device=where)) / 2 - 2 * step for step in range(5)]
    assert all(y.min() >= 0 and y.max() <= 1 for y in draws) and not torch.allclose(draws[-1], draws[-2], atol=1e-3)
    assert len(LOG) == 5


@pytest.mark.cuda
def test_training_with_replayed_graphs():
    """On the CPU this is `test_no_wait_in_compiled_code`, but for the time that Inductor takes."""
    functions = [define() for define in KINDS.values()]
    f = torch.compile(lambda x, w: sum([each(x, w) for each in functions]) / len(functions), mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x, w = torch.rand(3, device="cuda"), torch.rand(3, device="cuda")
        torch.testing.assert_close(uses.backward(f, x, w), uses.backward(plain, x, w))
