"""What a Fuser must leave alone, or refuse. `fuse` asserts that values, gradients, strides and writes stay the same."""

import attrs
import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import declop
from declop import Fuser, Mut, Op, View

from .tools import HALF, RMSNorm, SwiGLU, compiled, exported, fuse, norm, observe, rstd, tensors

both_ways = pytest.mark.parametrize("way", [compiled, exported])


def write_to_an_input(x, w):
    y = x.detach().clone()
    scale = rstd(y)
    y[0].add_(1)
    return y * scale * w


def write_to_an_intermediate(x, w):
    variance = x.pow(2).mean(-1, keepdim=True) + 1e-5
    variance[0] = 3
    return x * variance.rsqrt() * w


def intermediate_used_elsewhere(x, w):
    scale = rstd(x)
    return x * scale * w + scale


def part_without_gradients(x, w):
    with torch.no_grad():
        scale = rstd(x)
    return x * scale * w


def part_under_autocast(x, w):
    with torch.autocast("cpu"):
        scale = rstd(x)
    return x * scale * w


def reshaped_in_place(x, w):
    scale = (x.detach().pow(2).mean(-1) + 1e-5).rsqrt()
    return x.detach() * scale.unsqueeze_(-1) * w


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


LEFT_ALONE = {
    "another dimension": (lambda x, w: x * (x.pow(2).mean(1, True) + 0.1).rsqrt() * w, "dim=(-1,) in forward"),
    "another tensor": (lambda x, w: x.sin() * rstd(x) * w, "forward uses x, and the code another tensor"),
    "no eps": (lambda x, w: x * x.pow(2).mean(-1, True).rsqrt() * w, "forward calls add, which the code leaves out"),
    "detach": (lambda x, w: x * rstd(x).detach() * w, "the code also applies detach"),
    "data": (lambda x, w: x * rstd(x.data) * w, ""),
    "rounding": (lambda x, w: x * rstd(x).half().float() * w, "cast to float16 and then float32 in the code"),
    "write to an input": (write_to_an_input, "writes in place in the middle"),
    "write to an intermediate": (write_to_an_intermediate, "in the middle"),
    "used elsewhere": (intermediate_used_elsewhere, "is also used by add"),
    "no_grad": (part_without_gradients, ""),
    "autocast": (part_under_autocast, ""),
    "unsqueeze_": (reshaped_in_place, ""),
}


@both_ways
@pytest.mark.parametrize("case", LEFT_ALONE)
def test_left_alone(case, way):
    function, reason = LEFT_ALONE[case]
    if case == "data" and way is exported:
        pytest.skip("export itself loses track of .data")
    count, report = fuse(RMSNorm, function, way=way)
    assert count == 0 and reason in report, report


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * checkpoint(rstd, x, use_reentrant=False) * w,
        lambda x, w: x * Reversed.apply(rstd(x)) * w,
        lambda x, w: torch.vmap(norm, (0, None))(x, w),
        lambda x, w: torch.func.grad(lambda x: norm(x, w).sin().sum())(x),
    ],
    ids=["checkpoint", "Function", "vmap", "grad"],
)
def test_across_a_boundary_or_under_a_transform(function):
    assert fuse(RMSNorm, function, backend="aot_eager")[0] == 0


def test_only_dropout_itself_is_taken_for_a_copy():
    def model(x, w):
        return F.silu(x) * torch.ops.aten.native_dropout_backward(x.cos(), x > 0, 2.0)

    assert fuse(SwiGLU, model)[0] == 1


def test_a_later_write_matters_only_in_training():
    class Exp(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x + 1).exp()

    def model(x, w):
        y = (x + 1).exp()
        x += y
        return x

    count, report = fuse(Exp, model)
    assert count == 0 and "later writes to a tensor that the op may save" in report
    assert fuse(Exp, model, [torch.randn(3), torch.randn(3)])[0] == 1


def test_a_copy_that_is_taken_before_a_write():
    def model(x, w):
        before = x.clone()
        x.mul_(2)
        return F.silu(before) * x

    assert fuse(SwiGLU, model)[0] == 1


