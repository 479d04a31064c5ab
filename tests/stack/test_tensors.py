"""Arguments that are not plain and contiguous: the result of plain torch code, or a clear error."""

import pytest
import torch
from torch import Tensor

from declop import MissingRuleError, Mut, Op

from ..support import Passing
from ..wrappers import Boxed, Generic, Raising
from .support import compiled


def plain(x):
    return x.conj() * x.sin()


class Derived(Op, namespace="stack_tensors"):
    def forward(self, x: Tensor) -> Tensor:
        return plain(x)


class Raw(Derived):
    """Its kernel reads the memory, and knows nothing of lazy bits."""

    def cpu(self, x):
        return plain(torch.from_numpy(x.detach().numpy()))


class Wave(Op, namespace="stack_tensors"):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.sin()


class WrittenWave(Wave):
    def backward(self, grad, x):
        return grad * (x.sin() + x * x.cos())


class Double(Op, namespace="stack_tensors"):
    def forward(self, x: Mut[Tensor]) -> None:
        x.mul_(2j if x.is_complex() else 2)


class KernelOnly(Op, namespace="stack_tensors"):
    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def cpu(self, x):
        return x + 1


class Numpy(Op, namespace="stack_tensors"):
    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy() + 1)


VIEWS = {
    "conjugate": lambda z: z.conj(),
    "negative": lambda z: z.conj().imag,
    "channels last": lambda z: z.real.contiguous(memory_format=torch.channels_last),
    "transposed": lambda z: z.real.transpose(1, 3),
    "with gaps": lambda z: z[:, 1:, ::2],
    "expanded": lambda z: z[:1].expand(3, -1, -1, -1),
}


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_values_strides_and_gradients_of_plain_code(view, run):
    z = torch.randn(2, 3, 4, 5, dtype=torch.complex128, requires_grad=True)
    expected = plain(view(z))
    for got in run(lambda z: (Derived.apply(view(z)), Raw.apply(view(z))))(z):
        torch.testing.assert_close(got, expected, check_stride=True)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, z, grad, retain_graph=True) for y in (got, expected)))
    torch.testing.assert_close(Raw.apply(view(z.detach())), expected)


@pytest.mark.parametrize("name", ["conjugate", "negative", "transposed", "with gaps"])
def test_a_write_goes_through_a_view(name):
    z = torch.randn(2, 3, 4, 5, dtype=torch.complex128)
    expected = z.clone()
    Double.apply(VIEWS[name](z))
    Double().forward(VIEWS[name](expected))
    torch.testing.assert_close(z, expected)


def test_a_conjugate_inside_a_kernel_counts_under_a_mode():
    z = torch.randn(4, dtype=torch.complex64)
    with Passing():
        got = Derived.apply(z)
    torch.testing.assert_close(got, plain(z))


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("op", [Wave, WrittenWave])
def test_jagged_tensors_work_through_forward(op, run):
    values = torch.randn(5, 3, requires_grad=True)
    got, expected = run(lambda x: op.apply(x))(jagged(values)), values * values.sin()
    assert got.is_nested
    torch.testing.assert_close(got.values(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), values) for y in (got.values(), expected)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors_work_through_forward():
    rows = [torch.randn(2, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)]
    got, expected = Wave.apply(torch.nested.as_nested_tensor(rows)).unbind(), tuple(row * row.sin() for row in rows)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum() + y[1].sum(), rows) for y in (got, expected)))


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("cls", [Boxed, Raising, Generic])
def test_wrapper_subclasses_keep_their_type_and_get_gradients(cls, run):
    def model(x):
        y = Wave.apply(x)
        Double.apply(y)
        return WrittenWave.apply(y)

    x = torch.randn(4, requires_grad=True)
    box, inner = cls(x.detach()).requires_grad_(), 2 * x * x.sin()
    got, expected = run(model)(box), inner * inner.sin()
    assert type(got) is cls
    torch.testing.assert_close(got.inner, expected)
    (grad,) = torch.autograd.grad(got, box, cls(torch.ones(4)))
    torch.testing.assert_close(grad.inner, torch.autograd.grad(expected.sum(), x)[0])


def test_a_subclass_that_passes_every_op_on_reaches_the_kernel():
    assert KernelOnly.apply(Generic(torch.zeros(2))).inner.tolist() == [1, 1]


@pytest.mark.parametrize("op", [KernelOnly, Numpy])
@pytest.mark.parametrize("wrap", [Boxed, jagged])
def test_the_error_names_the_kernel_to_write(op, wrap):
    x = wrap(torch.zeros(5, 3))
    with pytest.raises(MissingRuleError, match=rf"(?s){op.__name__} .*declop\.kernel\({type(x).__name__}\)"):
        op.apply(x)
