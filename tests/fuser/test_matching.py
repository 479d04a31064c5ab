"""Code that computes an op's forward is found, however it is written. Unfused PyTorch gives the right values."""

import enum
import io
import math
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import declop
from declop import Fuser, Op

from ..support import Module
from .tools import HALF, RMSNorm, SwiGLU, compiled, exported, fuse, norm, observe, rstd, tensors

both_ways = pytest.mark.parametrize("way", [compiled, exported])

SPELLINGS = {
    "operand order": lambda x, w: torch.rsqrt(1e-5 + (x * x).mean(-1, True)) * x * w,
    "grouping": lambda x, w: x * (w * rstd(x)),
    "division": lambda x, w: x / (x.square().mean(dim=2, keepdim=True) + 1e-5).sqrt() * w,
    "reciprocal": lambda x, w: x * (1 / torch.sqrt((x**2).mean([-1], keepdim=True) + 1e-5)) * w,
    "power": lambda x, w: x * (x.pow(2.0).mean(-1)[..., None] + 1e-5) ** -0.5 * w,
    "idle casts": lambda x, w: (x.float().contiguous() * rstd(x.to(torch.float32))).type_as(x) * w.to(x.dtype),
    "keywords": lambda x, w: torch.mul(
        other=w, input=x * torch.mean(input=x * x, dim=-1, keepdim=True, dtype=None).add(other=1e-5, alpha=1).rsqrt()
    ),
    "torch's own": lambda x, w: F.rms_norm(x, (8,), w, eps=1e-5),
}


@both_ways
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_equivalent_spellings(spelling, way):
    count, report = fuse(RMSNorm, SPELLINGS[spelling], way=way)
    assert count == 1 and "RMSNorm(eps=1e-05)" in report, report


