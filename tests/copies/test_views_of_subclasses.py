"""A `View` of a wrapper subclass is a true view, or the call raises. It is never a copy that misses a write."""

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from declop import MissingRuleError, View

from ..wrappers import Boxed, Generic
from .counting import Base


class Unflattened(Tensor):
    """It has no `__tensor_flatten__`, and runs every op on its inner tensor."""

    __slots__ = ["inner"]

    def __new__(cls, inner):
        self = Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda box: box.inner, (args, kwargs or {}))
        result = func(*inner_args, **inner_kwargs)
        return args[0] if func._schema.is_mutable else tree_map_only(Tensor, cls, result)


class Negated(Base, surrogate=True):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x

    def backward(self, grad):
        return -grad


class LoggedNegated(Negated, effects=True):
    pass


class LoggedNegatedTail(LoggedNegated):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x[..., 1:]

    def backward(self, grad):
        return torch.cat([torch.zeros_like(grad[..., :1]), -grad], -1)


class DeclaredTail(LoggedNegatedTail):
    def fake(self, x):
        return x[..., 1:]


WRAPPERS = pytest.mark.parametrize("wrapper", [Boxed, Generic, Unflattened])
CALLS = {
    "effects": (LoggedNegated.apply, 0),
    "effects and a fake": (DeclaredTail.apply, 1),
    "batched": (torch.vmap(Negated.apply), 0),
    "looped": (torch.vmap(DeclaredTail.apply), 1),
    "looped over columns": (torch.vmap(DeclaredTail.apply, 1, 1), 1),
}


@WRAPPERS
@pytest.mark.parametrize("name", CALLS)
def test_a_write_reaches_the_argument(wrapper, name):
    (call, start), expected = CALLS[name], torch.rand(2, 3, 4)
    call(x := wrapper(expected.clone())).mul_(2)
    expected[..., start:] *= 2
    assert torch.equal(x.inner, expected)


@WRAPPERS
@pytest.mark.parametrize("name", CALLS)
def test_it_has_the_written_derivative_and_refuses_writes(wrapper, name):
    (call, start), x, weights = CALLS[name], wrapper(torch.rand(2, 3, 4)).requires_grad_(), torch.rand(2, 3, 4)
    (grad,) = torch.autograd.grad(call(x), x, wrapper(weights[..., start:].clone()))
    weights[..., :start] = 0
    assert torch.equal(grad.inner, -weights)
    with pytest.raises(RuntimeError, match="is a view and"):
        call(x * 1).mul_(2)


@pytest.mark.parametrize("wrapper", [Generic, Unflattened])
@pytest.mark.parametrize("call", [LoggedNegatedTail.apply, torch.vmap(LoggedNegated.apply)], ids=["slice", "looped"])
def test_a_view_that_cannot_be_taken_again_asks_for_a_fake(wrapper, call):
    with pytest.raises(MissingRuleError, match=rf"(?s)cannot return this View of a {wrapper.__name__}.*Write a `fake`"):
        call(wrapper(torch.rand(2, 3)))


@WRAPPERS
@pytest.mark.parametrize("name", CALLS)
def test_in_inference_mode(wrapper, name):
    with torch.inference_mode():
        test_a_write_reaches_the_argument(wrapper, name)
