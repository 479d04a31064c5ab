"""`gufunc=`: its errors, the fake and the `vmap` that it gives, and how often kernels run."""

import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, func
from torch._subclasses import FakeTensorMode

from declop import (
    ArgumentError,
    ContractError,
    DefinitionError,
    MissingRuleError,
    Mut,
    Needs,
    Op,
    Scratch,
    View,
    WithResiduals,
)

from ..support import Module, Passing, every_path

CALLS = []


@pytest.fixture(autouse=True)
def counting():
    CALLS.clear()


def arrays(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def tensor(array):
    return torch.from_numpy(np.array(array))


class MatVec(Op, namespace="batching", gufunc="(m,n),(n)->(m)"):
    def forward(self, a: Tensor, x: Tensor) -> Tensor: ...

    def cpu(self, a, x):
        CALLS.append("cpu")
        a, x = arrays(a, x)
        return tensor(np.sin((a * x[..., None, :]).sum(-1)))

    def backward_cpu(self, grad, a, x):
        CALLS.append("backward_cpu")
        grad, a, x = arrays(grad, a, x)
        inner = (grad * np.cos((a * x[..., None, :]).sum(-1)))[..., None]
        return tensor(inner * x[..., None, :]), tensor((inner * a).sum(-2))


def mat_vec(a, x):
    return (a * x[..., None, :]).sum(-1).sin()


def inputs(*shapes, requires_grad=False):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=requires_grad) for shape in shapes]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (3, "must be a signature such as"),
        ("(n),(n)", 'must have one "->"'),
        ("(n)(n)->(n)", "where it needs parentheses"),
        ("n,n->n", "where it needs parentheses"),
        ("(...,n),(n)->(n)", "leading dimensions are implied"),
        ("(n?),(n)->(n)", "optional dimension"),
        ("(n+1),(n)->(n)", "neither a name nor a size"),
        ("(n,),(n)->(n)", "neither a name nor a size"),
        ("(n),(n),()->(n)", "has 3 entries before the arrow, but forward takes 2 tensors (x, y)"),
        ("(n),(n)->(n),()", "has 2 entries after the arrow, but forward returns 1 tensor (result)"),
    ],
)
def test_a_malformed_signature_is_refused(text, message):
    with pytest.raises(DefinitionError, match=re.escape(message)):

        class Bad(Op, gufunc=text):
            def forward(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
                return x * y * scale

    assert not hasattr(torch.ops.tests, "bad")


@pytest.mark.parametrize(
    ("argument", "result", "text", "message"),
    [
        (list[Tensor], Tensor, "(n)->(n)", "cannot describe x, which holds any number"),
        (Tensor, list[Tensor], "(n)->(n)", "cannot describe result, which holds any number"),
        (Tensor, tuple[Tensor, int], "(n)->(n)", "which is no tensor"),
        (int, Tensor, "->(3)", "nothing to broadcast"),
        (Mut[Tensor], Mut[Tensor], "(n)->()", "which is the same tensor"),
    ],
)
def test_a_signature_must_fit_the_types(argument, result, text, message):
    with pytest.raises(DefinitionError, match=message):

        class Bad(Op, gufunc=text):
            def forward(self, x: argument) -> result:
                return x


MISFITS = [
    ([(3,), (3,)], r"a has the shape \(3,\), which does not fit \(m,n\).*too few dimensions"),
    ([(2, 3), (1,)], r"x has the shape \(1,\).*n is 3 in a, but is 1 here"),
    ([(4, 2, 3), (5, 3)], r"x has the shape \(5, 3\).*\(5,\) do not broadcast with \(4,\), from a"),
]


@every_path
@pytest.mark.parametrize("requires_grad", [False, True])
def test_core_dimensions_are_checked_on_every_call(path, requires_grad):
    with path():
        for call in (MatVec.apply, torch.ops.batching.mat_vec.default):
            for _ in range(3):
                call(*inputs((2, 3), (3,), requires_grad=requires_grad))
            for shapes, message in MISFITS:
                with pytest.raises(ArgumentError, match=message):
                    call(*inputs(*shapes, requires_grad=requires_grad))


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta"), Passing, torch.inference_mode])
def test_core_dimensions_are_checked_under_modes(context):
    for shapes, message in MISFITS:
        with context(), pytest.raises(ArgumentError, match=message):
            MatVec.apply(*inputs(*shapes))


def test_the_batch_is_no_core_dimension():
    with pytest.raises(ArgumentError, match="too few dimensions"):
        func.vmap(MatVec.apply)(*inputs((3, 3), (3, 3)))


@every_path
def test_fixed_sizes_records_keywords_and_optional_tensors(path):
    class Pair(NamedTuple):
        u: Tensor
        v: Tensor

    class Cross(Op, gufunc="(3),(3),()->(3),()", recompute=False):
        def forward(self, pair: Pair, *, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
            u, v = torch.broadcast_tensors(pair.u if scale is None else pair.u * scale[..., None], pair.v)
            return torch.linalg.cross(u, v), (u * v).sum(-1)

    u, v, scale = inputs((4, 3), (3,), (5,))
    with path():
        assert Cross.apply(Pair(u, v))[1].shape == (4,)
        crossed, dot = func.vmap(lambda scale: Cross.apply(Pair(u, v), scale=scale))(scale)
        torch.testing.assert_close(dot, scale[:, None] * (u @ v))
        torch.testing.assert_close(crossed, scale[:, None, None] * torch.linalg.cross(u, v[None]))
        with pytest.raises(ArgumentError, match=r"pair_v has the shape \(2,\).*fixed at 3"):
            Cross.apply(Pair(u, v[:2]))
        with pytest.raises(ArgumentError, match=r"scale has the shape \(5,\)"):
            Cross.apply(Pair(u.requires_grad_(), v), scale=scale)


def test_the_fake_broadcasts_and_promotes():
    with FakeTensorMode():
        result = MatVec.apply(torch.empty(5, 1, 2, 3), torch.empty(4, 3, dtype=torch.float64))
    assert (result.shape, result.dtype, CALLS) == ((5, 4, 2), torch.float64, [])


def test_one_graph_serves_all_sizes():
    class Largest(Op, gufunc="(n)->()"):
        """Its loop would fix a size if it were traced on symbolic ones, and its dtype is not the promoted one."""

        def forward(self, x: Tensor) -> Tensor:
            return torch.stack([row.argmax() for row in x.reshape(-1, x.shape[-1])]).reshape(x.shape[:-1])

    def model(a, x):
        result = MatVec.apply(a, x)
        return result, Largest.apply(result)

    batch, n = torch.export.Dim("batch"), torch.export.Dim("n")
    program = torch.export.export(
        Module(model), tuple(inputs((2, 3), (5, 3))), dynamic_shapes={"args": ({1: n}, {0: batch, 1: n})}
    )
    assert [node.meta["val"].dtype for node in program.graph.output_node().args[0]] == [torch.float64, torch.int64]
    a, x = inputs((2, 6), (7, 6))
    torch.testing.assert_close(program.module()(a, x), (mat_vec(a, x), mat_vec(a, x).argmax(-1)))


def test_it_trains_compiled_under_vmap():
    def loss(function, a, x):
        return func.vmap(function, (None, 0))(a, x).pow(2).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    tensors = inputs((2, 3), (5, 3), requires_grad=True)
    found = torch.autograd.grad(compiled(MatVec.apply, *tensors), tensors)
    torch.testing.assert_close(found, torch.autograd.grad(loss(mat_vec, *tensors), tensors))
    assert CALLS == ["cpu", "backward_cpu"]


def test_a_size_that_no_argument_has_needs_a_fake():
    class Head(Op, gufunc="(n)->(k)"):
        def forward(self, x: Tensor) -> Tensor:
            CALLS.append(x.shape)
            return tensor(x.numpy()[..., :2])

    class Traceable(Head):
        def fake(self, x):
            return x.new_empty((*x.shape[:-1], 2))

    assert func.vmap(Head.apply)(torch.ones(5, 3)).shape == (5, 2) and CALLS == [(5, 3)]
    with pytest.raises(MissingRuleError, match="gives result a dimension that no argument has"):
        Head.apply(torch.ones(3, device="meta"))
    assert Traceable.apply(torch.ones(3, device="meta")).shape == (2,)


MAPS = {
    "both": (lambda f: func.vmap(f), [(5, 2, 3), (5, 3)]),
    "shared matrix": (lambda f: func.vmap(f, (None, 1)), [(2, 3), (3, 5)]),
    "a shared argument of higher rank": (lambda f: func.vmap(f, (None, 0)), [(5, 1, 2, 3), (5, 5, 3)]),
    "a batched argument of lower rank": (lambda f: func.vmap(f, (0, None)), [(5, 2, 3), (5, 3)]),
    "nested": (lambda f: func.vmap(func.vmap(f, (0, None)), (None, 0)), [(4, 2, 3), (5, 6, 3)]),
    "empty": (lambda f: func.vmap(f, (None, 0)), [(2, 3), (0, 3)]),
}


def squares(function):
    return lambda *tensors: function(*tensors).pow(2).sum()


USES = {
    "vmap, then backward": lambda mapped, f, ts: torch.autograd.grad(squares(mapped(f))(*ts), ts),
    "grad of vmap": lambda mapped, f, ts: func.grad(squares(mapped(f)), (0, 1))(*ts),
    "per-sample gradients": lambda mapped, f, ts: mapped(func.grad(squares(f), (0, 1)))(*ts),
    "per-sample gradients of one argument": lambda mapped, f, ts: mapped(func.grad(squares(f), 1))(*ts),
    "per-sample Jacobians": lambda mapped, f, ts: mapped(func.jacrev(f, (0, 1)))(*ts),
}


@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("use", USES)
def test_each_kernel_runs_once(how, use):
    mapped, shapes = MAPS[how]
    tensors = inputs(*shapes, requires_grad=use == "vmap, then backward")
    torch.testing.assert_close(USES[use](mapped, MatVec.apply, tensors), USES[use](mapped, mat_vec, tensors))
    assert CALLS == ["cpu", "backward_cpu"]


def test_a_jacobian_takes_one_run_of_the_backward_kernel():
    tensors = tuple(inputs((4, 2, 3), (3,)))
    expected = func.jacrev(mat_vec, (0, 1))(*tensors)
    torch.testing.assert_close(func.jacrev(MatVec.apply, (0, 1))(*tensors), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(MatVec.apply, tensors, vectorize=True), expected)
    assert CALLS == ["cpu", "backward_cpu", "cpu", "backward_cpu"]


@pytest.mark.parametrize("text", ["(n),(n)->(n),()", "(n),(n)->(n)"], ids=["listed", "left out"])
def test_residuals(text):
    class Norm(Op, gufunc=text):
        def forward(self, x: Tensor, weight: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor | None]:
            CALLS.append("forward")
            norm = tensor(np.linalg.norm(*arrays(x), axis=-1))
            return WithResiduals(x / norm[..., None] * weight, norm if needs.x or needs.weight else None)

        def backward_cpu(self, grad, x, weight, residuals):
            CALLS.append("backward_cpu")
            grad, x, weight, norm = arrays(grad, x, weight, residuals[..., None])
            unit, scaled = x / norm, grad * weight
            return tensor((scaled - unit * (scaled * unit).sum(-1, keepdims=True)) / norm), tensor(grad * unit)

    def plain(x, weight):
        return x / x.norm(dim=-1, keepdim=True) * weight

    for dims, shapes in [((0, None), [(3, 3), (3,)]), ((None, 0), [(3,), (3, 3)]), ((0, None), [(3, 3), (3, 3)])]:
        for use in USES.values():
            tensors, mapped = inputs(*shapes, requires_grad=True), lambda f, dims=dims: func.vmap(f, dims)
            CALLS.clear()
            torch.testing.assert_close(use(mapped, Norm.apply, tensors), use(mapped, plain, tensors))
            assert CALLS == ["forward", "backward_cpu"]


def test_writes():
    class Accumulate(Op, gufunc="(n),()->(n)"):
        def forward(self, total: Mut[Tensor], scale: Tensor) -> Mut[Tensor]:
            CALLS.append("forward")
            arrays(total)[0][...] *= arrays(scale)[0][..., None]
            return total

        def backward_cpu(self, grad, total, scale):
            CALLS.append("backward_cpu")
            return tensor(arrays(grad * scale[..., None])[0]), (grad * total).sum(-1)

    x, scale = inputs((5, 4, 3), (5,))
    total = x.clone()
    func.vmap(Accumulate.apply)(total, scale)
    torch.testing.assert_close(total, x * scale[:, None, None])

    def per_sample(function):
        return func.vmap(func.grad(squares(function), (0, 1)), (0, None))(x, scale[0])

    torch.testing.assert_close(per_sample(lambda x, s: Accumulate.apply(x.clone(), s)), per_sample(torch.mul))
    assert CALLS == ["forward", "forward", "backward_cpu"]
    with pytest.raises(ArgumentError, match=r"total has the shape \(3,\).*it is written to"):
        Accumulate.apply(x[0, 0], scale)
    with pytest.raises(ContractError, match="writes to total, which is not batched"):
        func.vmap(Accumulate.apply, (None, 0))(x[0], scale)


def test_a_workspace_has_no_entry_and_serves_one_sample():
    class Twice(Op, gufunc="(n)->(n)"):
        def forward(self, workspace: Scratch[Tensor], x: Tensor) -> Tensor:
            arrays(workspace)[0][:] = arrays(x)[0].reshape(-1)
            return (2 * workspace).reshape(x.shape).to(x.dtype)

    x, workspace = torch.rand(5, 3), torch.empty(3, dtype=torch.float64)
    torch.testing.assert_close(func.vmap(Twice.apply, (None, 0))(workspace, x), 2 * x)
    assert Twice.apply(workspace.to("meta"), x[0].to("meta")).dtype is torch.float32


def test_a_kernel_that_fills_out_needs_no_fake():
    class Dot(Op, gufunc="(n),(n)->()"):
        def forward(self, x: Tensor, y: Tensor) -> Tensor: ...

        def cpu(self, x, y, *, out):
            np.sum(np.multiply(*arrays(x, y)), -1, out=out.numpy())

    x, y = inputs((5, 3), (4, 3))
    torch.testing.assert_close(func.vmap(Dot.apply, (0, None))(x, y), x @ y.T)
    with pytest.raises(ArgumentError, match="n is 3 in x"):
        Dot.apply(x, y.T)


def test_a_view_is_not_copied():
    class Reverse(Op, gufunc="()->()", surrogate=True):
        def forward(self, x: Tensor) -> View[Tensor]:
            return x

        def backward(self, grad):
            return -grad

    (x,) = inputs((5, 3), requires_grad=True)
    result = func.vmap(Reverse.apply)(x)
    assert result.data_ptr() == x.data_ptr()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], -torch.ones_like(x))


