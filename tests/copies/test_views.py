"""`View` results: no copy, the op's own derivative, and writes that are either right or refused."""

import io

import pytest
import torch
from torch import Tensor, func
from torch.autograd import forward_ad

import declop
from declop import ContractError, DefinitionError, Mut, NoGrad, Scratch, View, WithResiduals

from ..support import Module, past_first_calls
from ..wrappers import Boxed, Generic
from .counting import Base, allocations, every_path, large


@pytest.fixture(autouse=True)
def generated_nodes():
    with past_first_calls():
        yield


class Reverse(Base, surrogate=True):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x

    def backward(self, grad):
        return -grad


class ReverseTail(Base, surrogate=True):
    """Its kernel takes the view in NumPy, and it has a second result."""

    def forward(self, x: Tensor) -> tuple[View[Tensor], Tensor]:
        return x[1:].t(), x[0] * 2

    def cpu(self, x):
        return torch.from_numpy(x.numpy()[1:].T), x[0] * 2

    def backward(self, grad):
        return torch.cat([2 * grad[1][None], -grad[0].t()])


def plain_tail(x):
    return (2 * x.detach() - x)[1:].t(), x[0] * 2


def tail(x):
    return ReverseTail.apply(x)[0]


VIEWS = pytest.mark.parametrize("view", [Reverse.apply, tail], ids=["identity", "slice"])


def shares(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


@every_path
@VIEWS
@pytest.mark.parametrize("requires_grad", [False, True])
def test_it_is_not_copied(path, view, requires_grad):
    x = large(requires_grad)
    with allocations() as made, path():
        y = view(x)
    assert made == [] and y is not x and y._base is x and y.requires_grad == requires_grad
    if requires_grad:
        assert torch.autograd.grad(y.sum(), x)[0][1:].eq(-1).all()


@every_path
def test_an_unmarked_alias_is_still_copied(path):
    class Both(Base):
        def forward(self, x: Tensor) -> tuple[View[list[Tensor]], Tensor, NoGrad[View[Tensor]]]:
            return list(x.unbind()), x, x

    x = torch.rand(2, 3, requires_grad=True)
    with path():
        rows, copy, constant = Both.apply(x)
    assert shares(rows[1], x) and not shares(copy, x) and shares(constant, x) and not constant.requires_grad
    assert torch.autograd.grad(rows[1].sum() + copy.sum(), x)[0].tolist() == [[1] * 3, [2] * 3]
    schema = "::both(Tensor(a) x) -> (Tensor(a)[], Tensor, Tensor(a))"
    assert declop.info(Both).schema.endswith(schema)


@VIEWS
def test_a_view_of_a_conjugate_view(view):
    x = torch.rand(3, 2, dtype=torch.complex64)
    y = view(x.conj())
    assert shares(x, y) and torch.equal(y, view(x.conj().resolve_conj()))


def write_to_result(view, x):
    base = x * 1
    view(base).mul_(2)
    return base


def write_to_base(view, x):
    base = x * 1
    result = view(base)
    base.mul_(2)
    return result * 1


WRITES = pytest.mark.parametrize("write", [write_to_result, write_to_base])
RUNNERS = {
    "eager": lambda function: function,
    "compiled": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "vmap": lambda function: lambda x: func.vmap(function, in_dims=2)(x[..., None].repeat(1, 1, 2))[1],
    "functionalize": func.functionalize,
}


@WRITES
@pytest.mark.parametrize("runner", RUNNERS)
def test_writes_without_gradients_go_through(write, runner):
    x = torch.rand(3, 2)
    assert torch.equal(RUNNERS[runner](lambda x: write(tail, x))(x), write(lambda base: base[1:].t(), x))


@VIEWS
@WRITES
@pytest.mark.parametrize("runner", ["eager", "compiled", "vmap", "grad"])
def test_writes_with_gradients_are_refused(view, write, runner):
    run = RUNNERS.get(runner, lambda function: func.grad(lambda x: function(x).sum()))
    with pytest.raises(RuntimeError, match="is a view and"):
        run(lambda x: write(view, x))(torch.rand(3, 2, requires_grad=True))


@VIEWS
@WRITES
def test_functionalize_refuses_them_too(view, write):
    x = torch.rand(3, 2)
    with pytest.raises(RuntimeError, match="cannot mutate tensors with frozen storage"):
        func.grad(func.functionalize(lambda x: write(view, x).sum()))(x)
    assert torch.equal(func.grad(func.functionalize(lambda x: view(x).sum()))(x)[1:], -torch.ones(2, 2))


@VIEWS
@WRITES
@pytest.mark.parametrize("runner", ["eager", "compiled", "grad"])
@pytest.mark.parametrize("wrapper", [Boxed, Generic])
def test_writes_with_a_wrapper_subclass(view, write, runner, wrapper):
    """One kind runs `forward` on wrappers, and the other the kernel on their inner tensors."""
    x, run = torch.rand(3, 2), RUNNERS.get(runner, lambda function: func.grad(lambda x: function(x).sum()))
    if runner != "grad":
        assert torch.equal(run(lambda x: write(view, x))(wrapper(x)).inner, write(view, x))
    with pytest.raises(RuntimeError, match="is a view and"):
        run(lambda x: write(view, x))(wrapper(x).requires_grad_())


@pytest.mark.parametrize("runner", ["eager", "compiled"])
@pytest.mark.parametrize("wrapper", [Boxed, Generic])
def test_a_view_of_a_wrapper_subclass_has_the_written_derivative(runner, wrapper):
    x = wrapper(torch.rand(3, 2)).requires_grad_()
    row = RUNNERS[runner](lambda x: Reverse.apply(x)[1])(x)
    assert torch.autograd.grad(row.sum(), x)[0].inner.tolist() == [[0, 0], [-1, -1], [0, 0]]


def test_a_view_of_a_jagged_tensor():
    x = torch.nested.nested_tensor_from_jagged(torch.ones(3, 1), torch.tensor([0, 1, 3])).detach()
    assert write_to_base(Reverse.apply, x).values().eq(2).all()
    with pytest.raises(RuntimeError, match="is a view and"):
        write_to_base(Reverse.apply, x.requires_grad_())


def with_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos())))


