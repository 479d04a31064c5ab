"""State that `forward` reads changes before the backward pass. The gradient is that of plain code, or an error."""

import collections
import contextvars
import dataclasses
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from declop import ContractError, HigherOrderOp, MissingRuleError, Mut, Op, Opaque

from .test_second_run import op_of
from .tools import every_path, grad, leaf

SCALE = 2.0
OVERWRITTEN = r"(?s)reads a tensor of shape \(3,\) outside its arguments, which has been modified.*after the backward"


@dataclasses.dataclass(slots=True)
class WithSlots:
    scale: object


class Settings:
    def __init__(self, scale):
        self._scale = scale

    @property
    def scale(self):
        return self._scale

    def scaled(self, x):
        return x * self._scale


# Each of these gives a function that reads a variable, and a function that assigns to it.


def in_global(value):
    assign = functools.partial(setattr, sys.modules[__name__], "SCALE")
    assign(value)
    return lambda: SCALE, assign


def in_closure(value):
    def assign(new):
        nonlocal value
        value = new

    return lambda: value, assign


def in_dict(value):
    table, key = {"inner": {3: value}}, 3
    return lambda: table["inner"][key], functools.partial(table["inner"].__setitem__, key)


def in_list(value):
    items = ([None, value],)
    return lambda: items[0][1], functools.partial(items[0].__setitem__, 1)


def in_attribute(value, make=lambda value: types.SimpleNamespace(scale=value), name="scale"):
    holder = make(value)
    return lambda: holder.scale, functools.partial(setattr, holder, name)


def in_slot(value):
    return in_attribute(value, WithSlots)


def in_property(value):
    return in_attribute(value, Settings, "_scale")


def in_class(value):
    return in_attribute(value, lambda value: type("Config", (), {"scale": value}))


def in_base_class(value):
    base = type("Config", (), {"scale": value})
    holder = type("Derived", (base,), {})()
    return lambda: holder.scale, functools.partial(setattr, base, "scale")


def in_module(value):
    holder = types.ModuleType("settings")
    holder.scale = value
    return lambda: holder.scale, functools.partial(setattr, holder, "scale")


def in_bound_method(value):
    holder = Settings(value)
    return functools.partial(holder.scaled, 1), functools.partial(setattr, holder, "_scale")


def in_replaced_object(value):
    read, assign = in_closure(Settings(value))
    return lambda: read().scale, lambda new: assign(Settings(new))


def behind_a_decorator(value):
    read, assign = in_closure(value)
    return torch.no_grad()(read), assign


