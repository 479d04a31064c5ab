"""What sets MPS apart: it has no float64 and no `default_generators`, and torch's test for autocast overlooks it."""

import pytest
import torch
from torch import Tensor

import declop
from declop import MissingRuleError, Op
from declop._torch import functions, keys
from declop.testing import CheckError

from ..support import generally, past_first_calls
from .support import ones


@pytest.fixture
def like_mps(sim, monkeypatch):
    monkeypatch.delattr(sim, "default_generators")
    with sim.without_float64():
        yield "sim"


def test_an_undeclared_draw_is_noticed_on_any_call(like_mps):
    class Drop(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * torch.rand_like(x)

    with past_first_calls(), pytest.raises(MissingRuleError, match="forward draws random numbers"):
        Drop.apply(ones(like_mps)).sum().backward()


def test_vmap_replays_a_draw(like_mps):
    class Jitter(Op, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x + torch.rand_like(x)

        sim = forward

    first, second = torch.vmap(Jitter.apply, randomness="same")(torch.zeros(2, 5, device=like_mps))
    assert torch.equal(first, second) and first.any()


class Norm(Op, namespace="mps"):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def privateuse1(self, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def test_check_passes_a_correct_op(like_mps):
    report = declop.testing.check(Norm, torch.randn(4, 8, device=like_mps), skip=["compile", "export"])
    assert {"kernels", "backward", "jvp", "layouts"} <= set(report.passed)


def test_check_still_finds_a_wrong_gradient(like_mps):
    class Cube(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3

        def backward(self, grad, x):
            return grad * 3.3 * x * x

    with pytest.raises(CheckError, match="fails: backward") as caught:
        declop.testing.check(Cube, torch.randn(4, 8, device=like_mps), only="backward")
    assert "float64" not in str(caught.value)


@pytest.mark.parametrize("path", [generally, past_first_calls], ids=["general", "generated"])
def test_autocast_is_off_inside_methods(path, monkeypatch):
    """The switch for MPS exists on any machine."""
    monkeypatch.setitem(functions.NAMES, "_d_any_autocast", keys.is_autocasting)  # as on a Mac
    seen = []

    class Twice(Op):
        def forward(self, x: Tensor) -> Tensor:
            seen.append(torch.is_autocast_enabled("mps"))
            return x * 2

        def backward(self, grad):
            seen.append(torch.is_autocast_enabled("mps"))
            return grad * 2

    torch.set_autocast_enabled("mps", True)
    try:
        with path():
            Twice.apply(ones("cpu")).sum().backward()
        assert torch.is_autocast_enabled("mps")
    finally:
        torch.set_autocast_enabled("mps", False)
    # A generated call turns off only the autocast of its tensors' device, which is the CPU here.
    assert seen[-1] is False and (seen[0] is False or path is past_first_calls)
