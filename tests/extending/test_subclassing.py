import abc
from typing import ClassVar, Generic, TypeVar

import pytest
import torch
from torch import Tensor

import declop
from declop import DefinitionError, Op

from .support import gradient, ran


class Parent(Op, namespace="subclassing"):
    step: float = 1.0
    LIMIT: ClassVar[int] = 1000

    def shift(self):
        return min(self.step, self.LIMIT)

    def tile(self):
        return 10

    def forward(self, x: Tensor) -> Tensor:
        return x.cpu() + self.shift()

    def cpu(self, x):
        return x + self.tile() * self.step

    def backward(self, grad):
        return grad * 7


def test_a_subclass_is_a_new_op_with_its_parents_kernels_and_rules():
    class Child(Parent):
        pass

    assert declop.info(Child).qualname == "subclassing::child"
    assert (ran(Child), gradient(Child.apply)) == (10, 7)


def test_changing_a_default_keeps_the_kernels():
    class Typed(Parent):
        step: float = 2.0

    class Bare(Parent):
        step = 3.0

    assert (ran(Typed), ran(Bare), ran(Parent)) == (20, 30, 10)
    assert "float step=3.0" in declop.info(Bare).schema


def test_changing_one_device_keeps_the_rest_and_leaves_the_parent_alone():
    class Child(Parent):
        def cpu(self, x):
            return super().cpu(x) + 1

    assert (ran(Child), gradient(Child.apply), ran(Parent)) == (11, 7, 10)


def test_overriding_forward_drops_what_a_concrete_parent_wrote():
    class Child(Parent):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x) * 2

    class Grandchild(Child):
        pass

    for cls in (Child, Grandchild):
        assert (ran(cls), gradient(cls.apply), declop.info(cls).kernels) == (2, 2, ("forward",))


def test_a_dropped_kernel_is_kept_by_naming_it():
    class Child(Parent):
        def forward(self, x: Tensor) -> Tensor:
            return x + 5

        cpu = Parent.cpu

    assert (ran(Child), gradient(Child.apply)) == (10, 1)


def test_the_parents_apply_is_the_parent_op():
    class Child(Parent):
        def forward(self, x: Tensor) -> Tensor:
            return Parent.apply(x) * 2

    assert (ran(Child), gradient(Child.apply)) == (20, 14)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"shift": lambda self: 4}, 4),
        ({"LIMIT": 0}, 0),
        ({"LIMIT": int("1000")}, 10),
        ({"tile": lambda self: 30}, 30),
        ({"unrelated": lambda self: 0}, 10),
        ({"cpu": None}, 1),
    ],
    ids=["helper", "constant", "equal constant", "helper of the kernel", "new helper", "kernel set to None"],
)
def test_kernels_go_when_something_that_forward_uses_changes(body, expected):
    child = type(Parent)("Child", (Parent,), {"__qualname__": "<locals>.Child", "__module__": __name__, **body})
    assert ran(child) == expected


def test_a_constant_that_becomes_a_field_changes_the_meaning():
    class Child(Parent):
        LIMIT: int = 0

    assert ran(Child) == 0


def _through_a_function(op, x):
    return x + op.amount()


FORWARDS = {
    "property": lambda self, x: x + self.indirect,
    "closure": lambda self, x: x + (lambda: self.amount())(),
    "getattr": lambda self, x: x + getattr(self, "".join(["am", "ount"]))(),
    "function": lambda self, x: _through_a_function(self, x),
    "type": lambda self, x: x + type(self).amount(self),
}


@pytest.mark.parametrize("way", FORWARDS)
def test_a_helper_counts_however_forward_reaches_it(way):
    class Base(Op):
        run = FORWARDS[way]

        def amount(self):
            return 1

        @property
        def indirect(self):
            return self.amount()

        def tile(self):
            return 10

        def forward(self, x: Tensor) -> Tensor:
            return self.run(x)

        def cpu(self, x):
            return x + self.tile()

    class Changed(Base):
        def amount(self):
            return 2

    class Tuned(Base):
        def tile(self):
            return 20

    assert (ran(Base), ran(Changed), ran(Tuned)) == (10, 2, 20)


def test_a_kernel_that_forward_calls_is_a_helper_too():
    class Base(Op):
        def forward(self, x: Tensor) -> Tensor:
            return self.cpu(x)

        def cpu(self, x):
            return x * 2

        def backward(self, grad):
            return grad * 2

    class Child(Base):
        def cpu(self, x):
            return x * 3

    assert gradient(Child.apply) == 3


def test_abstract_bases_and_mixins_keep_their_kernels():
    class Mixin:
        def backward(self, grad):
            return grad * 9

    class Base(Op):
        @abc.abstractmethod
        def amount(self): ...

        def forward(self, x: Tensor) -> Tensor:
            return x + self.amount()

        def cpu(self, x):
            return x + 10 * self.amount()

    class Two(Mixin, Base):
        def amount(self):
            return 2

    class Three(Two):
        def amount(self):
            return 3

    assert (ran(Two), ran(Three), gradient(Three.apply)) == (20, 30, 9)
    assert not hasattr(getattr(torch.ops, declop.info(Two).qualname.partition("::")[0]), "base")
    with pytest.raises((DefinitionError, TypeError), match="abstract"):
        Base()


def test_a_generic_base_gets_its_schema_from_the_subclass():
    T = TypeVar("T")

    class Fill(Op, Generic[T], abstract=True):
        def forward(self, x: Tensor, value: T) -> Tensor:
            return x + value

    class FillInt(Fill[int]):
        pass

    class FillTensor(Fill[Tensor]):
        pass

    assert "SymInt value" in declop.info(FillInt).schema
    assert "Tensor value" in declop.info(FillTensor).schema
    assert FillInt.apply(torch.ones(1), 2) == FillTensor.apply(torch.ones(1), torch.tensor(2)) == 3


def test_keywords_are_inherited_but_for_the_identity():
    class Base(Op, name="own_name", overload="first", autocast=torch.float64):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    class Child(Base):
        pass

    assert declop.info(Child).qualname.endswith("::child")
    with torch.autocast("cpu"):
        assert Child.apply(torch.ones(1)).dtype is torch.float64


def test_overriding_a_marked_method_keeps_its_marks():
    class Base(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @declop.kernel("cpu", when=lambda op, x: x.numel() == 1)
        def small(self, x):
            return x + 2

    class Child(Base):
        def small(self, x):
            return x + 3

    assert (ran(Base), ran(Child), ran(Child, torch.zeros(2))) == (2, 3, 1)


def test_marking_a_parents_method_leaves_the_parent_alone():
    class Child(Parent):
        sparse = declop.kernel("sparse_cpu")(Parent.cpu)

    class Sibling(Parent):
        pass

    assert declop.info(Child).kernels == ("sparse", "cpu", "forward")
    assert ran(Sibling) == 10
