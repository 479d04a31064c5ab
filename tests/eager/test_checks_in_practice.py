"""The checks on an op's first calls leave a correct op as it is, and report the mistakes that people really make."""

import collections
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor, func, nn
from torch.testing import assert_close

from declop import DeclopWarning, MissingRuleError, Op, WithResiduals

from .test_second_run import MODES, op_of, reverse, runner
from .tools import grad, leaf


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_module_runs_and_its_parameters_are_reported():
    run, x = runner(), leaf(-1.0, 2.0)
    assert grad(run(x, torch.jit.script(nn.ReLU())), x).tolist() == [0, 1]
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        run(x, torch.jit.script(nn.Linear(2, 1).double()))


def test_an_op_may_mention_objects_that_cannot_be_inspected():
    class Lazy(dict):
        def values(self):
            raise OSError("not loaded")

    class Slots:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    objects = [Lazy(), Slots(), weakref.proxy(nn.Identity())]
    assert grad(op_of(lambda x: x * len(objects) * (x.item() > 0))(x := leaf(1.0)), x).tolist() == [3]


def test_an_extra_run_leaves_every_kind_of_state_as_it_was():
    tensor, array, counter, log = torch.zeros(()), np.zeros(1), collections.Counter(calls=0), []
    holder, generator, count = types.SimpleNamespace(calls=0), random.Random(0), 0

    class Count(Op):
        def forward(self, x: Tensor) -> Tensor:
            nonlocal count
            count, holder.calls = count + 1, holder.calls + 1
            tensor.add_(1)
            array[0] += 1
            counter["calls"] += 1
            log.append((generator.random(), x.requires_grad)[0])
            return x * 2

        def backward(self, grad):
            return grad * 2

    for _ in range(3):
        Count.apply(leaf())
    assert [count, holder.calls, tensor.item(), array[0]] == [3] * 4 and counter == {"calls": 3}
    fresh = random.Random(0)
    assert log == [fresh.random() for _ in range(3)]


@pytest.mark.parametrize("keyword", ["random", "effects"])
def test_an_op_that_draws_or_has_effects_never_runs_twice(keyword, capsys):
    class Noise(Op, **{keyword: True}):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            print(x.requires_grad)
            return WithResiduals(x * (noise := torch.tensor(np.random.rand())), noise)

        def backward(self, grad, residuals):
            return grad * residuals

    np.random.seed(0)
    assert Noise.apply(leaf(1.0)).item() == pytest.approx(np.random.RandomState(0).rand())
    assert len(capsys.readouterr().out.split()) == 1


@pytest.mark.parametrize("keywords", [{}, {"random": True}])
def test_a_kernel_that_needs_grad_mode_off_runs_once_and_is_still_checked(keywords, capsys):
    weight, bias = leaf(), leaf()

    class Layer(Op, **keywords):
        def forward(self, x: Tensor) -> Tensor:
            print("ran")
            return torch.mul(x, torch.from_numpy((weight * 2).numpy()), out=torch.empty_like(x)) + bias

        def backward(self, grad):
            return grad * 2 * weight

    with pytest.warns(DeclopWarning, match="not among its arguments"):
        assert Layer.apply(leaf()).tolist() == [3, 10, 21]
    assert capsys.readouterr().out == "ran\n"


def test_the_values_that_a_check_makes_up_stay_out_of_the_users_records():
    seen = []
    reverse(op_of(lambda x: (seen.append(x.max().item()), x * 2)[1]), leaf())
    assert seen == [3, 3]


@pytest.mark.parametrize("mode", ["backward", "grad", "jvp"])
@pytest.mark.parametrize("keywords", [{}, {"random": True}, {"recompute": False}])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: nn.LayerNorm(3, dtype=x.dtype)(x) * x,
        lambda x: x / x.detach().abs().max().item(),
        lambda x: x * torch.tensor(x.detach().tolist()),
        lambda x: x * torch.as_tensor(x) * x.new_tensor([1.0, 2.0, 3.0]) * torch.full_like(x, 2.0),
        lambda x: ([x.sum().item()], x * x)[1],
        lambda x: x * (x > x.mean().item()),
        lambda x: x * x + torch.ones_like(x * x[0].item()),
    ],
    ids=["own module", "detached", "detached list", "factories", "logged", "compared", "template"],
)
def test_correct_ops_are_not_reported(body, keywords, mode):
    assert_close(MODES[mode](op_of(body, **keywords), leaf().detach()), MODES[mode](body, leaf().detach()))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("mode", ["backward", "jvp"])
