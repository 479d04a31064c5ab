"""The exact schemas. Stored programs depend on them, so a change here breaks every program saved before it."""

import enum
import io
import math
from typing import Literal, Optional, Union

import pytest
import torch
from torch import Tensor
from typing_extensions import Unpack

import declop
from declop import Mut, Op, Opaque, WithResiduals

from .kinds import KINDS, Meta, Mode, Options, Scaled, define, t

# For each kind: the slots of an argument `v`, and the returns of a result.
SCHEMAS = {
    "int": ("SymInt v", "SymInt"),
    "float": ("float v", "float"),
    "bool": ("bool v", "bool"),
    "str": ("str v", "Tensor"),
    "number": ("Scalar v", "Scalar"),
    "settings": ("ScalarType v_0, Device v_1, Layout v_2, MemoryFormat v_3", "Tensor"),
    "lists_of_settings": ("str[] v_0, str[] v_1, str[] v_2, float[] v_3, bool[] v_4", "Tensor"),
    "enums": ("str v_0, str v_1, SymInt v_2", "(SymInt, Tensor)"),
    "literals": ("str v_0, SymInt v_1, str? v_2", "(SymInt, Tensor)"),
    "names": (
        "SymInt v_0, SymInt v_1, Tensor v_2, Tensor v_3_0, Tensor v_3_1",
        "(SymInt, SymInt, Tensor, Tensor, Tensor)",
    ),
    "size": ("SymInt[] v", "Tensor"),
    "variadic": ("Tensor[] v", "Tensor[]"),
    "holes": ("Tensor?[] v", "(Tensor[], Tensor)"),
    "nested_lists": ("Tensor[] v, SymInt[] v_lengths", "(Tensor[], Tensor)"),
    "mixed_numbers": ("float[] v_float, SymInt[] v_int, SymInt[] v_option", "Tensor"),
    "optional": ("Tensor? v", "Tensor?"),
    "optional_list": ("Tensor[] v, SymInt? v_length", "(Tensor[], Tensor)"),
    "optional_ints": ("SymInt[]? v", "Tensor"),
    "optional_pair": ("SymInt? v_0, SymInt? v_1", "Tensor"),
    "int_or_tensor": ("Tensor? v_tensor, SymInt? v_int", "(Tensor?, Tensor)"),
    "one_or_two": ("Tensor? v_tensor, Tensor? v_tuple_0, Tensor? v_tuple_1", "(Tensor?, Tensor?, Tensor?)"),
    "one_or_many": ("Tensor[] v_list, SymInt? v_list_length, Tensor? v_tensor", "(Tensor[], Tensor?, Tensor)"),
    "sections": ("SymInt? v_int, SymInt[]? v_list, SymInt? v_tuple_0", "Tensor"),
    "named_tuple": ("Tensor v_data, Tensor? v_scale, SymInt v_block", "(Tensor, Tensor?, SymInt)"),
    "dataclass": (
        "Tensor v_lengths, SymInt v_longest, str v_mode, Tensor? v_bias",
        "(Tensor, SymInt, Tensor?, Tensor)",
    ),
    "optional_dataclass": (
        "Tensor? v_lengths, SymInt? v_longest, str? v_mode, Tensor? v_bias",
        "(Tensor?, Tensor?, Tensor)",
    ),
    "frozen": ("SymInt v_sizes_0, SymInt v_sizes_1, float v_slope, str v_name", "(SymInt, SymInt, Tensor)"),
    "attrs": (
        "Tensor[] v_keys, SymInt? v_tiling_sizes_0, SymInt? v_tiling_sizes_1, "
        "float? v_tiling_slope, str? v_tiling_name",
        "(Tensor[], Tensor)",
    ),
    "generic": ("Tensor[] v_content_content", "Tensor[]"),
    "typed_dict": (
        "Tensor v_weight, SymInt? v_steps, Tensor? v_bias, SymInt v_bias_option",
        "(Tensor, Tensor?, Tensor)",
    ),
    "dict": ("str[] v_keys, Tensor[] v_values", "(Tensor[], Tensor)"),
    "dict_of_records": (
        "str[] v_keys, Tensor[] v_values_data, Tensor?[] v_values_scale, SymInt[] v_values_block",
        "(Tensor[], Tensor[], Tensor)",
    ),
    "list_of_records": (
        "Tensor[] v_lengths, SymInt[] v_longest, str[] v_mode, Tensor?[] v_bias",
        "(Tensor[], Tensor[], Tensor)",
    ),
}


