"""`schema=`: a ported op keeps its `torch.ops` callers."""

import enum
import math
from typing import Literal, NamedTuple

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DefinitionError, Mut, Op, WithResiduals

from .support import compiled, gradient


class Mode(enum.IntEnum):
    ADD = 5
    MUL = 9


class Reduce(enum.Enum):
    MEAN = "mean"
    SUM = "sum"


def define(schema, parameters, result="Tensor", body="return x + 1"):
    scope = {**globals(), "Literal": Literal, "math": math}
    exec(
        f"def make():\n class Ported(Op, schema={schema!r}):\n  def forward(self, {parameters}) -> {result}: {body}\n"
        " return Ported",
        scope,
    )
    return scope["make"]()


def test_arguments_and_fields_are_bound_by_name_in_any_order():
    schema = "ported::affine.v2(float scale, Tensor self, int shift=1, *, Tensor? bias=None) -> Tensor"

    class Anything(Op, schema=schema):
        scale: float = 2.0

        def forward(self, self_: Tensor, bias: Tensor | None = None, *, shift: int = 1) -> Tensor:
            return self_ * self.scale + shift + (0 if bias is None else bias)

    x, op = torch.ones(1), torch.ops.ported.affine.v2
    assert declop.info(Anything).schema == schema
    assert op(3.0, x, 4, bias=x) == Anything(scale=3)(x, x, shift=4) == 8
    assert op(self=x, scale=2) == Anything.apply(x) == compiled(Anything.apply)(x) == 3
    assert gradient(lambda x: op(3.0, x)) == 3
    torch.library.opcheck(op, (3.0, x.requires_grad_()))


@pytest.mark.parametrize(
    ("slot", "annotation", "python", "carried"),
    [
        ("int v", "int", 3, 3),
        ("SymInt v", "int", 3, 3),
        ("int[] v", "list[int]", [1, 2], [1, 2]),
        ("int[2] v", "list[int]", [3, 3], 3),
        ("int[2] v", "tuple[int, int]", (1, 2), [1, 2]),
        ("int[2] v=1", "tuple[int, int] = (1, 1)", (4, 4), 4),
        ("SymInt[2]? v=None", "tuple[int, int] | None = None", (1, 2), [1, 2]),
        ("int[2]? v", "tuple[int, int] | None", None, None),
        ("float[] v", "tuple[float, float]", (1.0, 2.0), [1, 2]),
        ("int[]? v", "list[int] | None", [1], [1]),
        ("int v", "Mode", Mode.MUL, 9),
        ("int v=5", "Mode = Mode.ADD", Mode.ADD, 5),
        ("int? v", "Mode | None", Mode.ADD, 5),
        ("int[] v", "list[Mode]", [Mode.MUL, Mode.ADD], [9, 5]),
        ("str v", "Mode", Mode.MUL, "MUL"),
        ('str v="mean"', "Reduce = Reduce.MEAN", Reduce.SUM, "sum"),
        ("str v", "Literal['a', 'b']", "b", "b"),
        ("Scalar v=1", "float = 1.0", 2.0, 2),
        ("Scalar? v=None", "float | None = None", 2.5, 2.5),
        ("Scalar v", "int | float", 2, 2),
        ("float v", "float = math.inf", math.inf, math.inf),
        ("float? v=None", "float = math.inf", math.inf, None),
        ("ScalarType v=float", "torch.dtype = torch.float32", torch.int8, torch.int8),
        ("Device v", "torch.device", torch.device("cpu"), "cpu"),
    ],
)
def test_a_kernel_gets_the_python_value_however_the_schema_carries_it(slot, annotation, python, carried):
    cls = define(f"(Tensor x, {slot}) -> Tensor", f"x: Tensor, v: {annotation}", body="SEEN.append(v); return x * 2")
    x, overload = torch.ones(1), declop.info(cls).overload
    SEEN.clear()
    assert cls.apply(x, python) == overload(x, carried) == 2
    assert gradient(lambda x: overload(x, carried)) == 2
    assert torch.compile(lambda x: cls.apply(x, python), backend="eager", fullgraph=True)(x) == 2
    assert {repr(value) for value in SEEN} == {repr(python)}


SEEN = []


@pytest.mark.parametrize(
    ("slot", "annotation", "carried", "message"),
    [("int v", "Mode", 6, "one of 5, 9"), ("int[] v", "tuple[int, int]", [1, 2, 3], "length 2")],
)
def test_a_value_that_only_the_schema_allows_is_refused(slot, annotation, carried, message):
    cls = define(f"(Tensor x, {slot}) -> Tensor", f"x: Tensor, v: {annotation}")
    with pytest.raises(ArgumentError, match=message):
        declop.info(cls).overload(torch.ones(1), carried)


def test_fields_are_carried_likewise():
    class Pool(Op, schema="(Tensor x, int[2] size=1, int mode=5) -> Tensor"):
        size: tuple[int, int] = (1, 1)
        mode: Mode = Mode.ADD

        def forward(self, x: Tensor) -> Tensor:
            return x * math.prod(self.size) + self.mode.value

    x = torch.ones(1)
    assert Pool(size=(2, 3), mode=Mode.MUL)(x) == declop.info(Pool).overload(x, [2, 3], 9) == 15
    assert compiled(lambda x: Pool(size=(2, 3))(x))(x) == 11


