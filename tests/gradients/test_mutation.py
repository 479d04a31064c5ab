"""`Mut` arguments under autograd."""

import pytest
import torch
from torch import Tensor, func

from declop import ContractError, MissingRuleError, Mut, NoGrad, Op, WithResiduals

from . import uses
from .tools import compiled, eager_and_compiled, gradient, numbers, second


class Base(Op, namespace="gradient_mutation"):
    pass


class Double(Base):
    def forward(self, x: Mut[Tensor]) -> None:
        x.mul_(2)

    def cpu(self, x):
        x.numpy()[...] *= 2


class AddTo(Base):
    def forward(self, x: Tensor, total: Mut[Tensor]) -> WithResiduals[tuple[Tensor, Mut[Tensor]], Tensor]:
        total.add_(x)
        return WithResiduals((total.sin(), total), total.cos())

    def backward_cpu(self, grad, residuals):
        return (grad[0] * residuals + grad[1],) * 2


class Exponentiate(Base):
    def forward(self, xs: Mut[list[Tensor]], steps: Mut[Tensor]) -> Tensor:
        steps.add_(1)
        return sum(x.exp_().sum() for x in xs)

    def backward(self, grad, new_xs, grad_xs):
        return {"xs": [(grad + own) * new for own, new in zip(grad_xs, new_xs)]}


def doubled(x, part=slice(None)):
    y = x.clone()
    Double.apply(y[part] if part != slice(None) else y)
    return y


@eager_and_compiled
def test_a_write_is_differentiated(run):
    assert gradient(run(doubled), numbers()).tolist() == [2, 2, 2]
    assert gradient(run(lambda x: doubled(x, slice(0, 3, 2))), numbers()).tolist() == [2, 1, 2]


@eager_and_compiled
def test_the_caller_sees_a_write_and_its_gradient(run):
    x = numbers()
    y = x.clone()
    run(lambda y: Double.apply(y))(y)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([2, 4, 6], [2, 2, 2])


def chained(add_to):
    def f(x, w):
        total = x * w
        first, same = add_to(x, total)
        last, _ = add_to(first * w, same)
        return last * total

    return f


def in_a_list(exponentiate):
    def f(x, w):
        both = torch.stack([x * w, x + w])
        total = exponentiate([both[0], both[1, :2]], torch.zeros_like(x, dtype=torch.int64))
        return both.sum(0) * total.log()

    return f


PAIRS = {
    "returned": (chained(lambda x, t: AddTo.apply(x, t)), chained(lambda x, t: (t.add_(x).clone().sin(), t))),
    "list": (
        in_a_list(lambda xs, n: Exponentiate.apply(xs, n)),
        in_a_list(lambda xs, n: sum(x.copy_(x.exp()).sum() for x in xs)),
    ),
}


@pytest.mark.parametrize("use", [uses.backward, uses.checkpoint, uses.jacrev, uses.jvp, uses.backward_of_vmap])
@pytest.mark.parametrize("pair", PAIRS)
def test_writes_beside_other_results(pair, use):
    x, w = torch.rand(2, 3, dtype=torch.float64)
    torch.testing.assert_close(*(use(f, x, w) for f in PAIRS[pair]))


