"""What a second call of a module, for a derivative, could get wrong without an error."""

import types

import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from declop import ContractError, DeclopWarning, Op, WithResiduals

from .support import (
    ByAutograd,
    ByKernel,
    ByTransform,
    Derived,
    Model,
    batch,
    by_autograd,
    mlp,
    models,
    plain,
    step,
)


def compiled(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("base", [ByAutograd, ByKernel, ByTransform])
def test_backward_must_not_draw_another_dropout_mask(base, is_compiled):
    class Draws(base, random=True):
        pass

    ours, theirs = models(Draws, mlp(nn.Dropout()))
    ours, x = compiled(ours) if is_compiled else ours, batch()
    with pytest.raises(RuntimeError, match="calls net, which draws other random numbers"):  # Dynamo may wrap it.
        step(ours, x)
    assert_close(step(ours.eval(), x), step(theirs.eval(), x))


def test_backward_may_restore_the_generator_or_draw_for_itself():
    class Replays(Op, random=True):
        def forward(self, x: Tensor, net: nn.Module) -> WithResiduals[Tensor, Tensor]:
            state = torch.get_rng_state()
            return WithResiduals(plain(x, net), state)

        def backward(self, grad, x, net, residuals):
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(residuals)
                return by_autograd(grad, x, net)

    class Draws(Derived):
        def backward(self, grad, x, net):
            return by_autograd(grad + 0 * torch.rand_like(grad), x, net)

    x = batch()
    for pair in models(Replays, mlp(nn.Dropout())), models(Draws, mlp()):
        assert_close(*(torch.manual_seed(1) and step(model, x) for model in pair))


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.options, self.schedule = {"scales": ([1.0], 2.0)}, [0.5, 0.25]
        self.config, self.sizes = types.SimpleNamespace(power=2, weights=[self.weight]), []

    def forward(self, x):
        self.sizes.append(len(x))
        scale = self.options["scales"][0][0] * self.options.get("more", 1) * self.schedule[0]
        return (x @ self.config.weights[0]).sin() ** self.config.power * scale + self.bias


@pytest.mark.parametrize("op", [Derived, ByAutograd, ByTransform])
@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.options["scales"][0].insert(0, 3.0),
        lambda net: net.options.update(more=2),
        lambda net: net.schedule.pop(0),
        lambda net: setattr(net.config, "power", 3),
    ],
    ids=["nested", "key", "list", "object"],
)
def test_the_backward_pass_sees_lists_dicts_and_objects_as_they_were(op, change):
    x, net = batch(), Configured()
    if op is ByTransform:  # functional_call does not reach a parameter in a list
        net.config.weights = [torch.randn(3, 3).double()]
        net.weight = None
    ours, theirs = models(op, net)
    assert_close(*(step(model, x, lambda model: change(model.net)) for model in (ours, theirs)))
    assert ours.net.sizes == theirs.net.sizes == [4, 4]


class Penalised(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.penalties = []

    def forward(self, x):
        result = super().forward(x)
        self.penalties.append(result.square().sum())
        return result


@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_a_loss_that_is_kept_in_a_list_is_reported(op):
    with pytest.warns(DeclopWarning, match=r"keeps a tensor with a history in net\.penalties"):
        step(Model(op.apply, Penalised().double()), batch())


@pytest.mark.parametrize("keywords", [{"recompute": False}, {"random": True}])
def test_a_loss_that_is_kept_in_a_list_works_where_forward_runs_once(keywords):
    class Single(Derived, **keywords):
        pass

    def gradient(model):
        return torch.autograd.grad(model(x).sum() + sum(model.net.penalties), model.net.weight)

    x = batch()
    assert_close(*map(gradient, models(Single, Penalised())))


@pytest.mark.filterwarnings("ignore::declop.DeclopWarning")  # Only the first calls give those.
@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_a_write_to_a_parameter_raises_in_every_call(op):
    class Renormalised(nn.Embedding):
        def forward(self, x):
            return x * super().forward(torch.arange(4))

    for _ in range(4):
        with pytest.raises(ContractError, match=r"written to the parameter net\.weight"):
            step(Model(op.apply, Renormalised(4, 3, max_norm=0.5).double()), batch())


def test_gradients_that_backward_leaves_in_the_parameters_are_reported():
    class Accumulates(Derived):
        def backward(self, grad, x, net):
            with torch.enable_grad():
                plain(x, net).backward(grad)
            return x.grad, None

    with pytest.warns(DeclopWarning, match=r"leaves gradients in the parameters of net\.0"):
        step(Model(Accumulates.apply, mlp().double()), batch())


def test_code_between_two_calls_that_autograd_does_not_follow_is_reported():
    class Cut(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(net(x).sin())

        def backward(self, grad, x, net):
            parameters = dict(net.named_parameters())
            return None, dict(zip(parameters, torch.autograd.grad(net(net(x).sin()), [*parameters.values()], grad)))

    with pytest.warns(DeclopWarning, match="a call of net whose input has no history"):
        step(Model(Cut.apply, mlp().double()), batch())


class Once(Op, namespace="module_mistakes"):
    def forward(self, x: Tensor, net: nn.Module) -> Tensor:
        return net(x)

    def backward(self, grad, x, net):
        parameters = dict(net.named_parameters())
        dx, *found = torch.autograd.grad(net(x), [x, *parameters.values()], grad, allow_unused=True)
        return dx, dict(zip(parameters, found))


class WithTarget(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        with torch.no_grad():
            target = self.layer(x.cos())
        return self.layer(x) - target


@pytest.mark.parametrize("make", [WithTarget, lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)])
def test_autograd_follows_a_call_as_it_would_outside(make):
    """That is through the module's hooks, and not into its own `no_grad` blocks."""
    x, functions = batch(), (Once.apply, lambda x, net: net(x))
    assert_close(*(torch.manual_seed(0) and step(Model(function, make().double()), x) for function in functions))


def test_compiled_code_follows_a_change_at_the_end_of_a_long_list():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scales[-1]

    net, x = Scaled(3, 3), batch()
    net.scales = [1.0] * 1000
    ours, theirs = models(Derived, net)
    compiled(ours)
    for scale in (2.0, 3.0):
        ours.net.scales[-1] = theirs.net.scales[-1] = scale
        assert_close(step(ours, x), step(theirs, x))


@pytest.mark.parametrize("op", [ByAutograd, ByKernel])
def test_forward_mode_inside_a_checkpoint(op):
    """The rule then runs inside the region, and its own graph must not make the checkpoint run that again."""

    def found(model):
        def tangent(x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

        result = checkpoint(tangent, x, use_reentrant=False)
        return result, torch.autograd.grad(result.sin().sum(), [x, model.net[0].weight])

    x = batch().requires_grad_()
    assert_close(*map(found, models(op, mlp())))


def test_backward_may_use_a_checkpoint_of_its_own():
    class Checkpoints(Derived):
        def backward(self, grad, x, net):
            with torch.enable_grad():
                checkpoint(plain, x, net, use_reentrant=False).backward(grad)
            return x.grad, {name: each.grad for name, each in net.named_parameters()}

    x = batch()
    assert_close(*(step(model, x) for model in models(Checkpoints, mlp())))
