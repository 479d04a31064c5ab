"""Fields, names and keywords."""

import abc
import copy
import inspect
from collections.abc import Sequence
from typing import ClassVar

import attrs
import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DefinitionError, Mut, Op


class RMSNorm(Op, namespace="core_class"):
    eps: float = 1e-6

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * weight


def test_every_way_to_call_equals_aten():
    x, weight = torch.randn(3, 4), torch.randn(4)
    expected = torch.rms_norm(x, [4], weight, 0.5)
    torch.testing.assert_close(RMSNorm(eps=0.5)(x, weight), expected)
    torch.testing.assert_close(RMSNorm(eps=0.5)(weight=weight, x=x), expected)
    torch.testing.assert_close(torch.ops.core_class.rms_norm(x, weight, eps=0.5), expected)
    torch.testing.assert_close(RMSNorm.apply(x, weight), torch.rms_norm(x, [4], weight, 1e-6))


def test_fields_are_keyword_only_arguments_of_the_schema():
    assert declop.info(RMSNorm).schema == "core_class::rms_norm(Tensor x, Tensor weight, *, float eps=1e-06) -> Tensor"
    assert str(inspect.signature(RMSNorm)) == "(*, eps: float = 1e-06)"
    with pytest.raises(TypeError, match="positional"):
        RMSNorm(0.5)


def test_instances_are_frozen_values():
    op = RMSNorm(eps=0.5)
    assert op == RMSNorm(eps=0.5) != RMSNorm()
    assert len({op, RMSNorm(eps=0.5), RMSNorm()}) == 2
    assert repr(op) == "RMSNorm(eps=0.5)"
    assert copy.deepcopy(op) == op
    assert declop.replace(op, eps=0.25) == RMSNorm(eps=0.25)
    with pytest.raises(AttributeError):
        op.eps = 1.0


def test_ops_with_no_fields_are_values_too():
    class First(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    class Second(First):
        pass

    assert First() == First() != Second()
    assert repr(First()).endswith("First()")
    with pytest.raises(AttributeError):
        First().anything = 1


def test_a_field_has_its_declared_type():
    class Sum(Op):
        dims: Sequence[int] = (0,)
        scale: float = 1

        def forward(self, x: Tensor) -> Tensor:
            return x.sum(self.dims) * self.scale

    op = Sum(dims=(0, 1), scale=2)
    assert (op.dims, type(op.scale), type(Sum().scale)) == ([0, 1], float, float)
    assert hash(op) == hash(Sum(dims=[0, 1], scale=2.0))
    with pytest.raises(ArgumentError, match="scale must be a float, but is 'big'"):
        Sum(scale="big")


def test_converters_and_validators_run_once_for_each_instance():
    class Scale(Op):
        factor: int = attrs.field(default=1, converter=lambda n: 2 * n, validator=attrs.validators.gt(0))
        doubled: int = attrs.field(default=attrs.Factory(lambda self: 2 * self.factor, takes_self=True))

        def forward(self, x: Tensor) -> Tensor:
            return x * self.factor + self.doubled

    x = torch.ones(1)
    assert Scale(factor=3)(x) == 18
    with torch.overrides.BaseTorchFunctionMode():  # through the dispatcher, which rebuilds the instance
        assert Scale(factor=3)(x) == 18
    assert Scale.apply(x) == 6
    with pytest.raises(ValueError, match="must be > 0"):
        Scale(factor=-1)


def test_what_post_init_adds_reaches_the_kernel_on_every_path():
    class Shift(Op):
        by: int = 1

        def __attrs_post_init__(self):
            object.__setattr__(self, "twice", 2 * self.by)

        def forward(self, x: Tensor) -> Tensor:
            return x + self.twice

    assert Shift(by=2)(torch.zeros(1)) == declop.info(Shift).overload(torch.zeros(1), by=2) == 4


def test_only_method_names_are_reserved():
    class Named(Op):
        name: str = "abc"
        schema: int = 2
        LIMIT: ClassVar[int] = 10

        def forward(self, x: Tensor) -> Tensor:
            return x + len(self.name) * self.schema + self.LIMIT

    assert Named(name="a")(torch.zeros(1)) == 12


def test_apply_needs_defaults_and_is_not_for_instances():
    class Power(Op):
        exponent: int

        def forward(self, x: Tensor) -> Tensor:
            return x**self.exponent

    with pytest.raises(ArgumentError, match=r"Power\(exponent=\.\.\.\)"):
        Power.apply(torch.ones(1))
    with pytest.raises(AttributeError):
        RMSNorm(eps=0.5).apply  # noqa: B018


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("RMSNorm", "rms_norm"),
        ("Int8Quantize", "int8_quantize"),
        ("Conv2d", "conv2d"),
        ("GELU", "gelu"),
        ("_Own", "_own"),
    ],
)
def test_the_name_is_the_class_name_in_snake_case(title, name):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1

    cls = type(Op)(title, (Op,), {"forward": forward})
    try:
        assert declop.info(cls).qualname == f"tests::{name}"
    finally:
        declop.unregister(cls)


def test_an_abstract_class_registers_nothing_and_passes_on_its_keywords():
    class Base(Op, namespace="core_base", abstract=True, tags=[torch.Tag.pointwise]):
        def forward(self, x: Tensor) -> Tensor:
            return self.activate(x)

        @abc.abstractmethod
        def activate(self, x): ...

    class Unfinished(Base):
        pass

    class Tanh(Base, overload="plain"):
        def activate(self, x):
            return x.tanh()

    assert not hasattr(torch.ops.core_base, "base") and not hasattr(torch.ops.core_base, "unfinished")
    assert {torch.Tag.pointwise, torch.Tag.needs_exact_strides} <= set(torch.ops.core_base.tanh.plain.tags)
    with pytest.raises(DefinitionError, match="abstract"):
        Base.apply(torch.ones(1))


def test_mutates_unknown_marks_every_tensor():
    class Anything(Op, mutates="unknown"):
        def forward(self, x: Tensor, ys: list[Tensor], n: int) -> None:
            x.add_(n)

    class Marked(Op):
        def forward(self, x: Mut[Tensor], y: Tensor) -> None:
            x.add_(y)

    assert declop.info(Anything).schema.endswith("(Tensor(a0!) x, Tensor(a1!)[] ys, SymInt n) -> ()")
    assert declop.info(Marked).schema.endswith("(Tensor(a0!) x, Tensor y) -> ()")
