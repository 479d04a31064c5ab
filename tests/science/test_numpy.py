"""Kernels with numpy=True, against the same computations in plain PyTorch."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close

import declop
from declop import ContractError, DefinitionError, HigherOrderOp, Mut, Needs, Op, Opaque, View, WithResiduals

from ..support import every_path, past_first_calls, run_python

np = pytest.importorskip("numpy")

on_arrays = declop.kernel("cpu", numpy=True)
backward_on_arrays = declop.kernel("cpu", numpy=True, backward=True)


def returning(function, **options):
    """An op whose result is like its argument, and whose only kernel is this function of an array."""

    class Like(Op):
        def forward(self, x: Tensor) -> Tensor: ...

        def fake(self, x):
            return torch.empty_like(x)

        @declop.kernel("cpu", numpy=True, **options)
        def cpu(self, x):
            return function(x)

    return Like.apply


def address(array):
    return array.__array_interface__["data"][0]


def read_only(array):
    array.flags.writeable = False
    return array


@every_path
def test_neither_arguments_nor_fitting_results_are_copied(path):
    seen = []
    double = returning(lambda x: seen.extend(map(address, [x, y := 2 * x])) or y)
    for x in (
        torch.randn(3, 4),
        torch.randn(3, 4, requires_grad=True),
        torch.randn(4, 3).T,
        torch.randn(3, 8)[:, 1::2],
    ):
        with path():
            result = double(x)
        assert seen[-2:] == [x.data_ptr(), result.data_ptr()]
        assert_close(result, 2 * x)


RESULTS = {
    "float64": lambda x: 2 * x.astype(np.float64),
    "long double": lambda x: 2 * x.astype(np.longdouble),
    "big-endian": lambda x: (2 * x).astype(">f4"),
    "Fortran order": lambda x: np.asfortranarray(2 * x),
    "C order": lambda x: np.ascontiguousarray(2 * x),
    "read-only": lambda x: read_only(2 * x),
    "negative strides": lambda x: (2 * x[::-1, ::-1]).copy()[::-1, ::-1],
    "misaligned": lambda x: np.concatenate([[0], 2 * x.ravel()], dtype=x.dtype)[1:].reshape(x.shape),
    "field of a record": lambda x: np.rec.fromarrays([2 * x, x > 0])["f0"],
    "a tensor": lambda x: 2 * torch.tensor(x),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", RESULTS)
def test_a_result_gets_the_dtype_and_layout_of_the_fake(form):
    double = returning(RESULTS[form])
    for x in (torch.randn(3, 4), torch.randn(4, 3).T, torch.randn(0, 4), torch.randn(1, 4)):
        result, expected = double(x), 2 * x
        assert_close(result, expected, check_stride=form != "a tensor")
        assert result.data_ptr() % 16 == 0
        assert_close(result.add_(1), expected + 1)


@pytest.mark.parametrize("make", [lambda x: x * 2, lambda x: float(x) * 2, lambda x: np.float64(x) * 2, lambda x: 3])
def test_scalars(make):
    seen = []
    assert_close(returning(lambda x: seen.append(x) or make(x))(torch.tensor(1.5)), torch.tensor(3.0))
    assert type(seen[0]) is np.ndarray and seen[0].shape == ()


@every_path
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1][::-1], lambda x: np.broadcast_to(x, x.shape)])
def test_a_result_never_shares_the_memory_of_an_argument(path, view):
    x = torch.ones(3)
    with path():
        assert_close(returning(view)(x).add_(1), torch.full((3,), 2.0))
    assert_close(x, torch.ones(3))


@every_path
def test_results_share_no_memory_with_each_other_or_with_a_written_argument(path):
    class Three(Op):
        def forward(self, x: Mut[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            return x + 1, x + 1, x.clone()

        @on_arrays
        def cpu(self, x):
            y = x + 1
            return y, y[:], x[:]

    x = torch.zeros(4)
    with path():
        assert len({tensor.data_ptr() for tensor in (x, *Three.apply(x))}) == 4


@every_path
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:]])
def test_a_workspace_that_the_library_reuses_is_copied(path, view):
    workspace = np.zeros(2, np.float32)

    class Square(Op, gufunc="(n)->(n)"):
        def forward(self, x: Tensor) -> Tensor: ...

        @on_arrays
        def cpu(self, x):
            return view(np.square(x, out=workspace))

        @backward_on_arrays
        def backward_cpu(self, grad, x):
            return view(np.multiply(2 * grad, x, out=workspace))

    xs = [torch.randn(2, requires_grad=True) for _ in range(4)]
    with path():
        results = [Square.apply(x) for x in xs]
        grads = [torch.autograd.grad(result.sum(), x)[0] for result, x in zip(results, xs)]
    assert_close((results, grads), ([x * x for x in xs], [2 * x for x in xs]))


def test_a_gradient_is_not_copied():
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        @backward_on_arrays
        def backward_cpu(self, grad):
            seen.append(address(found := 2 * grad))
            return (found,)

    x, seen = torch.randn(3, requires_grad=True), []
    for _ in range(4):
        assert torch.autograd.grad(Double.apply(x), x, torch.ones(3))[0].data_ptr() == seen[-1]


@every_path
def test_conjugate_and_negative_views(path):
    class Add(Op):
        def forward(self, x: Mut[Tensor], y: Tensor) -> None: ...

        @on_arrays
        def cpu(self, x, y):
            x += y

    double = returning(lambda x: 2 * x)
    for view in (lambda z: z.conj(), lambda z: z.conj().imag):
        x, y = torch.randn(2, 3, dtype=torch.complex64)
        expected = view(x) + view(y)
        with path():
            assert_close(double(view(y)), 2 * view(y))
            Add.apply(view(x), view(y))
        assert_close(view(x), expected)


@dataclass
class Weights:
    scale: Tensor
    shift: Tensor | None
    power: int


class Summary(NamedTuple):
    parts: list[tuple[Tensor, Tensor]]
    count: int
    nothing: Tensor | None


@every_path
def test_structures(path):
    kept = Weights(torch.ones(1), None, 0)

    def compute(xs, weights, extra, named):
        parts = [(x**weights.power * weights.scale + sum(extra) + named["bias"], x.argmax()) for x in xs]
        return parts, weights.shift

    class Structured(Op):
        def forward(
            self, xs: list[Tensor], weights: Weights, *extra: Tensor, context: Opaque[Weights], **named: Tensor
        ) -> Summary:
            return Summary(compute(xs, weights, extra, named)[0], len(xs), None)

        @on_arrays
        def cpu(self, xs, weights, *extra, context, **named):
            assert all(type(each) is np.ndarray for each in (*xs, weights.scale, *extra, *named.values()))
            assert context is kept and xs[0] is xs[1]
            parts, shift = compute([x.astype(np.float64) for x in xs], weights, extra, named)
            return Summary([(part, np.int32(index)) for part, index in parts], np.int64(len(xs)), shift)

    x = torch.randn(3)
    args = [x, x, torch.randn(2, 3)], Weights(torch.randn(3), None, 2), torch.randn(3), torch.randn(())
    with path():
        result = Structured.apply(*args, context=kept, bias=x)
    assert_close(result, Structured().forward(*args, context=kept, bias=x))
    assert type(result.count) is int


@every_path
@pytest.mark.parametrize("contiguous", [False, True])
def test_mut_arguments_are_written_in_place(path, contiguous):
    class Scale(Op):
        def forward(self, x: Mut[Tensor], w: Tensor) -> Mut[Tensor]:
            return x.mul_(w)

        @declop.kernel("cpu", numpy=True, contiguous=contiguous)
        def cpu(self, x, w):
            assert x.flags.c_contiguous == contiguous
            return np.multiply(x, w, out=x)

    base, w = torch.randn(3, 4, requires_grad=True), torch.randn(3, requires_grad=True)
    x = base.clone().T
    with path():
        assert Scale.apply(x, w) is x
    assert_close(x, base.T * w)
    assert_close(*(torch.autograd.grad(y.square().sum(), (base, w)) for y in (x, base.T * w)))


@pytest.mark.parametrize("write", [lambda x: x.__imul__(2), lambda x: x.sort(), lambda x: x.fill(0)])
def test_a_write_to_another_argument_is_refused(write):
    x = torch.tensor([2.0, 1.0])
    with pytest.raises(ContractError, match=r"(?s)Like.cpu .* may only read .*x.copy\(\).*Mut"):
        returning(write)(x)
    assert x.tolist() == [2.0, 1.0]


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (np.fft.fft, torch.ones(2), r"(?s)in torch.complex\d+, .* is torch.float32, so its imaginary.*real part"),
        (np.sqrt, torch.arange(3), r"(?s)in torch.float64, .* is torch.int64, so its fractional.*Pass floating"),
        (np.sum, torch.ones(2), r"with the shape \[\], but by the op's fake that is \[2\]"),
        (lambda x: x.astype(object), torch.ones(2), "an array of dtype object as result"),
        (np.ma.log, -torch.ones(2), r"(?s)masked elements as result.*filled"),
        (lambda x: x.tolist(), torch.ones(2), "did not return what Like.forward declares"),
    ],
)
def test_a_result_that_cannot_be_converted_is_refused(function, x, message):
    with pytest.raises(ContractError, match=message):
        returning(function)(x)


@every_path
def test_a_dtype_that_numpy_lacks_passes_the_kernel_over(path):
    class Which(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        @on_arrays
        def cpu(self, x):
            return 3 * x

        @backward_on_arrays
        def backward_cpu(self, grad, x):
            return 3 * grad

    for dtype, factor in [(torch.float16, 3), (torch.bfloat16, 2)] * 3:
        x = torch.ones((), dtype=dtype, requires_grad=True)
        with path():
            result = Which.apply(x)
            assert (result.item(), torch.autograd.grad(result, x)[0].item()) == (factor, factor)
    reason = "it takes NumPy arrays, but x is bfloat16, which NumPy lacks"
    assert reason in str(declop.explain(Which, x))
    with path(), pytest.raises(declop.MissingRuleError, match=reason):
        returning(np.sin)(x)


@pytest.mark.parametrize("fills", [False, True])
def test_a_result_and_a_residual_in_a_dtype_that_numpy_lacks(fills):
    class Narrow(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x.square(), (2 * x).bfloat16())

        if fills:

            @on_arrays
            def cpu(self, x, *, out):
                np.square(x, out=out.result)
                np.multiply(2, x, out=out.residuals)

        else:

            @on_arrays
            def cpu(self, x):
                return WithResiduals(x * x, 2 * x)

        @backward_on_arrays
        def backward_cpu(self, grad, residuals):
            return grad * residuals

    x = torch.randn(5, requires_grad=True)
    result = Narrow.apply(x)
    assert_close(result, x * x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], (2 * x).bfloat16().float())


def test_out_is_the_callers_buffer():
    class Sine(Op, gufunc="()->()"):
        def forward(self, x: Tensor) -> Tensor: ...

        @on_arrays
        def cpu(self, x, *, out):
            seen.append(address(out))
            return np.sin(x, out=out)

    x, buffer, seen = torch.randn(4), torch.empty(4), []
    assert_close(Sine.apply(x), x.sin())
    assert declop.into(buffer, Sine())(x) is buffer and seen[1] == buffer.data_ptr()
    assert_close(buffer, x.sin())


def test_a_size_that_depends_on_data():
    class Unique(Op):
        def forward(self, x: Tensor) -> Tensor: ...

        def fake(self, x):
            return x.new_empty(declop.dynamic_size())

        @on_arrays
        def cpu(self, x):
            return np.unique(x.astype(np.float64))

    for size in range(1, 9):
        for x in (torch.ones(size), torch.randn(size)):
            assert_close(Unique.apply(x), x.unique())


def test_an_op_with_no_fake_gives_what_numpy_does():
    class Bare(Op):
        def forward(self, x: Tensor) -> Tensor: ...

        @on_arrays
        def cpu(self, x):
            return x.astype(np.float64)[::-1]

    x = torch.randn(3)
    for _ in range(3):
        assert_close(Bare.apply(x), x.flip(0).double())


def test_a_forward_that_cannot_show_its_dtypes_needs_a_fake():
    class Branches(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1 if x.sum() > 0 else x - 1

        @on_arrays
        def cpu(self, x):
            return x + np.sign(x.sum(dtype=np.float64))

    with pytest.raises(declop.MissingRuleError, match=r"(?s)Write a `fake`.*cpu has numpy=True"):
        Branches.apply(torch.ones(2))
    with pytest.raises(DefinitionError, match=r"would repeat the effects.\nWrite `fake`"):

        class Logs(Branches, effects=True):
            pass


class Gate(Op, namespace="test_numpy", gufunc="(n),(n)->(n),(n)"):
    def forward(self, x: Tensor, w: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(gate(x, w), (x * w).cos())

    @on_arrays
    def cpu(self, x, w):
        product = x.astype(np.result_type(x, np.float64)) * w
        return WithResiduals(np.asfortranarray(np.sin(product)), np.cos(product))

    @backward_on_arrays
    def backward_cpu(self, grad: Mut[np.ndarray], x, w, residuals, needs):
        grad *= residuals.conj()
        wide = grad.astype(np.result_type(grad, np.float64))
        return {"x": (wide * w.conj())[::-1].copy()[::-1] if needs.x else None, "w": read_only(wide * x.conj())}


def gate(x, w):
    return (x * w).sin()


def trained(function):
    def step(x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        result, grad = function(x, w), torch.ones_like(x)
        return result, torch.autograd.grad(result, (x, w), grad), grad

    return step


def loss_of(function):
    return lambda x, w: function(x, w).abs().square().sum()


USES = {
    "backward": trained,
    "compiled": lambda f: trained(torch.compile(f, backend="aot_eager", fullgraph=True)),
    "per-sample gradients": lambda f: func.vmap(func.grad(loss_of(f), (0, 1)), (0, None)),
    "second order": lambda f: func.grad(loss_of(func.grad(loss_of(f)))),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_backward_kernel(use, dtype):
    x, w = torch.randn(2, 3, dtype=dtype), torch.randn(3, dtype=dtype)
    ours, expected = USES[use](Gate.apply), USES[use](gate)(x, w)
    assert_close(ours(x, w), expected)
    with past_first_calls():
        assert_close(ours(x, w), expected)


def test_check_passes():
    report = declop.testing.check(Gate, torch.randn(2, 3), torch.randn(3), skip=["values", "sizes", "export"])
    assert {"kernels", "fake", "backward", "vmap"} <= set(report.passed)


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_backward_kernel_that_is_added_later(contiguous):
    class Total(Op):
        def forward(self, xs: list[Tensor], bias: Tensor) -> Tensor:
            return sum(xs) + bias

    @declop.kernel("cpu", of=Total, backward=True, numpy=True, contiguous=contiguous)
    def total_backward(op, grad, xs):
        runs.append(grad.flags.c_contiguous)
        return [grad for _ in xs], float(grad.sum())

    runs = []
    for _ in range(4):
        inputs = [torch.randn(shape, requires_grad=True) for shape in (3, 3, ())]
        grad = torch.randn(6)[::2]
        found = torch.autograd.grad(Total.apply(inputs[:2], inputs[2]), inputs, grad)
        assert_close(found, (grad, grad, grad.sum()))
    assert runs == [contiguous for _ in range(4)]


def test_a_sparse_gradient_and_a_complex_one():
    class Table(Op):
        is_wrong: bool = False

        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        @backward_on_arrays
        def backward_cpu(self, grad):
            return 2j * grad if self.is_wrong else 2 * grad

    x = torch.randn(3, 2, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor([1]), Table.apply(x), sparse=True).sum().backward()
    assert x.grad.tolist() == [[0, 0], [2, 2], [0, 0]]
    with pytest.raises(ContractError, match="a complex gradient for x, which is real"):
        Table(is_wrong=True)(x).sum().backward()


def test_wrong_declarations():
    for target in ("cuda", "SparseCPU", "CompositeExplicitAutograd"):
        with pytest.raises(DefinitionError, match=r"(?s)numpy=True is for the target 'cpu'.*x.cpu\(\)"):
            declop.kernel(target, numpy=True)
    with pytest.raises(DefinitionError, match="numpy= must be True or False"):
        declop.kernel("cpu", numpy=1)
    with pytest.raises(DefinitionError, match=r"(?s)Viewing.cpu .* returns a View.*Remove numpy=True"):

        class Viewing(Op):
            def forward(self, x: Tensor) -> View[Tensor]:
                return x

            @on_arrays
            def cpu(self, x):
                return x

    with pytest.raises(DefinitionError, match=r"(?s)Calling.cpu .* higher-order op.*Remove numpy=True"):

        class Calling(HigherOrderOp):
            def forward(self, fn, x: Tensor) -> Tensor:
                return fn(x)

            @on_arrays
            def cpu(self, fn, x):
                return fn(x)


WITHOUT_NUMPY = """
    import sys

    sys.modules["numpy"] = None  # so that importing it fails

    import torch
    from torch import Tensor

    import declop


    class Square(declop.Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        @declop.kernel("cpu", numpy=True)
        def cpu(self, x):
            raise AssertionError

        @declop.kernel("cpu", numpy=True, backward=True)
        def backward_cpu(self, grad, x):
            raise AssertionError


    x = torch.tensor(3.0, requires_grad=True)
    print([torch.autograd.grad(Square.apply(x), x)[0].item() for _ in range(4)])
    print(declop.explain(Square, x))
"""


def test_numpy_is_optional():
    printed = run_python(source=WITHOUT_NUMPY).stdout
    assert "[6.0, 6.0, 6.0, 6.0]" in printed and "it requires numpy, which is not installed" in printed