def in_another_op(value):
    read, assign = in_closure(value)

    class Inner(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * read()

    return lambda: Inner.apply(torch.ones(3, dtype=torch.float64)), assign


HOLDERS = [in_global, in_closure, in_dict, in_list, in_attribute, in_slot, in_property, in_class, in_base_class]
HOLDERS += [in_module, in_bound_method, in_replaced_object, behind_a_decorator, in_another_op]
every_holder = pytest.mark.parametrize("holder", HOLDERS)


def trained(function):
    for _ in range(5):
        function(leaf()).sum().backward()
    return function


def constant(value=2.0):
    return torch.full((3,), value, dtype=torch.float64)


@every_path
@every_holder
@pytest.mark.parametrize("make", [float, constant])
def test_each_call_is_differentiated_with_the_values_that_it_saw(path, holder, make):
    read, assign = holder(make(2))
    with path():
        op, x = op_of(lambda x: (x * read()).sin()), leaf()
        for steps in range(3):
            assign(make(2))
            first = op(x)
            assign(make(3))
            second = op(x)
            assign(make(4 + steps))
            assert_close(grad(first + second, x), 2 * (2 * x).cos() + 3 * (3 * x).cos())
            assert_close(constant(1) * read(), constant(4 + steps))


@every_holder
def test_an_overwritten_tensor_raises(holder):
    read, _ = holder(scale := constant())
    y = trained(op_of(lambda x: (x * read()).sin()))(leaf())
    scale.add_(1)
    with pytest.raises(MissingRuleError, match=OVERWRITTEN):
        y.sum().backward()


@pytest.mark.parametrize(
    "body",
    [
        lambda x, t: x.clamp(max=t),
        lambda x, t: x * t[0].item(),
        lambda x, t: x * t.tolist()[0],
        lambda x, t: x * t.exp()[1:].sum(),
        lambda x, t: x * torch.zeros(3).copy_(t),
        lambda x, t: x[t.long() % 3],
    ],
    ids=["threshold", "item", "tolist", "computed", "copied", "index"],
)
@pytest.mark.parametrize("way", ["backward", "create_graph", "vjp"])
def test_every_way_from_an_overwritten_tensor_to_the_gradient(body, way):
    table = constant()
    op, x = trained(op_of(lambda x: body(x, table))), leaf()
    y, pull_back = torch.func.vjp(op, x) if way == "vjp" else (op(x), None)
    table.add_(100)
    with pytest.raises(MissingRuleError, match=OVERWRITTEN):
        pull_back(y) if pull_back else grad(y, x, create_graph=way == "create_graph")


@pytest.mark.parametrize(
    "body",
    [
        lambda x, t: x.sin() + t,
        lambda x, t: x.sin() * torch.ones_like(t),
        lambda x, t: x.sin() if t.shape == (3,) else t,
        lambda x, t: x.sin() * t.fill_(1).clone(),
    ],
    ids=["added", "template", "unused", "workspace"],
)
def test_an_overwritten_tensor_that_the_gradient_does_not_need(body):
    table = constant()
    op, x = trained(op_of(lambda x: body(x, table))), leaf()
    y = op(x) + op(x)
    table.add_(1)
    assert_close(grad(y, x), 2 * x.cos())


@every_path
@pytest.mark.parametrize("as_field", [False, True])
def test_an_opaque_object(path, as_field):
    class Given(Op):
        def forward(self, x: Tensor, settings: Opaque[Settings]) -> Tensor:
            return settings.scaled(x).sin()

    class Held(Op):
        settings: Opaque[Settings]

        def forward(self, x: Tensor) -> Tensor:
            return self.settings.scaled(x).sin()

    with path():
        for settings in [Settings(0), Settings(0)] * 3:
            settings._scale = 2
            y = Held(settings=settings)(x := leaf()) if as_field else Given.apply(x := leaf(), settings)
            settings._scale = 3
            assert_close(grad(y, x), 2 * (2 * x).cos())


class Scaling(nn.Module):
    def forward(self, x):
        return (x * SCALE).sin()


def test_a_global_that_a_module_argument_reads(monkeypatch):
    class Run(Op):
        def forward(self, x: Tensor, module: nn.Module) -> Tensor:
            return module(x)

    monkeypatch.setitem(globals(), "SCALE", 2.0)
    module = nn.Sequential(Scaling())
    y = trained(lambda x: Run.apply(x, module))(x := leaf())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_close(grad(y, x), 2 * (2 * x).cos())


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[1], "negative_slope", 0.5),
        lambda net: setattr(net[0], "weight", nn.Parameter(torch.zeros(3, 3).double(), requires_grad=False)),
        lambda net: net.__setitem__(1, nn.Tanh()),
        lambda net: net.train(),
    ],
    ids=["attribute", "parameter", "layer", "mode"],
)
def test_a_frozen_module(change):
    net = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(), nn.Dropout()).double().requires_grad_(False).eval()
    x = leaf(-5.0, 2.0, 3.0)
    y, expected = trained(op_of(lambda x: net(x) + net(-x)))(x), grad(net(x) + net(-x), x)
    change(net)
    assert_close(grad(y, x), expected)


@every_path
def test_a_written_jvp_and_a_write(path):
    read, assign = in_closure(2)

    class WithJvp(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x * read()).sin()

        def jvp(self, tangents, x):
            return tangents.x * read() * (x * read()).cos()

    class Writes(Op):
        def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
            return x.mul_(read()).sin_()

    with path():
        y = WithJvp.apply(x := leaf()) + Writes.apply(x * 1)
        assign(3)
        assert_close(grad(y, x), 4 * (2 * x).cos())


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from(HOLDERS[:-1]), st.booleans())
def test_a_chain_of_calls_has_the_derivatives_of_plain_code(scales, holder, is_transformed):
    read, assign = holder(1)

    def body(x):
        return (x * read()).sin()

    def chain(function, x):
        for scale in scales:
            assign(scale)
            x = function(x)
        assign(0)
        return x.sum()

    def derivatives(function):
        if is_transformed:
            return torch.func.jacrev(torch.func.grad(functools.partial(chain, function)))(leaf())
        first = grad(chain(function, x := leaf()), x, create_graph=True)
        return first, grad(first, x)

    assert_close(derivatives(trained(op_of(body))), derivatives(body))