def test_the_graph_holds_the_op_and_nothing_of_the_code():
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    function = lambda x, w: F.silu(norm(x.float(), w)) * norm(x, w, 0.5)  # noqa: E731
    assert fuse([RMSNorm, SwiGLU], function, backend=backend)[0] == 3
    calls = [str(node.target) for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert [call for call in calls if "getitem" not in call] == [
        *["fusing.rms_norm.default"] * 2,
        "fusing.swiglu.default",
    ]


def test_training_runs_the_backward_kernel():
    x, w = tensors()
    fused = torch.compile(norm, backend=Fuser(RMSNorm, backend="aot_eager"))
    fused(x, w).sum().backward()
    with torch.profiler.profile() as profile:
        fused(x, w).sum().backward()
    assert {"fusing::rms_norm", "fusing::rms_norm_backward"} <= {event.name for event in profile.events()}


def test_inductor_with_options():
    fuser, (x, w) = Fuser(RMSNorm), tensors()
    with torch.no_grad():
        fused = torch.compile(norm, backend=fuser, options={"fallback_random": True})
        torch.testing.assert_close(fused(x, w), norm(x, w))
    assert fuser.counts == {"fusing::rms_norm": 1}


def test_an_instance_matches_only_its_own_fields():
    count, report = fuse(RMSNorm(eps=1e-5), lambda x, w: (norm(x, w), norm(x, w, 1e-3)))
    assert count == 1 and "add takes 1e-05 in forward, and 0.001 in the code" in report


class Mode(enum.Enum):
    SINE = 1
    TANH = 2


def test_fields_and_arguments_of_every_readable_type():
    class Mixed(Op):
        dim: int
        keep: float
        mode: Mode = Mode.SINE
        approximate: str = "none"
        negate: bool = False

        def forward(self, x: Tensor, temperature: float, *, bias: Tensor | None = None) -> Tensor:
            x = F.gelu(x.sin() if self.mode is Mode.SINE else x.tanh(), approximate=self.approximate)
            x = (x / temperature).softmax(self.dim) * (1 - self.keep)
            x = -x if self.negate else x
            return x if bias is None else x + bias

    def model(x, w):
        first = w + 0.75 * F.softmax(F.gelu(x.tanh(), approximate="tanh") / 3, dim=1, dtype=None)
        return first, -(torch.softmax(F.gelu(x.sin()) * 0.5, -1) * 0.5)

    count, report = fuse(Mixed, model)
    assert count == 2 and "dim=-2, keep=0.25, mode=<Mode.TANH: 2>, approximate='tanh', negate=False" in report, report
    assert "dim=-1, keep=0.5, mode=<Mode.SINE: 1>, approximate='none', negate=True" in report


def test_matrix_products_indices_and_lists():
    class Head(Op):
        def forward(self, parts: list[Tensor], weight: Tensor, index: Tensor) -> Tensor:
            if weight.shape[0] != 5:
                raise ValueError("five classes, please")
            return F.linear(torch.cat(parts, -1), weight, None).gather(-1, index)

    def model(a, b, weight, index):
        return torch.gather(torch.cat((a, b), dim=1) @ weight.T, 1, index)

    class Sampled(Head):
        def samples(self, device):
            yield [torch.ones(2, 1), torch.ones(2, 3)], torch.ones(5, 4), torch.zeros(2, 1, dtype=torch.int64)

    with pytest.raises(declop.MissingRuleError, match=r"no arguments were found .*\n.*`samples`"):
        Fuser(Head)
    assert fuse(Sampled, model, [*tensors((3, 2), (3, 4), (5, 6)), torch.randint(5, (3, 2))])[0] == 1


@both_ways
def test_dynamic_shapes(way):
    class Scaled(Op):
        def forward(self, x: Tensor, rows: int) -> Tensor:
            return (x * x.shape[-1] ** -0.5).sin() + rows

    def model(x, w):
        return norm(x, w) * torch.sin(x * x.size(2) ** -0.5).add(x.shape[0])

    fuser = Fuser(RMSNorm, Scaled, backend="eager")
    fused = way(fuser, model, tensors(), dynamic=True)
    for args in (tensors(), tensors((5, 4, 6), (6,))):
        torch.testing.assert_close(observe(fused, args), observe(model, args))
    assert list(fuser.counts.values()) == [1, 1], str(fuser)


def test_a_float_that_dynamo_has_made_symbolic():
    fuser, (x, w) = Fuser(RMSNorm, backend="aot_eager"), tensors()
    fused = torch.compile(norm, backend=fuser, dynamic=True)
    for eps in (0.5, 2.0):
        torch.testing.assert_close(fused(x, w, eps), norm(x, w, eps))
    assert fuser.counts == {"fusing::rms_norm": 2} and "eps=2.0" in str(fuser)


class Both(NamedTuple):
    normed: Tensor
    total: Tensor


class AddNorm(Op, namespace="fusing"):
    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> Both:
        return Both(norm(x + residual, weight), x + residual)


@both_ways
def test_several_results_and_the_larger_op_first(way):
    def model(x, w):
        total = x.sin() + x
        return norm(total, w).cos() + total, norm(x + x.cos(), w), norm(x, w)

    count, report = fuse([RMSNorm, AddNorm], model, way=way)
    assert count == 3 and "fusing::add_norm: 2 fused" in report, report


def test_results_that_share_only_arguments():
    class Rotate(Op):
        def forward(self, q: Tensor, k: Tensor, angle: Tensor) -> list[Tensor]:
            return [t * angle.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angle.sin() for t in (q, k)]

    def rotate(t, angle):
        return t * angle.cos() + torch.cat((-t[..., 4:], t[..., :4]), dim=-1) * angle.sin()

    assert fuse(Rotate, lambda x, w: (rotate(x, w), rotate(x.exp(), w)))[0] == 1
    count, report = fuse(Rotate, lambda x, w: rotate(rotate(x, w).exp(), w))
    assert count == 0 and "is used before all the op's arguments are computed" in report


def test_a_forward_that_calls_another_op():
    class GatedNorm(Op):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return RMSNorm(eps=1e-5)(SwiGLU.apply(x, x), weight)

    assert fuse(GatedNorm, lambda x, w: norm(x * F.silu(x), w))[0] == 1


def test_attention_without_dropout():
    class Attend(Op):
        def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    def model(q, k, v, p=0.0):
        return torch.matmul(F.dropout(F.softmax(torch.bmm(q, k.transpose(1, 2)) / math.sqrt(8), dim=2), p), v)

    args = tensors(*[(2, 3, 8)] * 3)
    assert fuse(Attend, model, args)[0] == 1
    assert fuse(Attend, lambda q, k, v: model(q, k, v, 0.5), args)[0] == 0


def llama(x, w):
    return w * (x.float() * rstd(x.float())).to(x.dtype)


@both_ways
def test_casts(way):
    args = tensors(dtype=torch.bfloat16)
    assert fuse(RMSNorm, llama, args, way, **HALF)[0] == 1
    count, report = fuse(RMSNorm, norm, args, way, **HALF)
    assert count == 0 and "casts=True would accept that" in report
    assert fuse(RMSNorm, norm, args, way, casts=True, **HALF)[0] == 1


def test_complex_numbers():
    class Correlate(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x.sin() * y.conj()

    model = lambda x, w: (w.conj() * x.sin(), w * x.exp().sin())  # noqa: E731
    assert fuse(Correlate, model, tensors(dtype=torch.complex64))[0] == 1


def test_mixed_dtypes():
    args = [*tensors((3, 8), dtype=torch.bfloat16), *tensors((8,))]
    assert fuse(RMSNorm, llama, args, **HALF)[0] == 1


@both_ways
def test_inside_no_grad_autocast_and_cond(way):
    def model(x, w):
        with torch.no_grad():
            frozen = norm(x, w)
        with torch.autocast("cpu"):
            low = norm(x, w, 0.1)
        return frozen * x, low, torch.cond(x.sum() > 0, norm, lambda x, w: x + w, (x, w))

    assert fuse(RMSNorm, model, way=way)[0] == 3


def test_inside_a_checkpoint():
    model = lambda x, w: checkpoint(norm, x, w, use_reentrant=False)  # noqa: E731
    assert fuse(RMSNorm, model, backend="aot_eager")[0] == 1


def test_an_exported_program_is_copied_and_can_be_saved():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.RMSNorm(8, eps=1e-4)

        def forward(self, input):
            return {"normed": self.norm(input)}

    def reloaded(program):
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue()))

    model, x = Model(), torch.randn(3, 8)
    program = reloaded(torch.export.export(model, (x,)))
    before, fused = str(program), Fuser(RMSNorm).apply(program)
    assert str(program) == before and "fusing.rms_norm" in str(fused) and "aten.rms_norm" not in str(fused)
    assert fused.state_dict["norm.weight"] is program.state_dict["norm.weight"]
    torch.testing.assert_close(reloaded(fused).module()(x), model(x))


