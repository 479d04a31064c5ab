"""`nn.Module` arguments in eager mode and under `torch.func`."""

import concurrent.futures
import functools
import gc
import threading
import types
import weakref

import pytest
import torch
from torch import Tensor, func, nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import declop
from declop import ArgumentError, ContractError, DefinitionError, MissingRuleError, Mut, NoGrad, Op
from declop.testing import check

from .support import (
    OPS,
    Averaging,
    ByAutograd,
    ByKernel,
    Derived,
    Model,
    RunsOnce,
    ThroughData,
    batch,
    by_autograd,
    mlp,
    models,
    plain,
    step,
)


def assert_same_steps(ours, theirs, count=3, **options):
    for _ in range(count):
        x = batch()
        assert_close(step(ours, x, **options), step(theirs, x, **options))


@pytest.mark.parametrize("op", OPS)
def test_tied_and_frozen_parameters(op):
    assert_same_steps(*models(op, mlp()))


@pytest.mark.parametrize("op", [Derived, RunsOnce, ByAutograd, ByKernel])
@pytest.mark.parametrize("layer", [functools.partial(nn.BatchNorm1d, 3), Averaging, ThroughData])
def test_buffers_update_once(op, layer):
    ours, theirs = models(op, mlp(layer()))
    assert_same_steps(ours, theirs)
    with torch.no_grad():
        x = batch()
        assert_close((ours(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
    assert_same_steps(ours.eval(), theirs.eval())


@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_the_backward_pass_sees_the_module_as_it_was(op):
    def change(model):
        model.eval()
        model.net[2].negative_slope += 0.1
        model.hook.remove()

    ours, theirs = models(op, mlp(nn.BatchNorm1d(3), nn.LeakyReLU(0.3)))
    for model in (ours, theirs):
        model.hook = model.net[0].register_forward_hook(lambda module, args, result: 2 * result)
    assert_same_steps(ours, theirs, 1, between=change)


def test_a_second_backward_pass_and_a_checkpoint():
    ours, theirs = models(ByAutograd, mlp(Averaging()))
    x = batch()
    for model in (ours, theirs):
        value = model(x).sum() + checkpoint(model.eval(), x, use_reentrant=False).sum()
        value.backward(retain_graph=True)
        value.backward()
    assert_close(*([model.net[0].weight.grad, model.state_dict()] for model in (ours, theirs)))


def test_a_parameter_that_is_written_before_the_backward_pass_is_noticed():
    net = mlp().double()
    result = Derived.apply(batch(), net)
    with torch.no_grad():
        net[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


TRANSFORMS = {
    "grad": lambda f, p, x: func.grad(f, (0, 1))(p, x[0]),
    "jacrev": lambda f, p, x: func.jacrev(f)(p, x[0]),
    "jvp": lambda f, p, x: func.jvp(f, (p, x[0]), (p, x[1])),
    "hessian": lambda f, p, x: func.hessian(f)(p, x[0]),
    "per_sample": lambda f, p, x: torch.vmap(func.grad(f), (None, 0))(p, x),
    "ensemble": lambda f, p, x: func.grad(lambda p: torch.vmap(f)(p, x).sum())(
        {name: torch.stack([each, 2 * each]) for name, each in p.items()}
    ),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_of_a_functional_call(op, transform):
    def found(model):
        parameters = {name: 1.5 * each.detach() for name, each in model.eval().named_parameters()}
        return TRANSFORMS[transform](lambda p, x: func.functional_call(model, p, (x,)).sin().sum(), parameters, x)

    x = batch(2)
    assert_close(*map(found, models(op, mlp(Averaging(), nn.BatchNorm1d(3)))))


@pytest.mark.parametrize("op", [Derived, ByAutograd])
def test_autograd_of_every_order_and_batched(op):
    def found(model):
        weight, result = model.net[0].weight, model(x).sin().sum(0)
        rows = torch.autograd.grad(result, weight, torch.eye(3).double(), retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(result.sum(), weight, create_graph=True)
        return rows, torch.autograd.grad(first.square().sum(), weight)

    x = batch()
    assert_close(*map(found, models(op, mlp())))


def test_a_rule_that_runs_autograd_under_functionalize():
    def gradients(model):
        return func.functionalize(func.vmap(func.grad(lambda x: model(x).sum())))(x)

    x = batch()
    assert_close(*map(gradients, models(ByAutograd, mlp())))


def test_a_rule_that_runs_autograd_has_no_silent_second_derivative():
    class Surrogate(ByAutograd, surrogate=True):
        pass

    net = mlp().double()
    (first,) = torch.autograd.grad(Surrogate.apply(batch(), net).sum(), net[0].weight, create_graph=True)
    with pytest.raises(MissingRuleError, match="no higher derivative"):
        (first * net[0].weight).sum().backward()


def test_backward_need_not_enable_grad_to_call_the_module():
    class Once(Op):
        def forward(self, y: NoGrad[Tensor], net: nn.Module) -> Tensor:
            return net(y)

        def backward(self, grad, y, net, shapes):
            assert shapes.net == {"0.weight": (3, 3), "0.bias": (3,), "2.bias": (3,)}
            return dict(zip(shapes.net, torch.autograd.grad(net(y), list(net.parameters()), grad)))

    net, y = mlp().double(), batch()
    assert_close(*(torch.autograd.grad(result.sum(), net[0].weight) for result in (Once.apply(y, net), net(y))))


def test_vmap_makes_one_call_unless_a_buffer_is_updated():
    net, calls = mlp(Averaging()).double().eval(), []
    net.register_forward_hook(lambda *_: calls.append(1))
    torch.vmap(Derived.apply, (0, None))(batch(5), net)
    assert len(calls) == 2


def test_a_buffer_or_an_attribute_that_requires_grad_gets_its_gradient():
    class Conditioned(Averaging):
        def forward(self, x):
            return x * self.mask * self.context

    net, x = Conditioned().eval(), torch.ones(3)
    net.mask, net.context = tensors = [torch.rand(3, requires_grad=True) for _ in range(2)]
    assert_close(*(torch.autograd.grad(f(x, net).sum(), tensors) for f in (Derived.apply, plain)))


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))
        first, second, third, fourth, fifth = self.layers
        self.helper = types.SimpleNamespace(layer=fifth)
        self.steps = [first, second.forward, lambda x: third(x), functools.partial(torch.mul, other=fourth.bias)]
        fourth.weight = None

    def forward(self, x):
        return functools.reduce(lambda x, step: step(x), self.steps, self.helper.layer(x))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("op", [Derived, ByAutograd])
@pytest.mark.parametrize(
    "make",
    [
        Indirect,
        lambda: Recurrent(3, 3),
        lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
        lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
        lambda: nn.Sequential(torch.compile(nn.Linear(3, 3), backend="eager")),
    ],
    ids=["indirect", "lstm", "spectral_norm", "pruned", "compiled"],
)
def test_modules_that_refer_to_their_own_members(op, make):
    def model(function):
        torch.manual_seed(0)
        return Model(function, make().double())

    assert_same_steps(model(op.apply), model(plain), 2)


def test_modules_in_structures_and_without_gradients():
    class Several(Op):
        def forward(self, x: Tensor, nets: list[nn.Linear], fixed: NoGrad[nn.Module], last: nn.Module = None) -> Tensor:
            for net in filter(None, [*nets, fixed, last]):
                x = net(x)
            return x

    x, (a, b, fixed) = torch.ones(3), (nn.Linear(3, 3) for _ in range(3))
    for last in (None, a):
        found = torch.autograd.grad(
            Several.apply(x, [a, b], fixed, last).sum(), [a.weight, b.bias, fixed.bias], allow_unused=True
        )
        expected = torch.autograd.grad(Several().forward(x, [a, b], fixed, last).sum(), [a.weight, b.bias])
        assert_close(found, (*expected, None))
    with pytest.raises(ArgumentError, match=r"nets\[i\] must be a Linear"):
        Several.apply(x, [nn.Tanh()], fixed)


def test_a_buffer_that_the_op_itself_updates_needs_mut():
    class Counts(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            net.mask += 1
            return x * net.mask

    class Declared(Op):
        def forward(self, x: Tensor, net: Mut[nn.Module]) -> Tensor:
            return Counts.forward(self, x, net)

    x, net = torch.ones(3, requires_grad=True), Averaging()
    Declared.apply(x, net).sum().backward()
    assert x.grad.tolist() == net.mask.tolist() == [2, 2, 2]
    with pytest.raises(ContractError, match=r"(?s)updated the buffer net\.mask.*Mut\[nn\.Module\]"):
        Counts.apply(x, net)
    with pytest.raises(ContractError, match=r"buffer net\.mean, which is torch.float32\[3\], by torch.float64\[3\]"):
        Derived.apply(batch(), net)


def test_state_that_an_op_cannot_keep_is_reported():
    class Twice(Op):
        def forward(self, x: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
            return second(first(x))

    class Remembers(Averaging):
        def forward(self, x):
            self.mean = self.mean + x
            return self.mean.sin()

    class Counts(nn.Module):
        def forward(self, x):
            self.last = x
            return x.sin()

    x, net = torch.ones(3, requires_grad=True), Averaging()
    with pytest.raises(ContractError, match="also hold in another place"):
        Twice.apply(x, net, net)
    with pytest.raises(ContractError, match=r"net\.mean a value with a history"):
        Derived.apply(x, Remembers()).sum().backward()
    with pytest.warns(declop.DeclopWarning, match=r"assigned to net\.last, which is lost"):
        Derived.apply(x, Counts())
    net.mean = x
    with pytest.raises(ArgumentError, match="buffer mean, which requires grad"):
        Derived.apply(x, net)


def test_autograd_inside_backward_stays_out_of_the_callers_graph():
    class Accumulates(Derived):
        def backward(self, grad, x, net):
            with torch.enable_grad():
                plain(x, net).backward(grad)
            return x.grad, {name: each.grad for name, each in net.named_parameters()}

    assert_same_steps(*models(Accumulates, mlp()))


def test_the_flop_counter_sees_the_module():
    ours, theirs = models(Derived, mlp())
    x = batch()
    with FlopCounterMode(display=False) as counter:
        found = step(ours, x)
    assert_close(found, step(theirs, x))
    assert counter.get_total_flops() > 0


def test_conjugation_is_kept_under_a_dispatch_mode():
    class Forwarding(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    net, x = nn.Linear(3, 3, dtype=torch.complex128), torch.randn(4, 3, dtype=torch.complex128)
    expected = torch.autograd.grad(plain(x, net).abs().sum(), net.weight)
    with Forwarding():
        assert_close(torch.autograd.grad(ByAutograd.apply(x, net).abs().sum(), net.weight), expected)


def test_an_exception_leaves_the_module_as_it_was():
    class Fails(Derived):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            net(x)
            net.eval().add_module("more", nn.Tanh())
            net[0].weight = None
            raise KeyError("oops")

    ours, theirs = models(Derived, mlp(nn.BatchNorm1d(3)))
    before = [*ours.parameters(), *ours.buffers()]
    with pytest.raises(KeyError, match="oops"):
        Fails.apply(batch(), ours.net)
    assert list(map(id, before)) == list(map(id, [*ours.parameters(), *ours.buffers()]))
    assert_same_steps(ours, theirs, 1)


def test_two_threads_inside_backward_at_once():
    class Waits(Derived):
        def backward(self, grad, x, net):
            barrier.wait(timeout=60)
            assert shared[0].weight is weight
            return by_autograd(grad, x, net)

    def gradient(function, x):
        return torch.autograd.grad(function(x, shared).sum(), weight)

    barrier, shared, xs = threading.Barrier(2), mlp().double(), batch(2)
    weight = shared[0].weight
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(functools.partial(gradient, Waits.apply), xs))
    assert_close(found, [gradient(plain, x) for x in xs])


def test_the_module_is_not_kept():
    net = mlp().double()
    Derived.apply(batch(), net).sum().backward()
    references = weakref.ref(net), weakref.ref(net[0].weight)
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_dropout_needs_random():
    class Draws(Derived, random=True):
        pass

    ours, theirs = models(Draws, mlp(nn.Dropout()))
    x = batch()
    assert_close(*(torch.manual_seed(1) and step(model, x) for model in (ours, theirs)))
    with pytest.raises(MissingRuleError, match="random=True"):
        step(Model(Derived.apply, ours.net), x)


def test_check_and_the_other_tools():
    class Halved(Derived):
        def backward(self, grad, x, net):
            dx, named = by_autograd(grad, x, net)
            return dx, {name: each / 2 for name, each in named.items()}

    net = mlp(nn.BatchNorm1d(3, affine=False)).double()  # With a strided weight, torch's own gradient is wrong.
    check(ByAutograd, batch(), net, only=["backward", "layouts"])
    with pytest.raises(AssertionError, match="net_parameters"):
        check(Halved, batch(), net, only="backward")
    assert "backward" in str(declop.explain(ByAutograd, batch(), net))
    with declop.record() as calls:
        Derived.apply(batch(), net)
    check(Derived, calls=calls, only="kernels")


def test_wrong_uses():
    with pytest.raises(DefinitionError, match="Make net an argument of forward"):

        class Field(Op):
            net: nn.Module

            def forward(self, x: Tensor) -> Tensor: ...

    with pytest.raises(DefinitionError, match="cannot be returned"):

        class Returns(Op):
            def forward(self, x: Tensor) -> nn.Module: ...

    with pytest.raises(DefinitionError, match="Drop the mark"):

        class Workspace(Op):
            def forward(self, x: Tensor, net: declop.Scratch[nn.Module]) -> Tensor: ...

    class Forgets(Derived):
        def backward(self, grad):
            return grad, {"0.weight": None}

    with pytest.raises(ContractError, match=r"left out the gradient of net\['0.bias'\]"):
        step(Model(Forgets.apply, mlp().double()), batch())
    with pytest.raises(ArgumentError, match=r"net must be an nn\.Module"):
        Derived.apply(batch(), torch.sin)
    with pytest.raises(ArgumentError, match="Call it once first"):
        Derived.apply(batch(), nn.LazyLinear(3))