def test_a_variable_that_gets_an_object_later():
    read, assign = in_closure(None)
    op = trained(op_of(lambda x: x if read() is None else x * read().scale))
    assign(settings := WithSlots(2))
    y = op(x := leaf())
    settings.scale = 3
    assert_close(grad(y, x), constant(2))
    assign(None)
    assert_close(grad(op(x), x), constant(1))


def test_a_retained_graph_keeps_the_old_values():
    read, assign = in_closure(2)
    y = trained(op_of(lambda x: x * read()))(x := leaf())
    for value in (2, 3, 4):
        assign(value)
        assert_close(grad(y, x, retain_graph=True), constant(2))


def test_the_backward_of_a_function_inside_sees_the_new_value():
    settings = {"scale": 2, "reversal": 1}

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -grad * settings["reversal"])

    y = trained(op_of(lambda x: Reverse.apply(x * settings["scale"])))(x := leaf())
    settings.update(scale=3, reversal=5)
    assert_close(grad(y, x), constant(-10))


def test_a_cache_that_a_later_call_grows():
    state = {"table": torch.zeros(0)}

    def body(x):
        if len(state["table"]) < len(x):
            state["table"] = torch.arange(len(x))
        return x * state["table"][: len(x)]

    op, short, long = trained(op_of(body)), leaf(), leaf(1.0, 2.0, 3.0, 4.0)
    (op(short).sum() + op(long).sum()).backward()
    assert (short.grad.tolist(), long.grad.tolist()) == ([0, 1, 2], [0, 1, 2, 3])
    assert len(state["table"]) == 4


def test_nothing_is_kept_alive_after_the_backward_pass():
    read, assign = in_closure(Settings(scale := constant()))
    y, alive = trained(op_of(lambda x: x * read().scale))(leaf()), weakref.ref(scale)
    y.sum().backward()
    assign(None)
    del scale
    gc.collect()
    assert alive() is None and y.grad_fn is not None


@every_path
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [2], lambda held: held[-1], lambda held: held.append(3)),
        (lambda: [2] * 1000, lambda held: held[-1], lambda held: held.append(3)),
        (lambda: [1, 1], sum, list.clear),
        (lambda: collections.deque([2], 1), sum, lambda held: held.append(3)),
        (set, lambda held: 3 if "on" in held else 2, lambda held: held.add("on")),
        (dict, lambda held: held.get((0, 1), 2), lambda held: held.update({(0, 1): 3})),
        (lambda: {1: 2, 2: 3}, lambda held: next(iter(held.values())), lambda held: held.pop(1)),
        (lambda: np.ones((2, 2))[:, 0], np.sum, lambda held: held.fill(3)),
    ],
    ids=["appended", "long", "cleared", "deque", "set", "new key", "order", "array"],
)
def test_a_container_that_changes(path, make, read, change):
    held, expected = make(), make()
    with path():
        y = op_of(lambda x: x * read(held))(x := leaf())
        change(held), change(expected)
        assert_close(grad(y, x), constant(2))
    assert repr(held) == repr(expected)


@pytest.mark.parametrize("plain_first", [False, True])
@pytest.mark.parametrize("keywords", [{}, {"recompute": False}])
def test_a_cached_parametrization_of_a_module_argument(plain_first, keywords):
    class Step(Op, **keywords):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(x).tanh()

    net = parametrizations.weight_norm(nn.Linear(3, 3)).double()

    def gradients(step):
        with parametrize.cached():
            h = net(step(step(net(constant()) if plain_first else constant(), net), net))
            return torch.autograd.grad(h.sum(), list(net.parameters()))

    assert_close(gradients(Step.apply), gradients(lambda x, net: net(x).tanh()))


def test_an_op_that_reads_no_variable_takes_no_snapshot():
    class Plain(Op):
        scale: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.scale)

    assert not hasattr(trained(Plain.apply)(leaf()).grad_fn, "outside")
    assert hasattr(trained(op_of(lambda x: x * SCALE))(leaf()).grad_fn, "outside")