def test_a_decomposed_program():
    model, args = lambda x, w: F.silu(norm(x, w)) * x, tuple(tensors())
    fuser = Fuser(RMSNorm, SwiGLU)
    fused = fuser.apply(torch.export.export(Module(model), args).run_decompositions())
    torch.testing.assert_close(fused.module()(*args), model(*args))
    assert list(fuser.counts.values()) == [1, 1]


def test_other_spellings():
    class Softplus(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.exp().log1p().numpy())

        def fake(self, x):
            return torch.empty_like(x)

        def backward(self, grad, x):
            return grad * x.sigmoid()

        @declop.spelling
        def with_log(self, x):
            return (x.exp() + 1).log()

    class Other(Softplus):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy() + 1)

    assert fuse(Softplus, lambda x, w: torch.log(1 + torch.exp(x)))[0] == 1
    assert declop.testing.check(Softplus, torch.randn(5), only="kernels").passed == ["kernels"]
    with pytest.raises(declop.MissingRuleError, match="cannot be fused"):
        Fuser(Other)


@pytest.mark.parametrize(
    "body, found", [(lambda x: (x.exp() + 2).log(), "result"), (lambda x: x.exp().detach().log1p(), "gradient")]
)
def test_a_wrong_spelling_fails_the_check_and_is_not_fused(body, found):
    class Softplus(Op):
        def forward(self, x: Tensor) -> Tensor:
            return F.softplus(x)

        @declop.spelling
        def wrong(self, x):
            return body(x)

    with pytest.raises(declop.testing.CheckError, match=rf"(?s)Softplus.wrong.*found: .*{found}"):
        declop.testing.check(Softplus, torch.randn(5), only="kernels")
    assert fuse(Softplus, lambda x, w: body(x) * w)[0] == 0


def test_the_report():
    def model(x, w):
        for _ in range(2):
            x = x * F.silu(w)
        return x, w * (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-5))

    line = model.__code__.co_firstlineno
    assert fuse([RMSNorm, SwiGLU], model)[1].splitlines() == [
        "fusing::rms_norm: 0 fused, 1 left alone",
        f"  left alone at test_matching.py:{line + 3}: forward calls mean, and the code sum",
        "fusing::swiglu: 2 fused, 0 left alone",
        f"  fused at test_matching.py:{line + 2} (2 times): SwiGLU()",
    ]
