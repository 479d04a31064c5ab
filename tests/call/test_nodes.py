"""Generated autograd nodes for lists, structures and `save`, against finite differences and plain torch code."""

import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from declop import ContractError, NoGrad, Op, WithResiduals
from declop._autograd import autograd_kernel

from ..support import generally


@pytest.fixture(autouse=True)
def no_general_nodes(monkeypatch):
    monkeypatch.setattr(autograd_kernel, "_record", None)


class Base(Op, namespace="nodes"):
    pass


class Products(Base):
    def forward(self, xs: list[Tensor], ws: list[Tensor | None]) -> list[Tensor]:
        return [x.sin() if w is None else x.sin() * w for x, w in zip(xs, ws)]


class WrittenProducts(Products):
    def backward(self, grads, xs, ws):
        rows = list(zip(grads, xs, ws))
        return {
            "ws": [None if w is None else g * x.sin() for g, x, w in rows],
            "xs": [g * x.cos() * (1 if w is None else w) for g, x, w in rows],
        }


class KernelProducts(Products):
    backward_cpu = WrittenProducts.backward


class Layer(NamedTuple):
    weight: Tensor
    mask: NoGrad[Tensor]
    gain: float


class Affine(Base):
    def forward(self, x: Tensor, layer: Layer) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x.exp() * layer.weight * layer.mask * layer.gain, x.exp())

    def backward(self, grad, x, layer, residuals):
        inner = grad * residuals * layer.mask * layer.gain
        return inner * layer.weight, Layer(inner, None, None)


class Saving(Base):
    def forward(self, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return x.sin() * w + bias

    def save(self, x, w):
        return {"x": x, "rest": (w, 2)}

    def backward(self, grad, saved):
        x, (w, _) = saved["x"], saved["rest"]
        return grad * x.cos() * w, grad * x.sin(), grad


class Partial(Base):
    def forward(self, x: Tensor, unused: Tensor) -> Tensor:
        return x.sin()


def products(op):
    # Without a written `backward`, a tensor that comes twice takes the general node.
    return lambda x, w: torch.cat(op([x, w, x * w], [w.clone(), None, x.clone()]))


def plainly(op):
    def call(*arguments):
        value = op.forward(*arguments)
        return getattr(value, "result", value)

    return call


USES = {
    Products: products,
    WrittenProducts: products,
    KernelProducts: products,
    Affine: lambda op: lambda x, w: op(x, Layer(w, torch.arange(len(x)), 0.5)),
    Saving: lambda op: lambda x, w: op(x, w, x * w),
    Partial: lambda op: lambda x, w: op(x, w) * w,
}
every_op = pytest.mark.parametrize("cls", USES, ids=lambda cls: cls.__name__)


def point(size=3):
    return tuple(torch.randn(size, dtype=torch.float64, requires_grad=True) for _ in range(2))


def gradients(f, inputs):
    return torch.autograd.grad(f(*inputs).square().sum(), inputs)


@every_op
def test_first_and_second_derivatives_are_the_finite_differences(cls):
    f = USES[cls](cls())
    assert torch.autograd.gradcheck(f, point(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, point())


@every_op
def test_a_checkpoint_gives_the_same_gradients(cls):
    f, inputs = USES[cls](cls()), point()
    found = gradients(lambda *given: checkpoint(f, *given, use_reentrant=False), inputs)
    torch.testing.assert_close(found, gradients(USES[cls](plainly(cls())), inputs))


@every_op
def test_these_tests_fail_when_no_node_is_generated(cls):
    with generally(), pytest.raises(TypeError, match="not callable"):
        USES[cls](cls())(*point())


def test_compiled_autograd_follows_new_values_and_sizes():
    def total(wrap):
        return lambda x, w: torch.cat([use(wrap(cls()))(x, w) for cls, use in USES.items() if cls is not Partial])

    for size in (3, 3, 5):
        inputs = point(size)
        loss = total(lambda op: op)(*inputs).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            found = torch.autograd.grad(loss, inputs)
        torch.testing.assert_close(found, gradients(total(plainly), inputs))


def test_only_what_is_named_outlives_the_call():
    class Picky(Base):
        def forward(self, xs: list[Tensor], layer: Layer, y: Tensor) -> WithResiduals[list[Tensor], list[Tensor]]:
            made.extend([xs[0] + y, xs[1] + layer.weight, y + 1])
            return WithResiduals(made[:2], made[2:])

        def save(self, xs):
            return xs[1]

        def backward(self, grad, saved, y):
            return grad, None, grad[0]

    leaf, made = torch.ones(2, requires_grad=True), []
    tensors = [leaf + index for index in range(5)]
    total = Picky.apply(tensors[:2], Layer(*tensors[2:4], 1.0), tensors[4])[0].sum()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors + made]
    tensors.clear()
    made.clear()
    gc.collect()
    assert total.grad_fn.next_functions[0][0].name() == "PickyBackward"
    assert [index for index, storage in enumerate(storages) if storage() is not None] == [1, 4]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (torch.t, r"shape \(3, 2\) for x"),
        (lambda g: g[0], r"shape \(3,\) for x"),
        (lambda g: g * 1j, "complex"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused_after_many_that_did(spoil, complaint):
    class Spoils(Base):
        def forward(self, x: Tensor, spoils: bool) -> Tensor:
            return x * x

        def backward(self, grad, x, spoils):
            return spoil(2 * grad * x) if spoils else 2 * grad * x

    for x in [torch.randn(shape, requires_grad=True) for shape in [(2, 3), (2, 3), (3, 2), (2, 3)]]:
        torch.testing.assert_close(torch.autograd.grad(Spoils.apply(x, False).sum(), x)[0], 2 * x)
    with pytest.raises(ContractError, match=complaint):
        Spoils.apply(x, True).sum().backward()


def test_a_gradient_of_the_shape_that_fitted_before_is_refused_for_another_argument():
    class Fixed(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum()

        def backward(self, grad, x):
            return torch.ones(2, 3)

    Fixed.apply(torch.ones(2, 3, requires_grad=True)).backward()
    with pytest.raises(ContractError, match=r"whose shape is \(4, 3\)"):
        Fixed.apply(torch.ones(4, 3, requires_grad=True)).backward()


def test_arguments_may_be_named_like_the_slots_of_structures():
    class Clash(Base):
        def forward(self, pair: tuple[Tensor, Tensor], slot0: Tensor, out0: Tensor) -> tuple[Tensor, Tensor]:
            return pair[0] + pair[1], slot0.sum() + out0

        def backward(self, grad):
            return (grad[0], grad[0]), grad[1].sum().expand(3), grad[1]

    inputs = [torch.ones(size, requires_grad=True) for size in (2, 2, 3, 4)]
    found = torch.autograd.grad(sum(map(torch.sum, Clash.apply(tuple(inputs[:2]), *inputs[2:]))), inputs)
    assert [grad.tolist() for grad in found] == [[1] * 2, [1] * 2, [4] * 3, [1] * 4]
