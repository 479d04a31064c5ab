"""State that `forward` reads changes before the backward pass. On any call, a gradient that would be wrong raises."""

import contextlib
import contextvars
import functools
import os
import types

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
CHANGED = "a second run of forward, which gives the derivative, had other results than the first"


def constant(value=2.0):
    return torch.full((3,), value, dtype=torch.float64)


def trained(function):
    for _ in range(5):
        function(leaf()).sum().backward()
    return function


# Each of these gives a function that reads some state, and a function that changes it.


def in_tensor():
    scale = constant()
    return lambda: scale, lambda: scale.add_(1)


def in_array():
    scale = np.full(10000, 2.0)
    return lambda: scale[-1], lambda: scale.fill(3)


def in_growing_list():
    scales = [2.0]
    return lambda: scales[-1], lambda: scales.append(3.0)


def in_hook():
    layer = nn.Identity()
    handle = layer.register_forward_hook(lambda module, args, output: 2 * output)
    return lambda: layer(constant(1)), handle.remove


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
@pytest.mark.parametrize(
    "holder", [in_array, in_growing_list, in_hook, through_data, in_context_variable, in_scheduler]
)
@pytest.mark.parametrize("make", [op_of, beside_a_kernel, higher_order])
@pytest.mark.parametrize("rows", [1, 3000])
def test_state_that_starts_to_change_late(path, holder, make, rows):
    read, change = holder()
    with path():
        op, x = trained(make(lambda x: (x * read()).sin())), leaf().expand(rows, 3)
        assert_close(grad(op(x), x), 2 * (2 * x).cos())
        y = op(x)
        change()
        with pytest.raises(MissingRuleError, match=CHANGED):
            grad(y, x)


class Settings:
    scale = 2.0


class ByGlobal(Op, namespace="changed_state"):
    def forward(self, x: Tensor) -> Tensor:
        return x * SCALE


class ByClass(Op, namespace="changed_state"):
    def forward(self, x: Tensor) -> Tensor:
        return x * Settings.scale


class ByEnvironment(Op, namespace="changed_state"):
    def forward(self, x: Tensor) -> Tensor:
        return x * float(os.environ["SCALE"])


class ByImport(Op, namespace="changed_state"):
    def forward(self, x: Tensor) -> Tensor:
        from .test_changed_state import SCALE

        return x * SCALE


class ByAnotherOp(Op, namespace="changed_state"):
    def forward(self, x: Tensor) -> Tensor:
        return ByGlobal.apply(x)


@pytest.mark.parametrize("op", [ByGlobal, ByClass, ByEnvironment, ByImport, ByAnotherOp])
def test_each_way_for_forward_to_name_state(op, monkeypatch):
    def assign(value):
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setattr(Settings, "scale", value)
        monkeypatch.setenv("SCALE", str(value))

    assign(2.0)
    y = trained(op.apply)(x := leaf())
    assign(3.0)
    with pytest.raises(MissingRuleError, match=CHANGED):
        grad(y, x)


@every_path
@pytest.mark.parametrize("given_as", ["argument", "field", "module", "written"])
def test_state_behind_an_argument(path, given_as, monkeypatch):
    class Scaling(nn.Module):
        def forward(self, x):
            return x * SCALE

    class Argument(Op):
        def forward(self, x: Tensor, code: Opaque[Scaling]) -> Tensor:
            return code(x)

    class Field(Op):
        code: Opaque[Scaling]

        def forward(self, x: Tensor) -> Tensor:
            return self.code(x)

    class Module(Op):
        def forward(self, x: Tensor, code: nn.Module) -> Tensor:
            return code(x)

    class Written(Op):
        def forward(self, x: Mut[Tensor], code: Opaque[Scaling]) -> Mut[Tensor]:
            return x.copy_(code(x.clone()))

    code, ops = Scaling(), {"argument": Argument, "module": Module, "written": Written}
    with path():
        y = trained(Field(code=code) if given_as == "field" else lambda x: ops[given_as].apply(x * 1, code))(
            x := leaf()
        )
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        with pytest.raises(MissingRuleError, match=CHANGED):
            grad(y, x)


def backward_of(function, x, between, **keywords):
    y = function(x)
    between()
    return grad(y, x, **keywords)


def under_hooks(function, x, between):
    with torch.autograd.graph.save_on_cpu():
        return backward_of(function, x, between)


def transformed(function, x, between):
    return torch.func.grad(lambda x: (function(x).sum(), between())[0])(x)


WAYS = [backward_of, functools.partial(backward_of, create_graph=True), under_hooks, transformed]