def test_each_sample_gets_its_own_draw():
    class Noise(Op, gufunc="(n),()->(n)", random=True):
        def forward(self, x: Tensor, shift: Tensor) -> Tensor:
            CALLS.append("forward")
            return tensor(torch.rand_like(x).numpy()) + shift[..., None]

    x, shifts = torch.zeros(4), torch.zeros(3)
    for function in (lambda shift: Noise.apply(x, shift), lambda _: Noise.apply(x, x[0])):
        CALLS.clear()
        assert len(func.vmap(function, randomness="different")(shifts).unique()) == 12 and len(CALLS) == 1
        assert len(func.vmap(function, randomness="same")(shifts).unique()) == 4
        with pytest.raises(ContractError, match="randomness='error'"):
            func.vmap(function)(shifts)


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_batch_has_the_dtype_of_its_samples(dims, shape):
    class Times(Op, gufunc="(),()->()"):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * y

    samples = torch.ones(shape), torch.tensor(2.0, dtype=torch.float64)
    batch = [t if dim is None else torch.stack([t, t]) for t, dim in zip(samples, dims)]
    torch.testing.assert_close(func.vmap(Times.apply, dims)(*batch), torch.stack([torch.mul(*samples)] * 2))


def test_a_written_vmap_comes_first():
    class Written(MatVec):
        def vmap(self, dims, a, x):
            CALLS.append("vmap")
            return self(a, x)

    func.vmap(func.grad(squares(Written.apply)))(*inputs((5, 2, 3), (5, 3)))
    assert CALLS == ["vmap", "cpu", "backward_cpu"]


def test_a_backward_kernel_that_takes_saved_values_runs_for_each_sample():
    class Square(Op, gufunc="()->()"):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def save(self, x) -> Tensor:
            return torch.stack([x, x])

        def backward_cpu(self, grad, saved):
            return grad * saved.sum(0)

    (x,) = inputs((2,))
    torch.testing.assert_close(func.vmap(func.grad(Square.apply))(x), 2 * x)


def test_a_broken_promise_is_an_error():
    class Total(Op, gufunc="(n)->()"):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum()

    class Scale(Op, gufunc="(n),(n)->(n)"):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        def backward_cpu(self, grad, x, weight):
            return grad * weight, (grad * x).reshape(-1, x.shape[-1]).sum(0)

    with pytest.raises(ContractError, match=r"returned result with the shape \[\], but .* promises \[5\]"):
        func.vmap(Total.apply)(torch.ones(5, 3))
    with pytest.raises(ContractError, match=r"(?s)gradient of shape \(3,\) for weight.*gufunc= promises"):
        func.vmap(func.grad(squares(Scale.apply), 1), (0, None))(*inputs((5, 3), (3,)))
