"""One fused add + RMSNorm with opaque kernels, written with declop and with `torch.library.custom_op`."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

from declop import Op, WithResiduals

from ..support import ROOT
from .tools import compiled


def forward_kernel(x, skip, weight, eps):
    total = x.numpy() + skip.numpy()
    rstd = (np.mean(total**2, -1, keepdims=True) + eps) ** -0.5
    return tuple(map(torch.from_numpy, (total * rstd * weight.numpy(), total, rstd)))


def backward_kernel(*tensors):
    d_out, d_total, total, weight, rstd = (tensor.numpy() for tensor in tensors)
    unit, scaled = total * rstd, d_out * weight
    d_x = d_total + rstd * (scaled - unit * np.mean(scaled * unit, -1, keepdims=True))
    return torch.from_numpy(d_x), torch.from_numpy((d_out * unit).sum(0))


def with_declop():
    class AddRMSNorm(Op, namespace="gradient_lines"):
        eps: float = 1e-6

        def forward(self, x: Tensor, skip: Tensor, weight: Tensor) -> WithResiduals[tuple[Tensor, Tensor], Tensor]:
            out, total, rstd = forward_kernel(x, skip, weight, self.eps)
            return WithResiduals((out, total), rstd)

        def fake(self, x, skip, weight):
            return WithResiduals((torch.empty_like(x), torch.empty_like(x)), x.new_empty(len(x), 1))

        def backward_cpu(self, grad, weight, result, residuals):
            d_x, d_weight = backward_kernel(*grad, result[1], weight, residuals)
            return d_x, d_x, d_weight

    return AddRMSNorm()


def with_custom_op():
    @torch.library.custom_op("gradient_lines::norm", mutates_args=())
    def norm(x: Tensor, skip: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        return forward_kernel(x, skip, weight, eps)

    @norm.register_fake
    def _(x, skip, weight, eps):
        return torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x), 1)

    @torch.library.custom_op("gradient_lines::norm_backward", mutates_args=())
    def norm_backward(d_out: Tensor, d_total: Tensor, total: Tensor, w: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
        return backward_kernel(d_out, d_total, total, w, rstd)

    @norm_backward.register_fake
    def _(d_out, d_total, total, w, rstd):
        return torch.empty_like(total), torch.empty_like(w)

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1], inputs[2], output[2])

    def backward(ctx, d_out, d_total, d_rstd):
        d_x, d_weight = norm_backward(d_out, d_total, *ctx.saved_tensors)
        return d_x, d_x, d_weight, None

    norm.register_autograd(backward, setup_context=setup_context)

    def add_rms_norm(x: Tensor, skip: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
        return norm(x, skip, weight, eps)[:2]

    return add_rms_norm


def lines_of(function):
    """The lines of its body that are not blank, but for the last."""
    source = Path(__file__).read_text()
    (node,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == function.__name__)
    return sum(bool(line.strip()) for line in source.splitlines()[node.lineno : node.end_lineno - 1])


@pytest.mark.parametrize("make", [with_declop, with_custom_op])
def test_both_train_when_compiled(make):
    def reference(x, skip, weight):
        return torch.nn.functional.rms_norm(x + skip, (4,), weight, 1e-6), x + skip

    op = make()
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4), (2, 4), (4,)]]
    weights = torch.randn(2, 2, 4, dtype=torch.float64).unbind()
    found, expected = (
        torch.autograd.grad(f(*arguments), arguments, weights) for f in (compiled(lambda *a: op(*a)), reference)
    )
    torch.testing.assert_close(found, expected)


def test_the_manual_gives_both_counts():
    ours, theirs = lines_of(with_declop), lines_of(with_custom_op)
    assert 2 * ours <= theirs
    assert f"takes {ours} lines with declop and {theirs} with" in (ROOT / "docs" / "comparison.md").read_text()
