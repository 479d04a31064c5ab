"""The manual lists every patch of torch, and tracing leaves torch's settings as they were."""

import re

import pytest
import torch
from torch import Tensor

from declop import Op, Opaque
from declop._torch import patches

from ..support import ROOT


def test_the_manual_lists_each_patch_with_its_versions():
    rows = re.findall(r"^\| `(\w+)` \| ([^|]+) \|", (ROOT / "docs" / "patches.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(patches.PATCHES.items())


def test_each_public_function_is_a_patch_with_a_reason():
    own = {name for name, value in vars(patches).items() if getattr(value, "__module__", "") == patches.__name__}
    assert {name for name in own if name.islower() and name[0] != "_"} == {*patches.PATCHES, "find", "is_defined"}
    assert [name for name in patches.PATCHES if not getattr(patches, name).__doc__] == []


class Layered(Op):
    def forward(self, x: Tensor, layer: Opaque[torch.nn.Module]) -> Tensor:
        return layer(x)


class LayeredWithBackward(Layered):
    def backward(self, grad, layer):
        return grad @ layer.weight


@pytest.mark.parametrize("op", [Layered, LayeredWithBackward])
def test_the_weights_of_an_opaque_module_leave_the_fake_mode_strict(op):
    from torch._dynamo.backends.debugging import aot_eager

    settings = []

    def backend(graph, inputs):
        mode = torch._guards.TracingContext.get().fake_mode
        before, function = mode.allow_non_fake_inputs, aot_eager(graph, inputs)
        settings.append((before, mode.allow_non_fake_inputs))
        return function

    layer, x = torch.nn.Linear(3, 2).requires_grad_(False), torch.ones(3, requires_grad=True)
    torch.compile(lambda x: op.apply(x, layer), backend=backend, fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0))
    assert settings == [(False, False)]
