"""What a second run of `forward` repeats or cannot see is reported, and its harmless neighbour is not."""

import contextlib
import types

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.testing import assert_close

from declop import DeclopWarning, HigherOrderOp, MissingRuleError, Mut, NoGrad, Op, Opaque

from .test_second_run import op_of, reverse
from .tools import grad, leaf


def warns_if(condition, message):
    return pytest.warns(DeclopWarning, match=message) if condition else contextlib.nullcontext()


def module_runner():
    class Run(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(x)

    return Run.apply


def function_runner():
    class Call(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x)

    return Call.apply


@pytest.mark.parametrize("keep", [Tensor.clone, Tensor.detach])
def test_a_loss_in_a_list(keep):
    losses = []
    with warns_if(keep is Tensor.clone, "keeps a tensor of shape .* outside its results"):
        reverse(op_of(lambda x: losses.append(keep(x.square().sum())) or x.sin()), leaf())


@pytest.mark.parametrize("layer", [0, 1], ids=["hidden", "result"])
def test_features_from_a_forward_hook(layer):
    net, features, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double(), {}, leaf()
    net[layer].register_forward_hook(lambda module, args, output: features.update(found=output))
    gradients = []
    with warns_if(layer == 0, "keeps a tensor of shape .* outside its results"):
        for run in module_runner(), lambda x, net: net(x):
            gradients.append(grad(run(x, net) + features["found"].square(), x))
    assert torch.allclose(*gradients) == (layer == 1)


@pytest.mark.parametrize("is_used", [True, False])
def test_a_captured_activation(is_used):
    class Apply(Op):
        def forward(self, x: Tensor, function: Opaque[object]) -> Tensor:
            return function(x)

    x = leaf()
    condition = x * 2
    with warns_if(is_used, "not among its arguments"):
        grad(Apply.apply(x, lambda t: t * (condition if is_used else condition.detach())), x)


@pytest.mark.parametrize("statistics", [Tensor, Mut[NoGrad[Tensor]]], ids=["unmarked", "marked"])
def test_a_write_that_torch_does_not_count(statistics):
    class Normalize(Op):
        def forward(self, x: Tensor, mean: statistics, var: statistics) -> Tensor:
            return functional.batch_norm(x, mean, var, training=True)

    x, mean = torch.tensor([[1.0], [3.0]], requires_grad=True), torch.zeros(1)
    with warns_if(statistics is Tensor, "that is not marked Mut"):
        grad(Normalize.apply(x, mean, torch.ones(1)), x)
    assert statistics is Tensor or mean.item() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("keywords", "message"), [({"effects": True}, "which has effects"), ({"recompute": False}, "a second time")]
)
@pytest.mark.parametrize("is_declared", [False, True])
def test_an_op_inside_that_must_run_once(keywords, message, is_declared):
    steps = torch.zeros(())

    class Count(Op, **keywords):
        def forward(self, x: Tensor) -> Tensor:
            steps.add_(1)
            return x.sin()

    with warns_if(not is_declared, message):
        reverse(op_of(lambda x: Count.apply(x) * 2, **(keywords if is_declared else {})), leaf())
    assert steps == (1 if is_declared else 2)


@pytest.mark.parametrize("otherwise", [torch.round, lambda x: 2 * (x / 2).sin() * (x / 2).cos()], ids=["other", "same"])
def test_a_forward_that_asks_for_grad_mode(otherwise):
    with warns_if(otherwise is torch.round, "computes something else in grad mode"):
        reverse(op_of(lambda x: x.sin() if torch.is_grad_enabled() else otherwise(x)), leaf())


@pytest.mark.parametrize("changed", ["scale", "step"])
def test_state_that_changes_beside_a_kernel(changed):
    state = types.SimpleNamespace(scale=1.0, step=0.0)

    class Sine(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x * state.scale).sin() + 0 * state.step

        def cpu(self, x):
            return (x * state.scale).sin() + 0.125

    y = Sine.apply(x := leaf())
    setattr(state, changed, 2.0)
    with pytest.raises(MissingRuleError, match="state that has changed") if changed == "scale" else warns_if(False, ""):
        assert_close(grad(y, x), x.cos())
    assert getattr(state, changed) == 2


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return x * (self.generator.random() if self.training else 1)


@pytest.mark.parametrize("first", [nn.Tanh(), Noise().eval()], ids=["another module", "another mode"])
@pytest.mark.parametrize("make", [module_runner, function_runner])
def test_a_generator_that_comes_late(make, first):
    run, x = make(), leaf()
    call = run if make is module_runner else lambda x, net: run(net, x)
    for _ in range(4):
        assert_close(grad(call(x, first), x), grad(first(x), x))
    with pytest.raises(MissingRuleError, match="draws random numbers"):
        grad(call(x, Noise()), x)


def test_an_extra_run_leaves_a_changed_closure_variable_as_it_is():
    class Call(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x) + 0.125

    x, state = leaf(), types.SimpleNamespace(scale=2.0)
    y = Call.apply(lambda t: t * state.scale, x)
    state.scale = 3.0
    assert grad(y, x).tolist() == [2, 2, 2] and state.scale == 3


def test_a_kept_argument_is_the_callers_own_on_the_first_calls_too():
    state = {"kept": [], "unrelated": leaf() * 2}
    op, x = op_of(lambda x: state["kept"].append(x) or x.sin()), leaf()
    y = op(x * 1)
    assert_close(grad(y + state["kept"][0], x), x.cos() + 1)


def test_a_new_module_as_the_function_is_watched():
    run, x = function_runner(), torch.rand(4, 3, requires_grad=True)
    for net in nn.Linear(3, 3), nn.LazyLinear(3), nn.Linear(3, 3):
        assert_close(grad(run(net, x), net.weight), grad(net(x), net.weight))
    with pytest.warns(DeclopWarning, match="changed that tensor a second time"):
        grad(run(nn.BatchNorm1d(3), x), x)


@pytest.mark.parametrize("keywords", [{}, {"recompute": False}])
@pytest.mark.parametrize("earlier_calls", [0, 5])
def test_a_write_that_cuts_the_history_of_a_whole_cache(keywords, earlier_calls):
    class Store(Op, **keywords):
        def forward(self, row: Mut[NoGrad[Tensor]], x: Tensor) -> Tensor:
            row[-1] = x.detach()
            return 2 * x

    for _ in range(earlier_calls):
        Store.apply(torch.zeros(2, 3), leaf())
    cache = torch.stack([prefix := leaf(), torch.zeros(3)])
    with pytest.warns(DeclopWarning, match="(?s)writes to row, which is NoGrad but has a history.*Pass a view"):
        Store.apply(cache.clone(), leaf())
    Store.apply(cache[1:], leaf())
    assert grad(cache, prefix).tolist() == [1, 1, 1]
