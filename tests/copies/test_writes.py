"""A write that autograd records makes no copy, and is as safe as one of torch's own."""

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from declop import ContractError, Mut, NoGrad

from ..support import Passing, past_first_calls
from .counting import Base, allocations, every_path, large


@pytest.fixture(autouse=True)
def generated_nodes():
    with past_first_calls():
        yield


class SetRow(Base):
    def forward(self, cache: Mut[Tensor], row: Tensor) -> Tensor:
        cache.numpy()[0] = row.numpy()
        return row * 2

    def backward(self, grad, grad_cache):
        return torch.cat([torch.zeros_like(grad_cache[:1]), grad_cache[1:]]), grad_cache[0] + 2 * grad


class Exp(Base):
    def forward(self, x: Mut[Tensor]) -> None:
        x.numpy()[...] = x.exp().numpy() if x.numel() < 100 else 1.0

    def backward(self, grad_x, new_x):
        return grad_x * new_x


class Square(Base):
    def forward(self, x: Mut[Tensor]) -> None:
        x.square_()

    def backward(self, grad_x, x):
        return 2 * grad_x * x


class DoubleAll(Base):
    def forward(self, xs: Mut[list[Tensor]]) -> None:
        for x in xs:
            x.mul_(2)

    def backward(self, grad_xs):
        return [2 * grad for grad in grad_xs]


PARTS = pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:].t()], ids=["whole", "view"])


@every_path
@PARTS
def test_a_write_beside_a_result_allocates_nothing(path, part):
    cache = large(requires_grad=True).clone()
    row = torch.ones(part(cache).shape[1], requires_grad=True)
    with allocations() as made, path():
        doubled = SetRow.apply(part(cache), row)
    assert made == [] and part(cache)[0].eq(1).all()
    assert torch.autograd.grad(cache.sum() + doubled.sum(), row)[0].eq(3).all()


@every_path
@pytest.mark.parametrize(
    ("call", "copies"), [(Exp.apply, 0), (Square.apply, 1), (lambda x: DoubleAll.apply([x[:500], x[500:]]), 0)]
)
def test_only_an_old_value_is_copied(path, call, copies):
    x = large(requires_grad=True).clone()
    with allocations() as made, path():
        call(x)
    assert len(made) == copies


def test_a_dispatch_mode_sees_no_copy():
    seen = []

    class Noting(Passing):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return super().__torch_dispatch__(func, types, args, kwargs)

    x = torch.ones(4, requires_grad=True).clone()
    with Noting():
        Exp.apply(x[1:])
    assert "exp" in seen and {"clone", "copy_"}.isdisjoint(seen)


@every_path
@PARTS
@pytest.mark.parametrize(("op", "plain"), [(Exp, Tensor.exp_), (Square, Tensor.square_)])
def test_gradients_of_two_writes_in_a_row(path, part, op, plain):
    def twice(x):
        y = x.clone()
        earlier_view = y[-1]
        with path():
            op.apply(part(y))
            op.apply(part(y))
        return y, earlier_view * 2

    x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    expected = x.detach().clone()
    plain(plain(part(expected)))
    torch.testing.assert_close(twice(x)[0], expected)
    assert torch.autograd.gradcheck(twice, x) and torch.autograd.gradgradcheck(twice, x, fast_mode=True)


@every_path
@PARTS
def test_a_later_write_to_a_saved_new_value_is_caught(path, part):
    x = torch.rand(3, 2, requires_grad=True).clone()
    with path():
        Exp.apply(part(x))
        x.add_(1)
        Exp.apply(part(x))  # This is too late to copy the first one's value.
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


@every_path
@PARTS
def test_a_write_to_what_another_node_has_saved_is_caught(path, part):
    x = torch.rand(3, 2, requires_grad=True).clone()
    sine = x.sin()
    with path():
        Exp.apply(part(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sine.sum().backward()


@every_path
@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_hooks_hide_later_writes_so_they_get_a_copy(path, is_checkpoint):
    def function(x):
        y = x.clone()
        Exp.apply(y)
        return y.mul_(2).sin()

    x = torch.rand(3, requires_grad=True)
    with path(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        result = checkpoint(function, x, use_reentrant=False) if is_checkpoint else function(x)
    expected = torch.autograd.grad((2 * x.exp()).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)


class StoreBoth(Base):
    def forward(self, keys: Mut[Tensor], values: Mut[Tensor], k: Tensor, v: Tensor) -> None:
        keys[0], values[0] = k, v


@every_path
@pytest.mark.parametrize("has_history", [False, True])
def test_writes_to_two_views_of_one_cache(path, has_history):
    def store(k, v):
        cache = torch.ones(2, 2, 3, dtype=torch.float64) * (k if has_history else 1)
        keys, values = cache[0], cache[1]
        with path():
            StoreBoth.apply(keys, values, k, v)
        return cache * 1, keys * 2, values.mul_(3) * 1, cache

    assert torch.autograd.gradcheck(store, [torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in "kv"])


class Counted(Base):
    def forward(self, x: Mut[Tensor], calls: Mut[NoGrad[Tensor]]) -> None:
        calls.add_(1)
        x.mul_(2)

    def backward(self, grad_x):
        return {"x": 2 * grad_x}


@every_path
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda leaf: leaf, "a leaf Variable"),
        (lambda leaf: leaf[1:], "a view of a leaf Variable"),
        (lambda leaf: leaf.clone().unbind()[0], "multiple views"),
        (lambda leaf: torch.no_grad()(Tensor.t)(leaf.clone()), "created in no_grad mode"),
    ],
)
def test_a_forbidden_write_is_refused_before_the_kernel_runs(path, make, message):
    x, calls = make(torch.ones(2, 2, requires_grad=True)), torch.zeros(())
    with path(), pytest.raises(RuntimeError, match=message):
        Counted.apply(x, calls)
    assert calls == 0 and x.detach().eq(1).all()


def test_a_list_may_not_hold_a_tensor_twice():
    class DoubleEach(Base):
        def forward(self, xs: Mut[list[Tensor]]) -> None:
            for x in xs:
                x.mul_(2)

    x = torch.ones(2, requires_grad=True).clone()
    with pytest.raises(ContractError, match="two tensors in xs overlap"):
        DoubleEach.apply([x, x])