@pytest.mark.parametrize("pair", PAIRS)
def test_writes_beside_other_results_compile(pair):
    (f, plain), (x, w) = PAIRS[pair], torch.rand(2, 3, dtype=torch.float64)
    f = torch.compile(f, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(uses.backward(f, x, w), uses.backward(plain, x, w))


def test_new_values_have_higher_derivatives():
    assert torch.autograd.gradgradcheck(PAIRS["list"][0], uses.leaves(*torch.rand(2, 3, dtype=torch.float64)))


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_write_through_numpy_is_counted(is_tracked):
    w, x = numbers(), numbers(is_tracked).clone()
    product = (w * x).sum()
    Double.apply(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_leaf_is_written_only_without_gradients():
    x = numbers()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        Double.apply(x)
    with torch.no_grad():
        Double.apply(x)
    assert x.tolist() == [2, 4, 6]


def test_overlap_is_refused_and_interleaving_is_not():
    y = torch.rand(4, requires_grad=True).clone()
    for x, total in [(y, y), (y[:3], y[1:])]:
        with pytest.raises(ContractError, match="x and total overlap"):
            AddTo.apply(x, total)
    assert gradient(lambda y: AddTo.apply(y[::2], y[1::2])[1], y).tolist() == [0, 1, 0, 1]


def test_a_captured_tensor_is_not_written_under_a_transform():
    total = numbers(False)
    with pytest.raises(RuntimeError, match="captured"):
        func.grad(lambda x: AddTo.apply(x, total)[0].sum())(numbers(False))
    assert total.tolist() == [1, 2, 3]


def through_numpy(x):
    x.detach().numpy()[...] *= 2


def half_through_numpy(x):
    through_numpy(x.add_(1))


@pytest.mark.parametrize("use", [uses.backward, uses.grad, uses.jvp, uses.dual_tensors])
@pytest.mark.parametrize(
    "write", [through_numpy, half_through_numpy, lambda x: x.data.mul_(2), lambda x: x.detach().mul_(2)]
)
@pytest.mark.parametrize("random", [False, True])
def test_a_write_that_autograd_cannot_see_raises(write, use, random):
    class Hidden(Op, random=random):
        def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
            write(x)
            return x

    with pytest.raises(MissingRuleError):
        use(lambda x, w: Hidden.apply(x * w), numbers(False), numbers(False))


@eager_and_compiled
def test_a_gradient_that_backward_does_not_take_raises(run):
    class Forgets(Op):
        def forward(self, x: Mut[Tensor]) -> Tensor:
            return x.mul_(2).clone()

        def backward(self, grad):
            return 2 * grad

    def f(x):
        y = x.clone()
        return Forgets.apply(y), y

    assert gradient(lambda x: run(f)(x)[0], numbers()).tolist() == [2, 2, 2]
    with pytest.raises(MissingRuleError, match="Add the parameter grad_x"):
        gradient(lambda x: run(f)(x)[1], numbers())


@eager_and_compiled
def test_a_no_grad_buffer_is_written_once_and_stays_out_of_the_graph(run):
    class Tracks(Op):
        def forward(self, x: Tensor, mean: Mut[NoGrad[Tensor]]) -> Tensor:
            y = x * x * mean.clone()
            mean.add_(x)
            return y

    mean = numbers(False)
    assert gradient(run(lambda x: Tracks.apply(x, mean)), numbers()).tolist() == [2, 8, 18]
    assert (mean.tolist(), mean.requires_grad) == ([2, 4, 6], False)


def test_a_new_value_does_not_stand_in_for_the_old_one():
    class Tracks(Op):
        def forward(self, x: Tensor, count: Mut[NoGrad[Tensor]]) -> Tensor:
            return x * x * count.add_(1)

        def backward_cpu(self, grad, x, new_count):
            return grad * 2 * x * new_count

    with pytest.raises(MissingRuleError, match="Add count"):
        second(lambda x: Tracks.apply(x, torch.ones(3)), numbers())


def test_a_write_through_a_lazy_conjugate():
    class Turn(Op):
        def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
            return x.mul_(1j)

    def f(x):
        y = x.clone()
        Turn.apply(y.conj())
        return y

    x = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    torch.testing.assert_close(f(x), x * -1j)
    assert torch.autograd.gradcheck(f, x, check_forward_ad=True)


def test_unknown_writes_leave_parameters_alone():
    class Anything(Op, mutates="unknown"):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return x.mul_(2) * w

    def f(op):
        return lambda x, w: (lambda y: op(y, w) + y)(x.clone())

    x, w = torch.rand(2, 3)
    torch.testing.assert_close(uses.backward(f(Anything.apply), x, w), uses.backward(f(Anything().forward), x, w))


def test_functionalize_leaves_no_write_to_an_argument():
    from torch.fx.experimental.proxy_tensor import make_fx

    def f(x):
        y = x.clone()
        view = y[1:]
        Double.apply(view)
        return y, view

    graph = make_fx(func.functionalize(f))(numbers(False))
    assert [part.tolist() for part in graph(numbers(False))] == [[1, 4, 6], [4, 6]]
    assert "slice_scatter" in graph.code
    x = numbers(False)
    func.functionalize(Double.apply)(x)
    assert x.tolist() == [2, 4, 6]


class Counts(Base):
    def forward(self, x: Tensor, count: Mut[NoGrad[Tensor]]) -> Tensor:
        return x * count.add_(1)

    def backward(self, grad, new_count):
        return grad * new_count


@pytest.mark.parametrize("use", [uses.backward, uses.grad, uses.per_sample])
def test_a_second_write_to_a_saved_buffer_raises(use):
    def f(x, w, calls):
        count = torch.ones_like(x)
        return w * sum(Counts.apply(x, count) for _ in range(calls))

    x = numbers(False)
    torch.testing.assert_close(use(lambda x, w: f(x, w, 1), x, x), use(lambda x, w: 2 * x * w, x, x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        use(lambda x, w: f(x, w, 2), x, x)


@pytest.mark.parametrize("part", [lambda count: count, lambda count: count[:]])
def test_a_captured_buffer_is_not_written_under_a_transform(part):
    count = numbers(False)
    with pytest.raises(RuntimeError, match="captured"):
        func.grad(lambda x: Counts.apply(x, part(count)).sum())(numbers(False))
    assert count.tolist() == [1, 2, 3]


def test_a_buffer_is_written_under_a_compiled_transform():
    def f(x):
        count = torch.ones_like(x)
        return (Counts.apply(x, count) * count).sum()

    assert compiled(func.grad(f))(numbers(False)).tolist() == [4, 4, 4]
