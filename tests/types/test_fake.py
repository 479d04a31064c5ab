"""Fakes, written and derived, and what graphs take from them on trust."""

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import declop
from declop import ContractError, MissingRuleError, Op
from tests.support import run_python, through_dispatcher

from .kinds import Mode, Scaled, assert_same, compiled, t

TABLE = torch.arange(3.0)


def test_the_derived_fake_has_the_form_of_forwards_result():
    class Lookup(Op, namespace="fakes"):
        def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, bool]:
            return (x + TABLE).float().t(), x is y

    with FakeTensorMode() as mode:
        x = mode.from_tensor(t(2, 3))
        result, same = Lookup.apply(x, x)
    assert (result.shape, result.stride(), result.dtype, result.device.type) == ((3, 2), (1, 3), torch.float32, "cpu")
    assert same is True


def test_forward_that_needs_data_asks_for_a_fake():
    class Sine(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(np.sin(x.numpy()))

    class WithFake(Sine):
        def fake(self, x):
            return torch.empty_like(x)

    with pytest.raises(MissingRuleError, match=r"(?s)Sine .* cannot be traced.*numpy.*Write a `fake`"):
        Sine.apply(t().to("meta"))
    x = t()
    assert_same(compiled(WithFake.apply)(x), x.sin())


@pytest.mark.parametrize("written", [False, True])
def test_sizes_and_ints_that_depend_on_data(written):
    class Positive(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> tuple[Scaled, dict[str, int]]:
            kept = x[x > 0]
            return Scaled(kept, None, kept.shape[0]), {"n": kept.shape[0]}

        if written:

            def fake(self, x):
                size = declop.dynamic_size(max=x.shape[0])
                return Scaled(x.new_empty(size), None, size), {"n": size}

    fast = compiled(Positive.apply, dynamic=True)
    for x in (t(9), t(6), -t(5).abs()):
        assert_same(fast(x), Positive().forward(x))


def test_dynamic_size_needs_a_tracer():
    with pytest.raises(MissingRuleError, match="only a fake tensor can hold"):
        declop.dynamic_size()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_lone_numbers_compile(backend):
    class Count(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> int:
            return (x > 0).sum().item()

    class Supported(Op, namespace="fakes"):
        def forward(self, capability: int) -> bool:
            return capability >= 90

    class Step(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> float:
            return 1 / x.shape[0]

        def fake(self, x):
            return 1 / x.shape[0]

    def function(x):
        return Count.apply(x), Step.apply(x) if Supported.apply(90) else None

    fast = compiled(function, backend)
    assert [fast(torch.tensor([1.0, sign])) for sign in (1, -1)] == [(2, 0.5), (1, 0.5)]


def test_a_float_that_depends_on_data_is_not_baked_in():
    class Loss(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> tuple[Tensor, float]:
            return x + 1, x.sum().item()

    with pytest.raises(Exception, match="a float or a bool that depends on data"):
        compiled(Loss.apply)(t())
    fast = torch.compile(lambda x: Loss.apply(x)[1], backend="eager")
    assert [fast(torch.ones(2) * k) for k in (1, 2)] == [2.0, 4.0]


@pytest.mark.parametrize(
    ("annotation", "placeholder", "real"),
    [(int, 0, 3), (Mode, Mode.FLOOR, Mode.CEIL), (float, 0.0, 0.5), (tuple[Tensor, Tensor | None], None, None)],
    ids=["int", "enum", "float", "optional"],
)
def test_a_placeholder_in_a_written_fake_is_not_baked_in(annotation, placeholder, real):
    class Guess(Op, namespace="fakes"):
        def forward(self, x: Tensor) -> annotation:
            return (x + 1, x + 2) if real is None else real

        def fake(self, x):
            return (torch.empty_like(x), None) if real is None else placeholder

    x = t()
    with pytest.raises(ContractError, match=r"(?s)Guess .* other than what traced code assumes.*dynamic_size"):
        compiled(lambda x: (x * 2, Guess.apply(x)))(x)
    with through_dispatcher():
        assert_same(Guess.apply(x), Guess().forward(x))


def test_nor_in_a_program_that_is_loaded_elsewhere(tmp_path):
    library = """
        import torch, declop

        class Count(declop.Op, namespace="placeholder"):
            def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, int]:
                return x + 1, int(x.sum())

            def fake(self, x):
                return torch.empty_like(x), 0
    """
    scope = {"__name__": "placeholder"}
    exec("if True:" + library, scope)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.add(*scope["Count"].apply(x))

    torch.export.save(torch.export.export(Model(), (torch.ones(2),)), tmp_path / "model.pt2")
    declop.unregister(scope["Count"])
    source = library + "\n        torch.export.load('model.pt2').module()(torch.ones(2))"
    assert "other than what traced code assumes" in run_python(source=source, cwd=tmp_path, check=False).stderr
