"""A method sees the same world however the op is called, and its writes reach whoever reads them."""

import functools

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import declop
from declop import ContractError, DeclopWarning, Mut, NoGrad, Op, View, WithResiduals

from ..support import Passing
from .tools import every_path, grad, leaf


def correlate(a, b):
    return torch.fft.irfft(torch.fft.rfft(a) * torch.fft.rfft(b).conj())


class Correlate(Op, namespace="eager_world"):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return correlate(a, b)


@pytest.mark.parametrize(
    "use",
    [
        func.vmap,
        lambda f: lambda a, b: func.jvp(lambda a: func.vmap(f, (0, None))(a, b[0]), (a,), (b,)),
        lambda f: lambda a, b: grad(checkpoint(func.vmap(f), a.requires_grad_(), b, use_reentrant=False).sin(), a),
    ],
    ids=["vmap", "jvp of vmap", "checkpoint of vmap"],
)
def test_vmap_keeps_conjugation(use):
    a, b = torch.randn(2, 3, 4)
    assert_close(use(Correlate.apply)(a.clone(), b), use(correlate)(a.clone(), b))


@pytest.mark.parametrize("mode", [Passing, functools.partial(FlopCounterMode, display=False)])
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.vmap, func.functionalize])
def test_torch_func_works_inside_a_kernel_under_a_mode(transform, mode):
    class Inner(Op):
        def forward(self, x: Tensor) -> Tensor:
            return transform(lambda z: z.clone().mul_(2).sin())(x)

    x = torch.randn(3)
    with mode():
        found = Inner.apply(x)
    assert_close(found, Inner().forward(x))


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: grad(f(x), x),
        lambda f, x: func.grad(lambda x: f(x).sum())(x.detach()),
        lambda f, x: grad(torch.compile(lambda x: f(x * 1), backend="aot_eager", fullgraph=True)(x), x),
    ],
    ids=["eager", "func", "compiled"],
)
def test_a_kernel_that_depends_on_requires_grad_is_reported(run):
    class Square(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, 2 * x if x.requires_grad else torch.zeros_like(x))

        def backward(self, grad, residuals):
            return grad * residuals

    with pytest.warns(DeclopWarning, match=r"(?s)depending on `requires_grad`.*needs"):
        run(Square.apply, leaf())


def test_a_kernel_that_asks_but_does_not_depend_on_it_is_not_reported():
    class Careful(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x.detach() if x.requires_grad else x) * 2

        def backward(self, grad):
            return 2 * grad

    assert grad(Careful.apply(x := leaf()), x).tolist() == [2, 2, 2]