@pytest.mark.parametrize("keywords", [{}, {"random": True}, {"effects": True}, {"recompute": False}])
@pytest.mark.parametrize(
    ("function", "body"),
    [
        ("Tensor.item", lambda x: (x * x[0].item()).sin()),
        ("Tensor.item", lambda x: x * torch.full_like(x, x[0].item())),
        ("Tensor.tolist", lambda x: x * torch.tensor(x.tolist())),
        ("torch.tensor", lambda x: x * torch.tensor([x[1], x[0], x[2]])),
    ],
)
def test_numbers_that_lose_a_derivative_are_reported(function, body, keywords, mode):
    with pytest.warns(DeclopWarning, match=rf"leave torch through {function}\(\)") as caught:
        MODES[mode](op_of(body, **keywords), leaf().detach())
    assert [each.filename for each in caught if each.category is DeclopWarning] == [__file__]


@pytest.mark.parametrize("keywords", [{}, {"random": True}])
def test_a_tensor_in_the_place_of_a_number_is_reported(keywords):
    with pytest.warns(DeclopWarning, match="leave torch through torch.linspace"):
        reverse(op_of(lambda x: x * torch.linspace(0, x[1], 3), **keywords), leaf())


def test_a_parameter_with_a_tangent_is_reported():
    run = runner()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(1, 1, bias=False)

        def forward(self, x):
            return run(x, self.inner)

    model = Model()
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        func.jacfwd(lambda w: func.functional_call(model, {"inner.weight": w}, torch.ones(1)))(torch.ones(1, 1))


@pytest.mark.parametrize("as_buffer", [True, False])
def test_statistics_that_are_assigned_twice_are_reported_but_a_kept_result_is_not(as_buffer):
    class Average(nn.Module):
        def __init__(self, decay):
            super().__init__()
            self.decay = decay
            (self.register_buffer if as_buffer else self.__setattr__)("mean", torch.zeros(()))

        def forward(self, x):
            self.mean = x.detach().mean() + (self.decay * self.mean if self.decay else 0)
            return x * 2

    run, keeper, x = runner(), Average(0), leaf()
    grad(run(x, keeper) + run(x * 2, keeper), x)
    with pytest.warns(DeclopWarning, match="a second time"):
        grad(run(x, Average(0.9)), x)


@pytest.mark.parametrize("generator", [np.random, random, np.random.default_rng(0)])
def test_a_draw_that_a_zero_hides_raises_on_every_call(generator):
    f = op_of(lambda x: 1 + x * generator.random())
    for _ in range(6):
        with pytest.raises(MissingRuleError, match="random=True"):
            reverse(f, leaf(0.0))


def test_a_draw_that_is_seeded_or_does_not_reach_the_result_is_accepted():
    generator = random.Random()

    def seeded(x):
        generator.seed(int(x.numel()))
        return x * generator.random()

    for body in (seeded, lambda x: (random.random(), x * 2)[1]):
        f = op_of(body)
        for x in (leaf(0.0), leaf(), leaf(0.0)):
            generator.seed(9)
            assert_close(reverse(f, x), reverse(body, x))


@pytest.mark.parametrize("reach", ["opaque", "closure"])
@pytest.mark.parametrize(("change", "message"), [("train", "a second time"), ("requires_grad_", "not among its")])
def test_a_module_that_changes_after_the_first_calls_is_checked_again(change, message, reach):
    net, run = nn.Sequential(nn.BatchNorm1d(3)).requires_grad_(False).eval(), runner()
    f, x = op_of(net) if reach == "closure" else lambda x: run(x, net), torch.randn(4, 3)
    for _ in range(5):
        reverse(f, x)
    getattr(net[0], change)()
    with pytest.warns(DeclopWarning, match=message):
        reverse(f, x)