def test_results_keep_their_dtype_strides_and_shared_memory():
    class Contiguous(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin().contiguous()

    class Wide(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin().double()

    class Row(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x[0]

    count, report = fuse(Contiguous, lambda x, w: x.mT.sin())
    assert count == 0 and "the op gives the strides" in report
    count, report = fuse(Wide, lambda x, w: x.sin(), casts=True)
    assert count == 0 and "the op gives torch.float64" in report
    count, report = fuse(Row, lambda x, w: x[0])
    assert count == 0 and "may share memory" in report


def test_autocast_changes_what_the_code_computes_but_not_the_op():
    class Project(Op):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return (x @ weight).relu()

    class Lowered(Project, autocast="lower"):
        pass

    class LoweredGate(SwiGLU, autocast="lower"):
        pass

    model, args = torch.autocast("cpu")(lambda x, w: (x @ w).relu()), tensors((3, 8), (8, 4))
    assert fuse(Lowered, model, args, **HALF)[0] == 1
    with torch.autocast("cpu", cache_enabled=False):
        assert fuse(Project, lambda x, w: (x @ w).relu(), args)[0] == 0
        assert fuse(LoweredGate, lambda x, w: F.silu(x) * w)[0] == 0


class Branching(Op, namespace="fusing"):
    scale: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.scale).sin() if x.shape[-1] < 30 and self.scale < 5 else (x * self.scale).cos()


@pytest.mark.parametrize("size, scale, expected", [(8, 2, "sin"), (40, 2, "cos"), (8, 7, "cos")])
def test_a_forward_that_branches_on_sizes_and_fields(size, scale, expected):
    for name in ("sin", "cos"):
        count, _ = fuse(Branching, lambda x: getattr(x * scale, name)(), tensors((size,)))  # noqa: B023
        assert count == (name == expected)


@both_ways
def test_a_branch_on_a_dynamic_size(way):
    """Dynamo takes a guard, and compiles again where it fails. An exported program cannot."""
    fuser, model = Fuser(Branching, backend="eager"), lambda x: (x * 2).sin()
    fused = way(fuser, model, tensors((8,)), dynamic=True)
    for args in (tensors((8,)), tensors((40,))):
        torch.testing.assert_close(observe(fused, args), observe(model, args))
    assert fuser.counts["fusing::branching"] == (way is compiled)
    assert way is compiled or "it branches on" in str(fuser)


def test_validators_and_forward_may_refuse_a_call():
    class Picky(Op):
        by: float = attrs.field(default=1.0, validator=attrs.validators.gt(0))

        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            if x.shape != y.shape:
                raise ValueError("one shape, please")
            return (x + self.by) * y

    count, report = fuse(Picky, lambda x, w: ((x - 1) * x, (x + 1) * w))
    assert count == 0 and "'by' must be > 0" in report and "one shape, please" in report


@both_ways
def test_a_straight_through_gradient_that_is_not_declared(way):
    class Round(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x * 4).round()

        def backward(self, grad):
            return grad * 4

    count, report = fuse(Round, lambda x, w: (x * 4).round() * w, way=way)
    assert count == 0 and "the op's gradient of x is not that of forward" in report


@both_ways
def test_a_gradient_where_the_code_has_none(way):
    class Spike(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x > 0).float()

        def backward(self, grad, x):
            return grad / (1 + x * x)

    model = lambda x, w: (x > 0).float() * w  # noqa: E731
    assert fuse(Spike, model, way=way)[0] == 0
    assert fuse(Spike, lambda x, w: torch.no_grad()(model)(x, w) * x, way=way)[0] == 1


def test_a_straight_through_gradient_that_forward_spells_out():
    class Round(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + (x.round() - x).detach()

    assert fuse(Round, lambda x, w: (x.round() - x).detach() + x)[0] == 1
    assert fuse(Round, lambda x, w: (x.round() - x) + x)[0] == 0


def test_a_kernel_that_was_not_meant_for_mixed_dtypes():
    class Gate(SwiGLU):
        def cpu(self, gate, up):
            return F.silu(gate) * up.view(gate.dtype)

    assert fuse(Gate, lambda x, w: F.silu(x) * w)[0] == 1
    count, report = fuse(Gate, lambda x, w: F.silu(x) * (w.int() + 3) + F.silu(x) * w.half().sin())
    assert count == 0 and "the op's result is not that of forward" in report and "the op raises" in report


def refused_ops():
    class Random(Op, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x + torch.rand_like(x)

    class Undeclared(Op):
        def forward(self, x: Tensor) -> Tensor:
            return F.dropout(x.sin())

    class Effects(Op, effects=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin()

    class Surrogate(Op, surrogate=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.round()

        def backward(self, grad):
            return grad

    class Opaque(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy() + 1)

    class Bodiless(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

    class Writes(Op):
        def forward(self, x: Mut[Tensor]) -> None:
            x.sin_()

    class Views(Op):
        def forward(self, x: Tensor) -> View[Tensor]:
            return x[0]

    class Data(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin() if x.sum() > 0 else x

    class Frozen(Op):
        def forward(self, x: Tensor) -> Tensor:
            with torch.no_grad():
                scale = x.abs()
            return x * scale

    class Unused(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x.sin()

    class Named(Op):
        device: torch.device

        def forward(self, x: Tensor) -> Tensor:
            return x.sin().to(self.device)

    return {
        Random: "it is random",
        Undeclared: "it draws random numbers",
        Effects: "it has effects",
        Surrogate: "surrogate=True",
        Opaque: r"Tensor.numpy",
        Bodiless: "forward has no body",
        Writes: "it writes to an argument",
        Views: "it returns a view",
        Data: "data",
        Frozen: "turns gradients off",
        Unused: "does not use the values of y",
        Named: "its field device has no default",
    }


def test_an_op_that_cannot_be_matched_is_refused_by_name():
    for op, reason in refused_ops().items():
        with pytest.raises(declop.MissingRuleError, match=f"{op.__name__} .* cannot be fused: .*{reason}"):
            Fuser(SwiGLU, op)


def test_wrong_arguments():
    for call in (Fuser, lambda: Fuser(torch.sin), lambda: Fuser(SwiGLU).apply(torch.nn.ReLU())):
        with pytest.raises(declop.ArgumentError):
            call()


def test_an_op_that_is_gone():
    class Gone(SwiGLU):
        pass

    fuser = Fuser(Gone)
    declop.unregister(Gone)
    with pytest.raises(declop.DeclopError, match="Gone"):
        exported(fuser, norm, tensors())


class SumAndSine(Op, namespace="fusing"):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        total = x + y
        return total.sin(), total


@pytest.mark.parametrize("hooked", [0, 1])
def test_a_hook_on_a_result_gets_its_whole_gradient(hooked):
    def model(x, y):
        total = x + y
        results = total.sin(), total
        results[hooked].register_hook(lambda grad: 5 * grad)
        return results[0] * results[1]

    fuser, args = Fuser(SumAndSine, backend="aot_eager"), tensors((3,), (3,))
    torch.compiler.reset()
    torch.testing.assert_close(observe(torch.compile(model, backend=fuser), args), observe(model, args))