def test_a_kernel_that_reads_grad_or_an_attribute_is_reported():
    class Step(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 1 if x.grad is None else x - x.grad

    class Scaled(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * getattr(x, "scale", 1)

    x = leaf()
    x.grad, x.scale = torch.ones_like(x), 2
    with pytest.warns(DeclopWarning, match="`grad` of an argument"):
        Step.apply(x)
    with pytest.warns(DeclopWarning, match="reads the attribute scale"):
        Scaled.apply(x)


@every_path
def test_writes_to_two_views_of_one_cache(path):
    class Store(Op):
        def forward(self, keys: Mut[Tensor], values: Mut[Tensor], k: Tensor, v: Tensor) -> None:
            keys[0], values[0] = k, v

    def loss(k, v):
        cache = k.new_zeros(2, 2, 3)
        Store.apply(cache[0], cache[1], k, v)
        return cache * cache

    with path():
        assert torch.autograd.gradcheck(loss, (leaf(), leaf(4.0, 5.0, 6.0)))


@every_path
def test_a_kernel_sees_its_write_through_another_conjugate_or_negative_view(path):
    def plain(x, y):
        x.mul_(2j if x.is_complex() else 2)
        return y + 1

    class WriteThenRead(Op):
        def forward(self, x: Mut[Tensor], y: Tensor) -> Tensor:
            return plain(x, y)

    with path():
        for view in (Tensor.conj, lambda base: base.conj().imag):
            own, other = (torch.tensor([1 + 2j, 3 - 1j, 5j, 7 + 1j]) for _ in range(2))
            assert_close(WriteThenRead.apply(view(own)[1:3], view(own)[2:]), plain(view(other)[1:3], view(other)[2:]))
            assert_close(own, other)
        with pytest.raises(ContractError, match="conjugate or negative view when x and y overlap"):
            WriteThenRead.apply(own, own.conj())


@every_path
def test_a_saved_argument_may_lie_beside_a_written_one_but_not_on_it(path):
    class Step(Op):
        def forward(self, state: Mut[NoGrad[Tensor]], factor: NoGrad[Tensor], x: Tensor) -> Tensor:
            y = x * factor.clone()
            state.mul_(2)
            return y

    state, x = torch.ones(2, 3), leaf()
    with path():
        assert grad(Step.apply(state[0], state[1], x), x).tolist() == [1, 1, 1]
        with pytest.raises(ContractError, match="state and factor overlap"):
            Step.apply(state[0], state[0], x)
    assert state.tolist() == [[2, 2, 2], [1, 1, 1]]


def test_a_selective_checkpoint_that_saves_an_op_repeats_only_the_writes_that_it_lost():
    class Lift(Op):
        def forward(self, x: Mut[Tensor]) -> None:
            x.detach().numpy()[...] += 1

        def backward(self, grad_x):
            return grad_x

    class Count(Op):
        def forward(self, x: Tensor, calls: Mut[NoGrad[Tensor]]) -> Tensor:
            calls += 1
            return x * 2

        def backward(self, grad):
            return grad * 2

    def region(x):
        Lift.apply(y := Count.apply(x, calls) * 1)
        return y.square()

    x, calls, saved = leaf(3.0), torch.zeros(()), [declop.info(op).overload for op in (Lift, Count)]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    assert grad(checkpoint(region, x, use_reentrant=False, context_fn=contexts), x).tolist() == [28]
    assert calls == 1


def test_a_selective_checkpoint_that_saves_an_op_takes_its_view_of_the_recomputed_tensor():
    def plain(x):
        return x.sin(), x[None]

    class SineAndRow(Op):
        def forward(self, x: Tensor) -> tuple[Tensor, View[Tensor]]:
            return plain(x)

    def region(function, x):
        (sine, row), tangents = func.jvp(function, (torch.stack([x, 2 * x])[1],), (x.cos(),))
        return sine * row + tangents[0] * tangents[1]

    x = leaf(3.0, 0.5)
    contexts = functools.partial(create_selective_checkpoint_contexts, [declop.info(SineAndRow).overload])
    found = checkpoint(region, SineAndRow.apply, x, use_reentrant=False, context_fn=contexts)
    assert_close(grad(found, x), grad(region(plain, x), x))


def test_the_gradient_from_vjp_has_a_history_only_if_an_input_has_one():
    def gradient(x):
        return func.vjp(Correlate.apply, x, x.cos())[1](torch.ones(4))[0]

    x = torch.arange(4.0)
    assert not gradient(x).requires_grad
    assert gradient(x.requires_grad_()).requires_grad


def test_a_backward_that_calls_numpy_gets_no_garbage_under_functionalize():
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def backward(self, grad):
            return torch.from_numpy(2 * grad.numpy())

    with pytest.raises(declop.MissingRuleError, match="Name it backward_cpu"):
        func.functionalize(lambda x: func.vjp(Double.apply, x)[1](x + 1))(torch.ones(3))


def test_a_backward_kernel_may_use_torch_func_under_functionalize():
    def plain(x):
        return func.grad(lambda z: z.sin().sum())(x)

    class Cosine(Op):
        def forward(self, x: Tensor) -> Tensor:
            return plain(x)

        def backward_cpu(self, grad, x):
            return func.vjp(plain, x)[1](grad)[0]

    x = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(func.functionalize(func.grad(lambda x: Cosine.apply(x).sum()))(x), -x.sin())