def by_jvp(function, x):
    return func.jvp(function, (x,), (x.cos(),))


def by_compiled_jvp(function, x):
    return RUNNERS["compiled"](lambda x: by_jvp(function, x))(x)


@VIEWS
@WRITES
@pytest.mark.parametrize("run", [with_duals, by_jvp, by_compiled_jvp, lambda function, x: func.jacfwd(function)(x)])
def test_writes_with_tangents_are_refused(view, write, run):
    x = torch.rand(3, 2)
    with pytest.raises(Exception, match="written in place in forward mode"):
        run(lambda x: write(view, x), x)
    assert torch.equal(by_jvp(Reverse.apply, x)[1], -x.cos())


class Tail(Base):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x[1:].t()


def fill_base(view, x):
    cache = torch.ones(3, 2)
    window = view(cache)
    cache.mul_(x)
    return window.sin()


def fill_result(view, x):
    cache = torch.ones(3, 2)
    view(cache).mul_(x[0, 0])
    return cache.sin()


FILLS = pytest.mark.parametrize("fill", [fill_base, fill_result])


def check_filled(function, fill):
    x = torch.rand(3, 2, requires_grad=True)
    found = [(y, torch.autograd.grad(y.sum(), x)) for y in (function(x), fill(lambda base: base[1:].t(), x))]
    torch.testing.assert_close(*found)


@every_path
@FILLS
def test_a_later_write_may_bring_the_first_gradient(path, fill):
    with path():
        check_filled(lambda x: fill(Tail.apply, x), fill)


@FILLS
def test_a_later_write_may_bring_the_first_gradient_when_compiled(fill):
    check_filled(RUNNERS["compiled"](lambda x: fill(Tail.apply, x)), fill)


@FILLS
@pytest.mark.parametrize("transform", [func.jacfwd, func.hessian, lambda f: func.jacrev(func.grad(f))])
def test_a_later_write_may_bring_the_first_tangent(fill, transform):
    x, views = torch.rand(3, 2), [Tail.apply, lambda base: base[1:].t()]
    torch.testing.assert_close(*(transform(lambda x, view=view: fill(view, x).sum())(x) for view in views))


@every_path
@FILLS
@pytest.mark.parametrize("view", [Reverse.apply, tail, lambda x: Tail.apply(Reverse.apply(x))])
def test_such_a_write_does_not_bypass_a_surrogate(path, fill, view):
    with path(), pytest.raises(RuntimeError, match="created in no_grad mode"):
        fill(view, torch.rand(3, 2, requires_grad=True))


def loss(function):
    return lambda x: sum(result.sin().sum() for result in function(x * 2))


