"""Ops whose `forward` runs once under autograd: what they return is not copied without need, and is safe to write."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from declop import MissingRuleError, Mut, View

from ..support import past_first_calls
from .counting import Base, allocations, large

KINDS = pytest.mark.parametrize("kind", [{"recompute": False}, {"random": True}, {"effects": True}], ids=str)
CALLS = pytest.mark.parametrize("calls", [contextlib.nullcontext, past_first_calls], ids=["checked", "later"])
VIEWS = {
    "view": lambda x: x[1:],
    "detached": lambda x: x.detach()[1:],
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()[1:]),
}


def window(kind, view):
    class Window(Base, **kind):
        def forward(self, x: Tensor, weight: Tensor) -> View[Tensor]:
            return view(x)

    return Window.apply


def window_and_product(kind, view):
    class WindowAndProduct(Base, **kind):
        def forward(self, x: Tensor, weight: Tensor) -> tuple[View[Tensor], Tensor]:
            return view(x), weight * 2

    return lambda x, weight: WindowAndProduct.apply(x, weight)[0]


@KINDS
@CALLS
@pytest.mark.parametrize("make", [window, window_and_product])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("writes_base", [False, True])
def test_a_later_write_brings_its_gradient_to_a_view_of_a_constant(kind, calls, make, view, writes_base):
    cache, update = torch.zeros(3), torch.ones((), requires_grad=True)
    with calls():
        result = make(kind, view)(cache, torch.ones(3, requires_grad=True))
    (cache if writes_base else result).add_(update)
    assert torch.autograd.grad(result.sum() + cache.sum(), update)[0] == (5 if writes_base else 4)


@KINDS
@CALLS
@pytest.mark.parametrize("view", [VIEWS["detached"], VIEWS["numpy"]], ids=["detached", "numpy"])
def test_a_view_that_autograd_has_lost_refuses_gradients_and_writes(kind, calls, view):
    x = torch.ones(3, requires_grad=True).clone()
    with calls():
        result = window(kind, view)(x, torch.ones(3))
    assert result.data_ptr() == x[1:].data_ptr()
    with pytest.raises(RuntimeError, match="created in no_grad mode"):
        result.add_(x[0])
    with pytest.raises(MissingRuleError, match="Window"):
        result.sum().backward()


@KINDS
@CALLS
def test_a_new_result_is_not_copied(kind, calls):
    class Shifted(Base, **kind):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    x = large(requires_grad=True)
    with calls(), allocations() as made:
        Shifted.apply(x)
    assert made == [x.nbytes]


TABLE = torch.ones(3)


@pytest.mark.parametrize("body", [torch.exp, lambda x: x.exp()[:], lambda x: x, lambda x: x[:], lambda x: TABLE])
def test_a_result_that_something_else_holds_may_still_be_written(body):
    class Held(Base, effects=True):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return body(x), x * 2

    x = torch.rand(3, requires_grad=True)
    before, found = x.detach().clone(), []
    for first, second in (Held.apply(x), (body(x).clone(), x * 2)):
        found.append(torch.autograd.grad((first.mul_(3) + second).sum(), x))
    torch.testing.assert_close(*found)
    assert TABLE.eq(1).all() and torch.equal(x, before)


@KINDS
def test_vmap_when_autograd_saves_what_forward_writes(kind):
    class Exponentiated(Base, **kind):
        def forward(self, x: Mut[Tensor]) -> None:
            x.exp_()

    def loss(x):
        Exponentiated.apply(y := x * 2)
        return y.sum()

    x = torch.rand(3, 2, requires_grad=True)
    found = torch.autograd.grad(torch.vmap(loss, randomness="different")(x).sum(), x)[0]
    torch.testing.assert_close(found, 2 * (2 * x).exp())


def test_a_selective_checkpoint_sees_the_same_ops_in_calls_that_are_checked_and_in_others():
    class Product(Base, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return x.sin() * x

    def keep_all():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)

    x = torch.rand(3, requires_grad=True)
    for _ in range(6):
        y = checkpoint(lambda x: Product.apply(x).sin(), x, use_reentrant=False, context_fn=keep_all)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, (x.sin() * x).sin())))