def schema_of(annotation, result=Tensor):
    op = define("f", lambda self, v: None, "lowering", {"v": annotation, "return": result})
    schema = declop.info(op).schema.removeprefix("lowering::f")
    declop.unregister(op)
    return schema


@pytest.mark.parametrize("name", KINDS)
def test_each_kind(name):
    annotation = KINDS[name][0]
    assert schema_of(annotation, annotation) == "({}) -> {}".format(*SCHEMAS[name])


def test_a_whole_signature():
    class Attend(Op, namespace="lowering"):
        mode: Mode = Mode.CEIL
        limit: float = math.inf

        def forward(
            self, meta: Mut[Meta], *rest: Tensor, window: tuple[int, int] = (-1, 0), hook: Opaque[object] = None
        ) -> WithResiduals[Tensor | None, Scaled]: ...

    assert declop.info(Attend).schema == (
        "lowering::attend(Tensor(a0!) meta_lengths, SymInt meta_longest, str meta_mode, Tensor(a3!)? meta_bias, "
        'Tensor[] rest, *, SymInt window_0=-1, SymInt window_1=0, str hook="None", str mode="CEIL", '
        "float? limit=None) -> (Tensor, Tensor, Tensor, Tensor)"
    )


def test_unpacked_keywords():
    class Step(Op, namespace="lowering"):
        def forward(self, **options: Unpack[Options]) -> Tensor: ...

    assert declop.info(Step).schema == (
        "lowering::step(*, Tensor options_weight, SymInt? options_steps=None, Tensor? options_bias=None, "
        "SymInt options_bias_option=2) -> Tensor"
    )


def test_made_up_names_give_way_to_written_ones():
    class Clash(Op, namespace="lowering"):
        def forward(self, x: Tensor, size: tuple[int, int], size_0: float, größe: int) -> Tensor:
            return x * size[0] + size_0 + größe

    arguments = declop.info(Clash).schema.partition("(")[2].partition(")")[0].split(", ")
    assert arguments[:4] == ["Tensor x", "SymInt size_0_", "SymInt size_1", "float size_0"]
    assert arguments[4].isascii()
    assert declop.info(Clash).overload(torch.ones(()), 2, 0, 0.5, 10).item() == 12.5


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (int, Tensor),
        (list[int], tuple[int, int]),
        (Literal["a", "b"], Mode),
        (tuple[int, str], tuple[str, int]),
        (list[Mode], list[str]),
    ],
)
def test_the_order_of_a_union_does_not_matter(first, second):
    schemas = {schema_of(Union[a, b]) for a, b in [(first, second), (second, first)]}  # noqa: UP007
    assert len(schemas | {schema_of(first | second), schema_of(second | first)}) == 1
    assert schema_of(Optional[first]) == schema_of(None | first)  # noqa: UP045


def test_a_stored_program_outlives_new_members_and_defaults():
    def version(members, **fields):
        mode = enum.Enum("Mode", members)

        def forward(self, x, mode):
            return x + len(mode.name) + getattr(self, "extra", 0)

        annotations = {"x": Tensor, "mode": mode, "return": Tensor}
        return define(
            "evolves", forward, "lowering", annotations, __annotations__=dict.fromkeys(fields, int), **fields
        ), mode

    op, mode = version(["UP", "DOWN"])

    class Model(torch.nn.Module):
        def forward(self, x):
            return op.apply(x, mode.DOWN)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (torch.zeros(()),)), file)
    version(["DOWN", "NEAREST", "UP"], extra=10)
    assert torch.export.load(io.BytesIO(file.getvalue())).module()(torch.zeros(())).item() == 14


def test_the_outline_spells_values_in_its_sizes():
    class Describe(Op, namespace="lowering"):
        def forward(self, x: Tensor) -> tuple[str, list[int], bool | None, float]:
            return "hi", [5, -2], None, 0.5

    outline = torch.ops.lowering.describe(t())
    text, ints, absent, number = [1, 4, *b"shi"], [2, 0, 5, 0, 0, 0, 2], [0], [1, 5, *b"f0.5"]
    assert (outline.dtype, list(outline.shape)) == (torch.uint8, [0, *text, *ints, *absent, *number])
