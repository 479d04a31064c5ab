"""`shapes`, which gives a rule the shapes of arguments that are not saved."""

import dataclasses

import pytest
import torch
from torch import Tensor, func
from torch.testing import assert_close

import declop
from declop import Mut, NoGrad, Op, Scratch


def plain(x, y):
    return x.sum(0) + y.sum()


class Base(Op, namespace="shapes_parameter", abstract=True):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return plain(x, y)


class InBackward(Base):
    def backward(self, grad, shapes):
        return grad.expand(shapes.x), grad.sum().expand(shapes.y)


class InKernel(Base):
    @declop.kernel("cpu", backward=True, priority=1, contiguous=True, when=lambda op, grad, shapes: len(shapes.x) == 2)
    def matrices(self, grad, shapes):
        return grad.expand(shapes.x), grad.sum().expand(shapes.y)

    def backward_cpu(self, grad, shapes):
        return grad.expand(shapes.x), grad.sum().expand(shapes.y)


class Untraceable(Base):
    def backward(self, grad, shapes):
        grad = torch.from_dlpack(torch.to_dlpack(grad))
        return grad.expand(shapes.x), grad.sum().expand(shapes.y)


class InSave(Base):
    def save(self, shapes):
        return len(shapes.x), shapes.y

    def backward(self, grad, saved, shapes):
        assert saved[0] == len(shapes.x)
        return grad.expand(shapes.x), grad.sum().expand(saved[1])


class InJvp(Base):
    def jvp(self, tangents, shapes):
        return plain(tangents.x.view(shapes.x), tangents.y.view(shapes.y))


def inputs(*shape):
    return torch.randn(shape, requires_grad=True), torch.randn(shape[0] + 1, requires_grad=True)


def gradients(function, given):
    return torch.autograd.grad(function(*given).sin().sum(), given)


@pytest.mark.parametrize("op", [InBackward, InKernel, InSave])
def test_nothing_is_saved(op):
    given, saved = inputs(2, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = op.apply(*given)
    assert saved == []
    assert_close(gradients(lambda *_: result, given), gradients(plain, given))


@pytest.mark.parametrize("op", [InBackward, InKernel, InSave, InJvp])
def test_transforms(op):
    x, y = inputs(2, 3, 4)
    for transform in (func.jacrev, func.jacfwd, lambda f: torch.vmap(func.jacrev(f), (0, None))):
        assert_close(transform(op.apply)(x, y), transform(plain)(x, y))
    assert_close(*(gradients(torch.vmap(f, (0, None)), (x, y)) for f in (op.apply, plain)))


@pytest.mark.parametrize("op", [InBackward, InKernel, Untraceable])
def test_compiled_once_for_all_sizes(op):
    compiled = torch.compile(op(), backend="aot_eager", dynamic=True, fullgraph=True)
    for index, shape in enumerate([(2, 4), (5, 3)]):
        given = inputs(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(gradients(compiled, given), gradients(plain, given))


def test_a_backward_kernel_of_a_gufunc_gets_the_shapes_of_the_batch():
    class Total(Op, gufunc="(n)->()"):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum(-1)

        def backward_cpu(self, grad, shapes):
            seen.append(shapes.x)
            return grad[..., None].expand(shapes.x)

    seen = []
    assert_close(torch.vmap(func.grad(Total.apply))(torch.randn(2, 3)), torch.ones(2, 3))
    assert seen == [(2, 3)]


@dataclasses.dataclass
class Masked:
    values: Tensor
    mask: NoGrad[Tensor]
    count: int


def test_structures_have_a_shape_in_place_of_each_tensor():
    class Structured(Op):
        def forward(
            self, xs: list[Tensor], pair: Masked, bias: Tensor | None, total: Mut[Tensor], work: Scratch[Tensor], k: int
        ) -> Tensor:
            return xs[0] + 1

        def backward(self, grad, shapes):
            seen.append(vars(shapes))
            with pytest.raises(AttributeError, match="The arguments are: xs, pair, bias, total, work"):
                _ = shapes.k
            return {"xs": [grad, None]}

    seen, xs = [], [torch.ones(1, requires_grad=True), torch.ones(2)]
    Structured.apply(xs, Masked(torch.ones(3), torch.ones(4), 9), None, torch.ones(5), torch.ones(6), 1).backward()
    assert seen == [{"xs": [(1,), (2,)], "pair": Masked((3,), (4,), 9), "bias": None, "total": (5,), "work": (6,)}]


def test_a_parameter_of_forward_wins_the_name():
    class Named(Op):
        def forward(self, x: Tensor, shapes: list[int]) -> Tensor:
            return x.sum() * shapes[0]

        def backward(self, grad, shapes, shapes_):
            return (grad * shapes[0]).expand(shapes_.x)

    x = torch.ones(2, requires_grad=True)
    Named.apply(x, [7]).backward()
    assert x.grad.tolist() == [7, 7]
