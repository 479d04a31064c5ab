"""Objects that are passed by identity: `Opaque[...]` and generators."""

import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

from declop import ArgumentError, Op, Opaque
from tests.support import every_path

from .kinds import assert_same, compiled, t, with_gradients


class Apply(Op, namespace="opaque"):
    def forward(self, x: Tensor, fn: Opaque[Callable], **more: Opaque[Any]) -> Tensor:
        return fn(x, **more)


class Scale(Op, namespace="opaque"):
    def forward(self, x: Tensor, settings: Opaque[Any]) -> Tensor:
        return x * (settings["k"] if isinstance(settings, dict) else settings.k)


class Noise(Op, namespace="opaque"):
    def forward(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return x * torch.rand(x.shape, generator=generator, dtype=x.dtype)


class Held:
    k = 3


@every_path
def test_the_kernel_gets_the_object_itself(path):
    got, sent = [], [{}, [t()], t(), None, Held]
    with path():
        for value in sent:
            Apply.apply(t(), lambda x, value: got.append(value) or x + 1, value=value)
    assert list(map(id, got)) == list(map(id, sent))


@every_path
def test_an_object_lives_as_long_as_a_backward_pass_needs_it(path):
    x, held = t().requires_grad_(), Held()
    alive = weakref.ref(held)
    with path():
        y = Scale.apply(x, held)
        with FlopCounterMode(display=False):
            Scale.apply(x.detach(), held)
    del held
    y.sum().backward()
    assert_same(x.grad, torch.full_like(x, 3))
    del y
    gc.collect()
    assert alive() is None


def test_compiled_code_tells_objects_apart():
    counter, x, layer = CompileCounter(), t(), torch.nn.Linear(3, 3, dtype=torch.float64).requires_grad_(False)
    fast = compiled(Apply.apply, counter)
    adders = [lambda x, k=k: x + k for k in (1, 2)]
    functions = [torch.sin, *adders, layer, layer.forward, functools.partial(torch.mul, other=3)]
    for function in functions * 2:
        assert_same(fast(x, function), function(x))
    assert counter.frame_count == len(functions)


def test_an_object_may_be_made_in_compiled_code():
    def function(x, k):
        return Scale.apply(Apply.apply(x, lambda x, shift: x * k + shift, shift=1), {"k": k})

    fast, x = compiled(function), t()
    for k in (2, 3, 4):
        assert_same(fast(x, k), (x * k + 1) * k)


def test_an_object_that_compiled_code_changes_or_fills_breaks_the_graph():
    settings, x = {"k": 1}, t()

    def changes(x):
        settings["k"] = 5
        return Scale.apply(x, settings)

    def fills(x):
        return Scale.apply(x, {"k": x + 1})

    for function, expected in ((changes, x * 5), (fills, x * (x + 1))):
        with pytest.raises(Exception, match="settings is passed by identity, but it is"):
            compiled(function, "eager")(x)
        assert_same(torch.compile(function, backend="eager")(x), expected)


@pytest.mark.parametrize("settings", [{"k": 2}, types.SimpleNamespace(k=2)], ids=["item", "attribute"])
def test_a_compiled_backward_follows_changes_to_the_object(settings):
    fast, x = compiled(Scale.apply), t()
    for k in (2, 5):
        (settings if isinstance(settings, dict) else vars(settings))["k"] = k
        expected = with_gradients(lambda x, k=k: x * k, x)
        assert_same(with_gradients(lambda x: fast(x, settings), x), expected)


def test_a_compiled_backward_follows_the_weights_of_a_module():
    fast, x, layer = compiled(Apply.apply), t(), torch.nn.Linear(3, 3, dtype=torch.float64).requires_grad_(False)
    for _ in range(2):
        layer.weight.mul_(2)
        assert_same(with_gradients(lambda x: fast(x, layer), x), with_gradients(layer, x))


def test_a_field():
    class Map(Op, namespace="opaque"):
        fn: Opaque[Callable] = torch.sin

        def forward(self, x: Tensor) -> Tensor:
            return self.fn(x)

    x = t()
    fast = compiled(lambda x: Map(fn=torch.cos)(x) + Map.apply(x))
    assert_same(with_gradients(fast, x), with_gradients(lambda x: x.cos() + x.sin(), x))
    assert_same(torch.ops.opaque.map(x), x.sin())


def test_a_generator_advances_once_for_each_call():
    def twice(function):
        generator = torch.Generator().manual_seed(1)
        return with_gradients(lambda x: function(x, generator), x), generator.get_state()

    def difference(noise):
        return lambda x, generator: noise(x, generator) - 2 * noise(x, generator)

    x = t()
    expected = twice(difference(Noise().forward))
    assert_same(twice(difference(Noise.apply)), expected)
    fast, generator = compiled(difference(Noise.apply)), torch.Generator().manual_seed(1)
    assert_same((fast(x, generator), generator.get_state()), (expected[0][0], expected[1]))
    if torch.__version__ >= "2.13":  # With gradients, forward itself is traced, and no older graph takes a Generator.
        assert_same(twice(fast), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_says_that_it_cannot_store_one(strict):
    class Model(torch.nn.Module):
        def __init__(self, generator):
            super().__init__()
            self.generator = generator

        def forward(self, x):
            return Noise.apply(x, self.generator)

    with pytest.raises(ArgumentError, match=r"generator is passed by identity.*cannot store it"):
        torch.export.export(Model(torch.Generator()), (t(),), strict=strict)
    assert "opaque.noise" in str(torch.export.export(Model(None), (t(),), strict=strict))


def test_a_name_from_another_process_leads_nowhere():
    with pytest.raises(ArgumentError, match="names no object in this process"):
        torch.ops.opaque.scale(t(), "opaque:000000000000:1")