def test_an_instance_that_comes_to_hide_the_default_of_its_class():
    settings = type("Config", (), {"scale": 2})()
    y = trained(op_of(lambda x: x * settings.scale))(x := leaf())
    settings.scale = 3
    assert_close(grad(y, x), constant(2))


def test_state_that_forward_assigns_to_keeps_its_newest_value():
    meter = types.SimpleNamespace(peak=0.0)

    def body(x):
        meter.peak = max(meter.peak, x.detach().max().item())
        return x / meter.peak

    op, small, large = trained(op_of(body)), leaf(4.0), leaf(8.0)
    y = op(small) + op(large)
    meter.peak = 0.0
    y.backward()
    assert (small.grad.item(), large.grad.item(), meter.peak) == (1 / 4, 1 / 8, 0)


# State that no snapshot restores.


def through_data():
    scale = constant()
    return lambda: scale, lambda: scale.data.add_(1)


def in_context_variable():
    scale = contextvars.ContextVar("scale", default=2.0)
    return scale.get, lambda: scale.set(3.0)


def in_scheduler():
    optimizer = torch.optim.SGD([constant()], lr=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda: scheduler.get_last_lr()[0], lambda: (optimizer.step(), scheduler.step())


def beside_a_kernel(body):
    class WithKernel(Op):
        def forward(self, x: Tensor) -> Tensor:
            return body(x)

        def cpu(self, x):
            return body(x)

    return WithKernel.apply


def higher_order(body):
    class Call(HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x)

    return functools.partial(Call.apply, body)


@every_path
@pytest.mark.parametrize("holder", [through_data, in_context_variable, in_scheduler])
@pytest.mark.parametrize("make", [op_of, beside_a_kernel, higher_order])
@pytest.mark.parametrize("rows", [1, 3000])
def test_other_state_that_changes_is_an_error_on_any_call(path, holder, make, rows):
    read, change = holder()
    with path():
        op, x = trained(make(lambda x: (x * read()).sin())), leaf().expand(rows, 3)
        assert_close(grad(op(x), x), 2 * (2 * x).cos())
        y = op(x)
        change()
        with pytest.raises(MissingRuleError, match="had other results than the first"):
            grad(y, x)


def test_a_schedule_that_forward_starts_to_advance_is_an_error():
    schedule = types.SimpleNamespace(step=0)

    def body(x):
        schedule.step += 1
        return x * max(1, schedule.step - 100)

    op = trained(op_of(body))
    schedule.step = 100
    with pytest.raises(MissingRuleError, match="state that has changed, and that declop cannot restore"):
        op(leaf()).sum().backward()


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_kernel_may_differ_from_a_forward_that_reads_state(noise):
    read, generator = in_closure(2)[0], np.random.default_rng(0)

    class Coarse(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x * read()).sin()

        def cpu(self, x):
            return (x * read()).sin().round() + noise * generator.random()

    for _ in range(6):
        assert_close(grad(Coarse.apply(x := leaf()), x), 2 * (2 * x).cos())


def test_a_cached_parametrization_that_updates_a_buffer_is_refused():
    class Step(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(net(x))

    net = parametrizations.spectral_norm(nn.Linear(3, 3)).double()
    with parametrize.cached():
        with pytest.raises(ContractError, match=r"(?s)updates net.parametrizations.weight.0._u each.*recompute=False"):
            Step.apply(constant(), net)
        assert_close(Step.apply(constant(), net.eval()), net(net(constant())))


def test_state_of_unusual_types_is_left_alone():
    class Computed(dict):
        def get(self, key, default=None):
            return [dict.get(self, key, default)]

        def __setitem__(self, key, value):
            raise TypeError("frozen")

    class Strict(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func.__name__ == "__get__", "it supports only attributes"
            return super().__torch_function__(func, types, args, kwargs)

    with torch.inference_mode():
        inference = constant()
    settings, others = Computed(scale=2), [constant().as_subclass(Strict), inference, nn.LazyLinear(3), np.zeros(())]
    op, x = trained(op_of(lambda x: x * settings.get("scale")[0] * bool(others))), leaf()
    y = op(x) + op(x)
    others.append(None)
    assert_close(grad(y, x), constant(4))
