"""`Opaque` residuals, on a solver that factorises once. torch.linalg.solve is the oracle."""

import gc
import io
import weakref

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import declop
from declop import DefinitionError, MissingRuleError, Mut, Op, Opaque, WithResiduals
from declop.testing import check

from ..support import Module, every_path

np = pytest.importorskip("numpy")

MADE = []


class Factors:
    """Nothing of it is a tensor. It broadcasts."""

    def __init__(self, matrix):
        self.inverse = np.linalg.inv(matrix.detach().numpy())
        MADE.append(weakref.ref(self))

    def solve(self, b, transposed=False):
        inverse = self.inverse.swapaxes(-1, -2) if transposed else self.inverse
        return torch.from_numpy((inverse @ b.detach().numpy()[..., None])[..., 0])


@pytest.fixture(autouse=True)
def only_reference_counts():
    MADE.clear()
    gc.disable()
    yield
    gc.enable()


def alive():
    return sum(ref() is not None for ref in MADE)


def both_gradients(solved, result):
    return -solved[..., :, None] * result[..., None, :], solved


class Base(Op, namespace="opaque_residuals", abstract=True):
    def forward(self, a: Tensor, b: Tensor) -> WithResiduals[Tensor, Opaque[Factors]]:
        factors = Factors(a)
        factors.result = factors.solve(b)  # The node must not keep itself alive through this.
        return WithResiduals(factors.result, factors)

    def fake(self, a, b):
        return WithResiduals(b.new_empty(torch.broadcast_shapes(a.shape[:-1], b.shape)), None)

    def samples(self, device):
        yield problem()


class InBackward(Base):
    def backward(self, grad, result, residuals):
        return both_gradients(residuals.solve(grad, True), result)


class InKernel(Base):
    def backward_cpu(self, grad, result, residuals):
        return both_gradients(residuals.solve(grad, True), result)


class EveryOrder(Base):
    def backward_cpu(self, grad, a, result, residuals):
        return both_gradients(residuals.solve(grad, True), result)

    def backward(self, grad, a, result):
        return both_gradients(self(a.mT, grad), result)


class Broadcasting(EveryOrder, gufunc="(n,n),(n)->(n)"):
    fake = None


class WithVmap(EveryOrder):
    def vmap(self, dims, a, b):
        return self(a, b)


class Closure(Op, namespace="opaque_residuals"):
    """All of it is torch code, so nothing but declop keeps a second derivative from missing the residual."""

    def forward(self, a: Tensor, b: Tensor) -> WithResiduals[Tensor, tuple[int, Opaque[object] | None]]:
        inverse = a.inverse()
        return WithResiduals(inverse @ b, (3, lambda grad: inverse.mT @ grad))

    def backward(self, grad, result, residuals):
        assert residuals[0] == 3
        return both_gradients(residuals[1](grad), result)


class ClosureAndArguments(Closure):
    def backward(self, grad, a, b, result, residuals):
        return both_gradients(residuals[1](grad), result)


SOLVERS = [InBackward, InKernel, EveryOrder, Broadcasting]
KERNELS = [InKernel, EveryOrder, Broadcasting, WithVmap]


def problem(*batch):
    a = torch.randn(*batch, 3, 3, dtype=torch.float64) + 4 * torch.eye(3)
    return a.requires_grad_(), torch.randn(*batch, 3, dtype=torch.float64, requires_grad=True)


def plain(a, b):
    return torch.linalg.solve(a, b[..., None])[..., 0]


def loss(solve):
    return lambda a, b: solve(a, b).sin().sum()


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).sum(), inputs)


@every_path
@pytest.mark.parametrize("op", SOLVERS)
def test_it_is_made_once_and_freed_by_the_backward_pass(op, path):
    for count in range(1, 5):
        inputs = problem()
        with path():
            value = loss(op.apply)(*inputs)
            assert alive() == 1
            assert_close(torch.autograd.grad(value, inputs), gradients(loss(plain), inputs))
        assert (len(MADE), alive()) == (count, 0)


@pytest.mark.parametrize("op", SOLVERS)
def test_it_lives_as_long_as_the_graph(op):
    first, second = problem(), problem()
    value = loss(op.apply)(*first) + loss(op.apply)(*second)
    for _ in range(2):
        found = torch.autograd.grad(value, first + second, retain_graph=True)
        assert_close(found, gradients(loss(plain), first) + gradients(loss(plain), second))
    assert (len(MADE), alive()) == (2, 2)
    del value
    assert alive() == 0


