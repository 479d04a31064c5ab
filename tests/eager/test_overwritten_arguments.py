"""`h += op(h)` overwrites what a second run of `forward` needs. That raises, or the gradient is right."""

import contextlib
import functools

import pytest
import torch
from torch import Tensor
from torch.autograd import graph
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from declop import MissingRuleError, Op

from .test_second_run import op_of
from .tools import every_path, grad, leaf

REFUSAL = r"(?s)runs forward again, but an argument.* has been modified by an inplace operation.*recompute=False"


def body(x):
    return (x * 2).sin()


def residual(function, x):
    h = x * 1
    h += function(h)
    return h.sin()


def under(context):
    def run(function, x):
        with context():
            return function(x)

    return run


def filled(tensor):
    """As an offloading hook does, which gives the copy a version of 1."""
    return torch.empty_like(tensor).copy_(tensor.detach())


def offloading():
    return graph.saved_tensors_hooks(filled, filled)


def in_numpy():
    return graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy(), torch.from_numpy)


checkpointed = functools.partial(checkpoint, use_reentrant=False)


@every_path
@pytest.mark.parametrize("run", [*map(under, [contextlib.nullcontext, graph.save_on_cpu, in_numpy]), checkpointed])
def test_it_is_refused(path, run):
    x = leaf()
    with path(), pytest.raises(MissingRuleError, match=REFUSAL):
        grad(run(functools.partial(residual, op_of(body)), x), x)


@every_path
def test_it_is_refused_for_an_item_of_a_list(path):
    class Product(Op):
        def forward(self, xs: list[Tensor], bias: Tensor | None = None) -> Tensor:
            return body(xs[0]) * body(xs[1])

    x = leaf()
    with path(), pytest.raises(MissingRuleError, match=REFUSAL):
        grad(checkpointed(functools.partial(residual, lambda h: Product.apply([x, h])), x), x)


@every_path
@pytest.mark.parametrize("run", [under(offloading), under(graph.allow_mutation_on_saved_tensors)])
def test_a_hook_that_copies_makes_it_right(path, run):
    def gradient(function):
        return run(lambda x: grad(residual(function, x), x), leaf())

    with path():
        assert_close(gradient(op_of(body)), grad(residual(body, x := leaf()), x))


@pytest.mark.parametrize("run", [under(contextlib.nullcontext), checkpointed])
def test_running_once_makes_it_right(run):
    x, op = leaf(), op_of(body, recompute=False)
    assert_close(grad(run(functools.partial(residual, op), x), x), grad(residual(body, x), x))


@every_path
def test_writes_that_do_no_harm_in_a_checkpoint(path):
    """A cache is filled before each run. The last write is not repeated, and the input comes back as a copy."""
    cache = torch.zeros(3, dtype=torch.float64)

    class Scale(Op):
        def forward(self, x: Tensor, factor: Tensor) -> Tensor:
            return body(x * factor)

    def region(function, x):
        h = function(x, cache.fill_(2))
        return h.add_(function(h, cache))

    x = leaf()
    with path(), offloading():
        y = checkpointed(region, Scale.apply, x * 1)
    assert_close(grad(y, x), grad(region(lambda x, factor: body(x * 2), x), x))


@every_path
@pytest.mark.parametrize("run", [under(contextlib.nullcontext), checkpointed])
def test_a_hook_may_round_what_it_keeps(path, run):
    x, op = leaf(1.1, 2.3), op_of(body)
    with path(), graph.saved_tensors_hooks(Tensor.half, Tensor.double):
        y = run(op, x)
    assert_close(grad(y, x), 2 * (2 * x.detach().half().double()).cos())


@every_path
def test_the_backward_pass_may_run_in_inference_mode(path):
    x, op = leaf(), op_of(body)
    with path():
        y = op(x).sum()
        with torch.inference_mode():
            (found,) = torch.autograd.grad(y, x)
    assert_close(found, grad(body(x), x))


def test_a_write_through_data_is_not_taken_for_a_hook_that_rounds():
    with graph.save_on_cpu():
        y = op_of(lambda x: (x.data.mul_(2), x.sin())[1])((x := leaf()) * 1)
    with pytest.raises(MissingRuleError, match="other results than the first"):
        grad(y, x)