@pytest.mark.parametrize(
    "transform",
    [
        func.grad,
        func.jacfwd,
        func.hessian,
        lambda f: func.jacrev(func.grad(f)),
        lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, -x])),
        lambda f: lambda x: func.grad(lambda xs: func.vmap(f, in_dims=1)(xs).sum())(torch.stack([x, -x], 1)),
        lambda f: func.grad(func.functionalize(f)),
    ],
)
def test_torch_func(transform):
    x = torch.rand(3, 2, dtype=torch.float64)
    torch.testing.assert_close(transform(loss(ReverseTail.apply))(x), transform(loss(plain_tail))(x))


def test_torch_func_makes_no_copy():
    x = large()
    with allocations() as made:
        func.vjp(Reverse.apply, x)
    assert made == []


def test_training_when_compiled():
    def function(tail, x):
        view, other = tail(x)
        return view[0], other, tail(x * 2)[0].sin()  # The first is a further view of an input.

    x = torch.rand(3, 2, requires_grad=True)
    compiled = torch.compile(lambda x: function(ReverseTail.apply, x), backend="aot_eager", fullgraph=True)
    found = [(out, torch.autograd.grad(sum(map(torch.sum, out)), x)) for out in (compiled(x), function(plain_tail, x))]
    torch.testing.assert_close(*found)


def test_export():
    x = torch.rand(3, 2, requires_grad=True)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(lambda x: (Reverse.apply(x), tail(x))), (x,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    same, part = program.module()(x)
    assert shares(same, x) and shares(part, x) and torch.autograd.grad(same.sum(), x)[0].eq(-1).all()
    torch.testing.assert_close(program.run_decompositions().module()(x), (x, x[1:].t()))


def test_an_op_with_effects_runs_and_empty_like_stands_for_its_argument():
    calls = []

    class Noted(Base, effects=True):
        def forward(self, x: Tensor) -> View[Tensor]:
            calls.append(x.sum().item())
            return x

        def fake(self, x):
            return torch.empty_like(x)

    function = torch.compile(lambda x: write_to_result(Noted.apply, x), backend="aot_eager", fullgraph=True)
    assert function(torch.ones(2)).tolist() == [2, 2] and calls == [2]


@pytest.mark.parametrize("kernel", [torch.t, torch.clone])
def test_a_graph_refuses_another_view_than_the_fakes(kernel):
    class Wrong(Base):
        def forward(self, x: Tensor) -> View[Tensor]:
            return kernel(x)

        def fake(self, x):
            return x

    with pytest.raises(ContractError, match="a view of tensor argument 0"):
        torch.compile(lambda x: Wrong.apply(x) * 2, backend="aot_eager", fullgraph=True)(torch.rand(2, 2))


def test_check_passes():
    declop.testing.check(ReverseTail, torch.rand(3, 2), only=["fake", "vmap"])


@pytest.mark.parametrize(
    ("argument", "result", "remedy"),
    [
        (View[Tensor], Tensor, "write -> View"),
        (Tensor, View[int], "holds no tensor"),
        (Mut[Tensor], View[Mut[Tensor]], "keep only Mut"),
        (Mut[Tensor], View[Tensor], "no tensor argument that it only reads"),
        (Tensor, WithResiduals[Tensor, View[Tensor]], "Drop View"),
        (Tensor, Scratch[Tensor], "Scratch belongs on an argument"),
        (Scratch[int], Tensor, "holds no tensor"),
        (Scratch[Tensor], Mut[Tensor], "the arguments have 0"),
    ],
)
def test_a_misplaced_mark(argument, result, remedy):
    with pytest.raises(DefinitionError, match=remedy):

        class Misplaced(Base):
            def forward(self, x: argument) -> result: ...


def test_a_given_schema_must_agree():
    def define(schema, result):
        class Given(Base, schema=schema):
            def forward(self, x: Tensor) -> result:
                return x

        return Given

    with pytest.raises(DefinitionError, match="annotate that result as View"):
        define("(Tensor(a) x) -> Tensor(a)", Tensor)
    with pytest.raises(DefinitionError, match="no alias annotation"):
        define("(Tensor x) -> Tensor", View[Tensor])
    x = torch.ones(2)
    assert shares(define("(Tensor(a) x) -> Tensor(a)", View[Tensor]).apply(x), x)


def test_a_new_dimension_with_dynamic_shapes():
    class Unsqueeze(Base):
        def forward(self, x: Tensor) -> View[Tensor]:
            return x[None]

    compiled = torch.compile(lambda x: Unsqueeze.apply(x) * 2, backend="aot_eager", dynamic=True, fullgraph=True)
    for x in (torch.randn(3, 3), torch.randn(4, 4)):
        torch.testing.assert_close(compiled(x), x[None] * 2)