@pytest.mark.parametrize(("result", "returns"), [("Mut[Tensor]", "return x.mul_(y)"), ("None", "x.mul_(y)")])
def test_an_op_that_returns_the_argument_that_it_writes(result, returns):
    cls = define("(Tensor(a!) x, Tensor y)->Tensor(a!)", "x: Mut[Tensor], y: Tensor", result, returns)
    overload, x, y = declop.info(cls).overload, torch.ones(1), torch.tensor([3.0])
    assert overload(x, y) is x and x == 3
    assert cls.apply(x, y) is (None if result == "None" else x) and x == 9

    def through_class(x):
        cls.apply(copy := x * 1, y)
        return copy

    for call in (through_class, lambda x: overload(x * 1, y)):
        assert gradient(call) == gradient(compiled(call)) == compiled(call)(torch.ones(1)) == 3


def test_an_out_variant_returns_its_arguments_by_their_aliases():
    schema = "(Tensor x, *, Tensor(b!) high, Tensor(a!) low) -> (Tensor(a!), Tensor(b!))"

    class MinMax(Op, schema=schema):
        def forward(self, x: Tensor, low: Mut[Tensor], high: Mut[Tensor]) -> tuple[Mut[Tensor], Mut[Tensor]]:
            return low.copy_(x.min()), high.copy_(x.max())

    x, low, high = torch.arange(3.0), torch.empty(()), torch.empty(())
    for returned in (MinMax.apply(x, low, high), declop.info(MinMax).overload(x, low=low, high=high)):
        assert returned[0] is low and returned[1] is high and (low, high) == (0, 2)


class Found(NamedTuple):
    values: Tensor
    sizes: list[int]
    name: str


def test_plain_values_are_returned_as_the_schema_says():
    class Describe(Op, schema="(Tensor x) -> (Tensor values, int[] sizes, str name)"):
        def forward(self, x: Tensor) -> Found:
            return Found(x + 1, list(x.shape), "one")

    x = torch.zeros(1)
    assert declop.info(Describe).overload(x) == Describe.apply(x) == (1, [1], "one")


def test_residuals_are_the_trailing_returns():
    class Exp(Op, schema="(Tensor x) -> (Tensor, Tensor)"):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x.exp() + 1, x.exp())

        def backward(self, grad, residuals):
            return grad * residuals

    x = torch.zeros(1)
    assert (Exp.apply(x), declop.info(Exp).overload(x), gradient(Exp.apply, x)) == (2, (2, 1), 1)


@pytest.mark.parametrize(
    ("schema", "parameters", "result", "message"),
    [
        ("(Tensor x -> Tensor", "x: Tensor", "Tensor", "cannot read the schema"),
        ("(Tensor inputs) -> Tensor", "input: Tensor", "Tensor", "called inputs, though one is called input"),
        ("(Tensor x) -> Tensor", "x: Tensor, n: int", "Tensor", "the schema has no n"),
        ("(Tensor x, int n) -> Tensor", "x: Tensor, n: float", "Tensor", "n is SymInt in the schema, but float"),
        ("(Tensor? x) -> Tensor", "x: Tensor", "Tensor", r"x is Tensor\? in the schema"),
        ("(Tensor x, int[2] n) -> Tensor", "x: Tensor, n: tuple[int, str]", "Tensor", "but a tuple of length 2"),
        ("(Tensor x, int n) -> Tensor", "x: Tensor, n: Reduce", "Tensor", "n is SymInt in the schema, but str"),
        ("(Tensor x, int n=1) -> Tensor", "x: Tensor, n: int = 2", "Tensor", "defaults to 1 in the schema, but to 2"),
        ("(Tensor(a!) x) -> Tensor", "x: Tensor", "Tensor", "not marked Mut"),
        ("(Tensor x) -> Tensor", "x: Mut[Tensor]", "Tensor", "not written in the schema"),
        ("(Tensor(a) x) -> Tensor(a)", "x: Tensor", "Tensor", "returns a view"),
        ("(Tensor(a!) x) -> Tensor(a!)", "x: Mut[Tensor]", "Tensor", r"annotate that result as Mut\[Tensor\]"),
        ("(Tensor(a!) x) -> Tensor(b!)", "x: Mut[Tensor]", "Mut[Tensor]", "no single argument has the alias"),
        ("(Tensor(a!) x, Tensor(b!) y) -> Tensor(b!)", "x: Mut[Tensor], y: Mut[Tensor]", "Mut[Tensor]", "returns y"),
        ("(Tensor x) -> (Tensor, Tensor)", "x: Tensor", "Tensor", r"returns \(Tensor, Tensor\), but"),
    ],
)
def test_a_disagreement_is_refused(schema, parameters, result, message):
    with pytest.raises(DefinitionError, match=message):
        define(schema, parameters, result)
    assert not hasattr(torch.ops.tests, "ported")
