"""linear=: every derivative from an opaque operator and its opaque adjoint, against plain PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.testing import assert_close

import declop
from declop import DefinitionError, HigherOrderOp, MissingRuleError, Mut, NoGrad, Op, Scratch, WithResiduals
from declop.testing import CheckError, check

from ..support import past_first_calls

np = pytest.importorskip("numpy")

on_arrays = declop.kernel("cpu", numpy=True)
backward_on_arrays = declop.kernel("cpu", numpy=True, backward=True)


def plain(x, w):
    return (x * w.exp()).cumsum(-1)


def summed_from_the_end(grad):
    return grad[..., ::-1].cumsum(-1)[..., ::-1]


class Looped(Op, namespace="test_linear", linear="x"):
    def forward(self, x: Tensor, w: Tensor) -> Tensor: ...

    def fake(self, x, w):
        return x.new_empty(torch.broadcast_shapes(x.shape, w.shape))

    @on_arrays
    def cpu(self, x, w):
        return (x * np.exp(w)).cumsum(-1)

    @backward_on_arrays
    def backward_cpu(self, grad, x, w):
        inner = summed_from_the_end(grad) * np.exp(w).conj()
        return inner, inner * x.conj()


class Broadcasting(Looped, gufunc="(n),(n)->(n)"):
    pass


class FromResiduals(Op, namespace="test_linear", linear="x"):
    """Autograd does not know how the residual depends on `w`."""

    def forward(self, x: Tensor, w: Tensor) -> WithResiduals[Tensor, Tensor]: ...

    def fake(self, x, w):
        return WithResiduals(torch.empty_like(x), torch.empty_like(w))

    @on_arrays
    def cpu(self, x, w):
        return WithResiduals((x * np.exp(w)).cumsum(-1), np.exp(w))

    def backward(self, grad, x, w, residuals):
        inner = grad.flip(-1).cumsum(-1).flip(-1) * residuals.conj()
        return inner, inner * x.conj()


class WithBody(Looped):
    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return plain(x, w)

    fake, cpu, backward_cpu = Looped.fake, Looped.cpu, Looped.backward_cpu


def real_vector(z):
    return torch.view_as_real(z.resolve_conj()).flatten() if z.is_complex() else z


def loss(f):
    return lambda x, w: real_vector(f(x, w)).sin().sum()


def along_x(f):
    return lambda x, w: func.jvp(lambda x: f(x, w), (x,), (x.cos(),))[1]


def along_w(f):
    return lambda x, w: func.jvp(lambda w: f(x, w), (w,), (w.cos(),))[1]


def dual(f):
    def run(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w))[1]

    return run


def eager_grad(f):
    def run(x, w):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(loss(f)(x, w), x, create_graph=True)[0]

    return run


def eager_both(f):
    def run(x, w):
        inputs = x.clone().requires_grad_(), w.clone().requires_grad_()
        return torch.autograd.grad(loss(f)(*inputs), inputs)

    return run


def grad_x(f):
    return func.grad(loss(f))


def grad_w(f):
    return func.grad(loss(f), 1)


def grad_both(f):
    return func.grad(loss(f), (0, 1))


def batched(f):
    return lambda x, w: func.vmap(f, (0, None))(torch.stack([x, x.sin()]), w).sum(0)


def batched_w(f):
    return lambda x, w: func.vmap(f, (None, 0))(x, torch.stack([w, w.sin()])).sum(0)


def compiled(f):
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def nested(steps, f):
    for step in reversed(steps):
        f = step(f)
    return f


def label(steps):
    return " of ".join(step.__name__ for step in steps)


def inputs(dtype=torch.float64):
    return (torch.randn(2, 3, dtype=dtype) / 4).unbind()


DERIVATIVES = [
    (along_x,),
    (dual,),
    (along_x, along_x),
    (along_x, grad_x),
    (dual, eager_grad),
    (grad_both, along_x),
    (eager_both, dual),
    (grad_both, grad_x),
    (eager_both, eager_grad),
    (eager_both, eager_grad, eager_grad),
    (grad_both, along_x, grad_x),
    (along_x, grad_x, grad_x),
    (batched, along_x, grad_x),
    (along_x, batched, grad_x),
    (grad_both, batched_w, grad_x),
    (grad_both, batched, grad_x, batched_w),
    (eager_both, eager_grad, batched),
]


@pytest.mark.parametrize("steps", DERIVATIVES, ids=label)
@pytest.mark.parametrize("op", [Looped, Broadcasting, FromResiduals])
def test_derivatives(op, steps):
    real, complex_ = inputs(), inputs(torch.complex128)
    assert_close(nested(steps, op.apply)(*real), nested(steps, plain)(*real))
    with past_first_calls():
        assert_close(nested(steps, op.apply)(*complex_), nested(steps, plain)(*complex_))


@pytest.mark.parametrize("steps", [(compiled, along_x, grad_x), (compiled, grad_both, grad_x)], ids=label)
def test_compiled(steps):
    x, w = inputs()
    assert_close(nested(steps, Broadcasting.apply)(x, w), nested(steps[1:], plain)(x, w))


BEYOND_LINEARITY = [(along_w,), (along_w, grad_x), (along_x, grad_w), (grad_w, grad_w), (grad_x, grad_w)]


@pytest.mark.parametrize("steps", BEYOND_LINEARITY, ids=label)
def test_what_linearity_does_not_give_comes_from_forward_or_raises(steps):
    x, w = inputs()
    with pytest.raises(MissingRuleError, match="linear='x'"):
        nested(steps, Looped.apply)(x, w)
    assert_close(nested(steps, WithBody.apply)(x, w), nested(steps, plain)(x, w))


@pytest.mark.parametrize("steps", DERIVATIVES, ids=label)
def test_one_tensor_for_the_linear_argument_and_another(steps):
    x, w = inputs()
    assert_close(
        nested(steps, lambda x, w: WithBody.apply(x, x) * w)(x, w), nested(steps, lambda x, w: plain(x, x) * w)(x, w)
    )


@pytest.mark.parametrize("steps", [(along_w, grad_x), (grad_w, grad_w)], ids=label)
def test_a_residual_is_not_taken_for_a_constant(steps):
    with pytest.raises(MissingRuleError, match="has no higher derivative"):
        nested(steps, FromResiduals.apply)(*inputs())


def test_the_older_vmap():
    x, w = inputs()

    def hessians(f):
        strategies = ["reverse-mode", "forward-mode"]
        found = [
            functional.hessian(lambda x: loss(f)(x, w), x, vectorize=True, outer_jacobian_strategy=s)
            for s in strategies
        ]
        own = x.clone().requires_grad_(), w.clone().requires_grad_()
        jacobian = functional.jacobian(lambda x: f(x, own[1]).sin(), own[0], create_graph=True, vectorize=True)
        return found, torch.autograd.grad(jacobian.square().sum(), own)

    assert_close(hessians(Looped.apply), hessians(plain))


def test_a_map_that_is_linear_only_over_the_reals():
    class Spectrum(Op, linear="xs"):
        def forward(
            self, workspace: Scratch[Tensor], xs: list[Tensor], order: NoGrad[Tensor]
        ) -> tuple[Tensor, Tensor, NoGrad[Tensor]]: ...

        @on_arrays
        def cpu(self, workspace, xs, order):
            return np.fft.fft(xs[0])[order], xs[1].conj() + xs[0], np.ones(2)

        @backward_on_arrays
        def backward_cpu(self, grad, order):
            spectrum = np.zeros_like(grad[0])
            spectrum[order] = grad[0]
            return {"xs": [(np.fft.ifft(spectrum, norm="forward") + grad[1]).real, grad[1].conj()]}

    def ours(a, b):
        first, second, _ = Spectrum.apply(torch.empty(1), [a, b], torch.tensor([2, 0, 1]))
        return first.sin(), second.sin()

    a, b = inputs()[0].requires_grad_(), inputs(torch.complex128)[0].requires_grad_()
    assert gradcheck(ours, (a, b), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, (a, b), check_fwd_over_rev=True, fast_mode=True)
    assert gradgradcheck(lambda b: ours(a.detach(), b)[1], b, check_fwd_over_rev=True, fast_mode=True)


def test_an_adjoint_that_is_another_opaque_op_or_leaves_torch():
    class Adjoint(Op, gufunc="(n)->(n)"):
        def forward(self, x: Tensor) -> Tensor: ...

        @on_arrays
        def cpu(self, x):
            return summed_from_the_end(x)

    class Sum(Op, linear="x", gufunc="(n)->(n)"):
        by_hand: bool

        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy(force=True).cumsum(-1))

        def backward(self, grad):
            return torch.from_numpy(summed_from_the_end(grad.numpy()).copy()) if self.by_hand else Adjoint.apply(grad)

    x = inputs()[0].requires_grad_()
    for op in (Sum(by_hand=False), Sum(by_hand=True)):
        assert gradgradcheck(lambda x, op=op: op(x).sin(), x, check_fwd_over_rev=True)


def test_an_argument_that_was_not_saved_is_named():
    class Forgets(FromResiduals):
        def backward(self, grad, residuals):
            return grad.flip(-1).cumsum(-1).flip(-1) * residuals, None

    with pytest.raises(MissingRuleError, match="Add w to the parameters of backward"):
        nested((grad_both, grad_x), Forgets.apply)(*inputs())


def test_a_written_jvp_comes_first():
    class Written(Looped):
        def jvp(self, tangents, x, w):
            return self(tangents.x + x * tangents.w, w)

    x, w = inputs()
    assert_close(along_w(Written.apply)(x, w), along_w(plain)(x, w))


def with_kernels(forward, backward):
    class Candidate(Op, linear="x", gufunc="(n)->(n)"):
        def forward(self, x: Tensor) -> Tensor: ...

        @on_arrays
        def cpu(self, x):
            return forward(x)

        @backward_on_arrays
        def backward_cpu(self, grad, x):
            return backward(grad, x)

    return Candidate


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex128])
def test_check_passes_a_linear_op(dtype):
    op = with_kernels(lambda x: x.cumsum(-1), lambda grad, x: summed_from_the_end(grad))
    report = check(op, torch.randn(2, 40).to(dtype), only=["backward", "jvp"])
    assert report.passed == ["backward", "jvp"] and not any("second order" in name for name in report.skipped)


@pytest.mark.parametrize(
    ("forward", "backward", "method", "message"),
    [
        (lambda x: 2 * x + 1e-3, lambda g, x: 2 * g, "cpu", r"(?s)where that is zero, result has .* 0.001.*affine"),
        (lambda x: x * x, lambda g, x: 2 * g * x.conj(), "cpu", "not linear in x. On a weighted sum"),
        (lambda x: np.where(x.real > 0, x, 0), lambda g, x: g * (x.real > 0), "cpu", "not linear in x"),
        (lambda x: x.cumsum(-1), lambda g, x: g.cumsum(-1), "backward_cpu", "fails the dot-product test"),
        (lambda x: 1j * x, lambda g, x: 1j * g, "backward_cpu", "fails the dot-product test"),
        (np.fft.fft, lambda g, x: np.fft.ifft(g), "backward_cpu", "fails the dot-product test"),
    ],
    ids=["affine", "quadratic", "piecewise", "not transposed", "not conjugated", "inverse"],
)
def test_check_fails_a_broken_promise(forward, backward, method, message):
    with pytest.raises(CheckError, match=message) as caught:
        check(with_kernels(forward, backward), torch.randn(5, dtype=torch.complex128), only=["backward", "jvp"])
    assert [failure.method for failure in caught.value.report.failures] == [f"Candidate.{method}"]


@dataclass
class Indexed:
    values: Tensor
    indices: Tensor


@pytest.mark.parametrize(
    ("keywords", "argument", "result", "message"),
    [
        ({"linear": ("x",)}, Tensor, Tensor, "linear= must be the name of one argument"),
        ({"linear": "y"}, Tensor, Tensor, "forward has no argument y.\nName one of: x, w"),
        ({}, NoGrad[Tensor], Tensor, "x is no differentiable tensor.\nName one of: w"),
        ({}, Indexed, Tensor, "x is an Indexed, so not all of it need be linear.\nPass the linear part"),
        ({}, Tensor, NoGrad[Tensor], "its result holds no differentiable tensor"),
        ({}, Mut[Tensor], Tensor, "it writes to an argument"),
        ({"random": True}, Tensor, Tensor, "it draws random numbers"),
        ({"effects": True}, Tensor, Tensor, "it has effects"),
        ({"surrogate": True}, Tensor, Tensor, "backward is not its adjoint"),
    ],
)
def test_wrong_declarations(keywords, argument, result, message):
    with pytest.raises(DefinitionError, match=message):

        class Wrong(Op, **{"linear": "x", **keywords}):
            def forward(self, x: argument, w: Tensor) -> result: ...

            def backward(self, grad): ...


def test_a_higher_order_op_is_refused():
    with pytest.raises(DefinitionError, match="Remove linear="):

        class Calling(HigherOrderOp, linear="x"):
            def forward(self, fn, x: Tensor) -> Tensor:
                return fn(x)