@given(st.sampled_from(WAYS), st.integers(0, 20), st.integers(1, 3), st.integers(1, 3))
def test_a_gradient_is_right_or_raises(way, earlier_calls, before, after):
    settings = types.SimpleNamespace(scale=before, step=0)
    op, x = op_of(lambda x: (x * settings.scale).sin() + 0 * settings.step), leaf()
    for _ in range(earlier_calls):
        op(leaf()).sum().backward()
    with pytest.raises(MissingRuleError, match=CHANGED) if before != after else contextlib.nullcontext():
        assert_close(way(op, x, lambda: vars(settings).update(scale=after, step=1)), before * (before * x).cos())
    assert vars(settings) == {"scale": after, "step": 1}


def test_other_rows_of_a_table_may_be_written():
    table, x = torch.zeros(3, 3, dtype=torch.float64), leaf()

    class Shift(Op):
        def forward(self, x: Tensor, row: int) -> Tensor:
            return (x + table[row]).sin()

    trained(lambda x: Shift.apply(x, 0))
    total = sum(Shift.apply(x, row) for row in range(3) if table[row].fill_(row) is not None)
    assert_close(grad(total, x), sum((x + row).cos() for row in range(3)))


def test_a_hook_that_saves_fewer_digits_is_no_change_of_state():
    read, _ = in_tensor()
    op, x = trained(op_of(lambda x: (x * read()).sin())), leaf(1.001, 2.002, 3.003)
    with torch.autograd.graph.saved_tensors_hooks(Tensor.bfloat16, Tensor.double):
        y = op(x)
    assert_close(grad(y, x), 2 * (2 * x.bfloat16().double()).cos())


def test_the_caller_may_overwrite_the_result():
    read, _ = in_tensor()
    assert_close(grad(trained(op_of(lambda x: x * read()))(x := leaf()).mul_(3), x), constant(6))


def test_a_schedule_that_forward_starts_to_advance_is_an_error():
    schedule = types.SimpleNamespace(step=0)

    def body(x):
        schedule.step += 1
        return x * max(1, schedule.step - 100)

    op = trained(op_of(body))
    schedule.step = 100
    with pytest.raises(MissingRuleError, match=CHANGED):
        op(leaf()).sum().backward()


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_kernel_may_differ_from_a_forward_that_reads_state(noise):
    read, generator = in_tensor()[0], np.random.default_rng(0)

    class Coarse(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (x * read()).sin()

        def cpu(self, x):
            return (x * read()).sin().round() + noise * generator.random()

    for _ in range(6):
        assert_close(grad(Coarse.apply(x := leaf()), x), 2 * (2 * x).cos())


def test_an_op_that_reads_no_state_keeps_no_outputs():
    class Plain(Op):
        scale: float = 2.0

        def forward(self, x: Tensor) -> Tensor:
            return torch.sin(x * self.scale) + nn.functional.relu(x)

    assert not hasattr(trained(Plain.apply)(leaf()).grad_fn, "first_outputs")
    assert trained(ByGlobal.apply)(leaf()).grad_fn.first_outputs is not None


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


def test_a_cached_parametrization_that_updates_a_buffer_is_refused():
    class Step(Op):
        def forward(self, x: Tensor, net: nn.Module) -> Tensor:
            return net(net(x))

    net = parametrizations.spectral_norm(nn.Linear(3, 3)).double()
    with parametrize.cached():
        with pytest.raises(ContractError, match=r"(?s)updates net.parametrizations.weight.0._u each.*recompute=False"):
            Step.apply(constant(), net)
        assert_close(Step.apply(constant(), net.eval()), net(net(constant())))


@pytest.mark.parametrize("size", [0, 3, 3000])
@pytest.mark.parametrize(
    "finish",
    [
        Tensor.half,
        Tensor.bfloat16,
        lambda y: y.to(torch.float8_e4m3fn),
        lambda y: torch.complex(y, y).conj(),
        lambda y: y.expand(2, -1).t(),
        lambda y: y.masked_fill(torch.arange(len(y)) == 0, torch.nan),
    ],
    ids=["half", "bfloat16", "float8", "conjugate", "expanded", "NaN"],
)
def test_any_result_can_be_compared(size, finish):
    read, _ = in_growing_list()

    def gradient(function):
        y = function(x := torch.ones(size, requires_grad=True))
        return torch.autograd.grad(y, x, torch.ones(y.shape).to(y.dtype))

    op = op_of(lambda x: finish(x * read()))
    for _ in range(4):
        assert_close(gradient(op), gradient(lambda x: finish(x * 2)))