@every_path
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_a_graph(mode, path):
    inputs = problem()
    with mode(), path():
        assert_close(found := InBackward.apply(*inputs), plain(*inputs))
    assert found is not None and (len(MADE), alive()) == (1, 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_makes_it_again(use_reentrant):
    inputs = problem()
    value = checkpoint(loss(InKernel.apply), *inputs, use_reentrant=use_reentrant)
    assert alive() == 0
    value.backward()
    assert_close([each.grad for each in inputs], gradients(loss(plain), inputs))
    assert (len(MADE), alive()) == (2, 0)


def test_it_outlives_a_hook_that_copies():
    inputs = problem()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        value = loss(InKernel.apply)(*inputs)
    assert_close(torch.autograd.grad(value, inputs), gradients(loss(plain), inputs))
    del value
    assert (len(MADE), alive()) == (1, 0)


@pytest.mark.parametrize(
    ("op", "backend"), [*((op, "aot_eager") for op in SOLVERS), (Closure, "aot_eager"), (EveryOrder, "inductor")]
)
def test_compiled(op, backend):
    compiled = torch.compile(op.apply, backend=backend, fullgraph=True)
    for _ in range(2):
        MADE.clear()
        first, second = problem(), problem()
        value = compiled(*first).sum() + compiled(*second).sum()
        assert_close(torch.autograd.grad(value, first + second), gradients(plain, first) + gradients(plain, second))
        assert (len(MADE), alive()) == (0 if op is Closure else 2, 0)


def test_a_compiled_call_under_a_hook_that_copies_raises():
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        value = torch.compile(InKernel.apply, backend="aot_eager")(*problem()).sum()
    with pytest.raises(MissingRuleError, match=r"InKernel cannot read its residuals here.*replaced by a copy"):
        value.backward()


@pytest.mark.parametrize("op", KERNELS)
def test_transforms(op):
    one, batch = problem(), problem(2, 2)
    for transform, inputs in [
        (lambda f: func.grad(loss(f), (0, 1)), one),
        (lambda f: func.jacrev(f, (0, 1)), one),
        (lambda f: torch.vmap(torch.vmap(f)), batch),
        (lambda f: torch.vmap(torch.vmap(func.grad(loss(f), (0, 1)))), batch),
        (lambda f: func.grad(loss(torch.vmap(torch.vmap(f))), (0, 1)), batch),
        (lambda f: torch.vmap(func.grad(loss(torch.vmap(f)), (0, 1))), batch),
        (lambda f: lambda *given: gradients(torch.vmap(f, (None, 0)), given), (one[0], problem(2)[1])),
    ]:
        assert_close(transform(op.apply)(*inputs), transform(plain)(*inputs))
    gc.collect()
    assert alive() == 0


def test_a_gufunc_makes_one_for_a_batch():
    inputs = problem(4)
    assert_close(gradients(torch.vmap(Broadcasting.apply), inputs), gradients(plain, inputs))
    assert len(MADE) == 1


def test_compiled_per_sample_gradients():
    inputs = [each.detach() for each in problem(2, 2)]
    ours, theirs = (torch.vmap(torch.vmap(func.grad(loss(f)))) for f in (InKernel.apply, plain))
    assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(*inputs), theirs(*inputs))


@pytest.mark.parametrize("op", [InBackward, Closure])
def test_backward_takes_the_object_of_each_sample_or_says_why_not(op):
    inputs = problem(2)
    assert_close(gradients(torch.vmap(op.apply), inputs), gradients(plain, inputs))
    with pytest.raises(MissingRuleError, match=r"(?s)each sample has its own.*backward_cpu"):
        torch.vmap(func.grad(loss(op.apply)))(*inputs)


HESSIANS = pytest.mark.parametrize(
    "hessian",
    [
        lambda f, inputs: torch.autograd.functional.hessian(f, inputs),
        lambda f, inputs: func.hessian(f, (0, 1))(*inputs),
        lambda f, inputs: func.jacrev(func.grad(f, (0, 1)), (0, 1))(*inputs),
    ],
    ids=["autograd", "forward_over_reverse", "reverse_over_reverse"],
)


@HESSIANS
@pytest.mark.parametrize("op", [EveryOrder, Broadcasting, ClosureAndArguments])
def test_hessian(op, hessian):
    inputs = problem()
    assert_close(hessian(loss(op.apply), inputs), hessian(loss(plain), inputs))


@HESSIANS
@pytest.mark.parametrize("op", [InBackward, InKernel, Closure])
def test_a_hessian_through_the_object_raises(op, hessian):
    with pytest.raises(MissingRuleError):
        hessian(lambda a, b: op.apply(a, b).sum(), problem())


def test_a_kernel_that_takes_nothing_else_has_no_silent_second_derivative():
    class Square(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Opaque[list]]:
            return WithResiduals(x * x, (2 * x).tolist())

        def backward_cpu(self, grad, residuals):
            return grad * torch.tensor(residuals)

        def backward(self, grad, x):
            return grad * 2 * x

    x = torch.ones(2, requires_grad=True)
    (first,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
    with pytest.raises(MissingRuleError, match="Add x to the parameters of backward_cpu"):
        (first + x).sum().backward()


def test_an_exported_program_trains():
    inputs, file = problem(), io.BytesIO()
    torch.export.save(torch.export.export(Module(InKernel.apply), inputs), file)
    file.seek(0)
    assert_close(gradients(torch.export.load(file).module(), inputs), gradients(plain, inputs))


def test_check():
    check(Broadcasting, backend="aot_eager", skip=["values", "sizes"])

    class Untransposed(InKernel):
        def backward_cpu(self, grad, result, residuals):
            return both_gradients(residuals.solve(grad), result)

    with pytest.raises(AssertionError, match="backward"):
        check(Untransposed, only=["backward"])


def test_wrong_declarations():
    with pytest.raises(DefinitionError, match=r"Write Opaque\[.*Factors\] to keep the object"):

        class Unmarked(Op):
            def forward(self, x: Tensor) -> WithResiduals[Tensor, Factors]: ...

    with pytest.raises(DefinitionError, match="return it as a residual"):

        class Returned(Op):
            def forward(self, x: Tensor) -> Opaque[Factors]: ...

    with pytest.raises(DefinitionError, match=r"(?s)one is Opaque.*Drop Mut"):

        class Overwrites(Base):
            def backward(self, grad, residuals: Mut[Opaque[Factors]]):
                return None

    with pytest.raises(DefinitionError, match=r"as in Opaque\[list\[T\]\]"):

        class Listed(Op, gufunc="()->()"):
            def forward(self, x: Tensor) -> WithResiduals[Tensor, list[Opaque[Factors]]]: ...

    assert declop.info(InKernel).schema.endswith("-> (Tensor, Tensor)")
