"""Types nested at random: values and gradients come back as they went in."""

import dataclasses
import itertools
from typing import Literal, NamedTuple, Optional, Union

import attrs
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import Tensor
from typing_extensions import NotRequired, TypedDict

import declop
from declop._op import operator_of
from declop._types import tree
from tests.support import generally

from .kinds import Mode, assert_same, define, squared, squaring, t, with_gradients

_numbers = itertools.count()


class Type(NamedTuple):
    annotation: object
    values: st.SearchStrategy


_TENSOR = Type(Tensor, st.sampled_from([(2,), (1, 3), (0,)]).map(lambda shape: t(*shape)))
LEAVES = [
    _TENSOR,
    _TENSOR,
    Type(Tensor, st.just(3).map(torch.arange)),
    Type(int, st.integers(-(2**40), 2**40)),
    Type(float, st.floats(allow_nan=False)),
    Type(bool, st.booleans()),
    Type(str, st.text(max_size=4)),
    Type(torch.dtype, st.sampled_from([torch.int8, torch.bfloat16])),
    Type(Mode, st.sampled_from(Mode)),
    Type(Literal["a", 1], st.sampled_from(["a", 1])),
    Type(torch.Size, st.lists(st.integers(0, 9), max_size=2).map(torch.Size)),
]


def _record(form, members):
    name, names = f"Record{next(_numbers)}", [f"m{index}" for index in range(len(members))]
    fields = {key: member.annotation for key, member in zip(names, members)}
    parts = st.tuples(*(member.values for member in members))
    if form == "tuple":
        return Type(tuple[tuple(fields.values())], parts)
    if form == "typed_dict":
        cls = TypedDict(name, {**fields, "m0": NotRequired[members[0].annotation]})
        return Type(
            cls, st.builds(lambda values, skip: dict(list(zip(names, values))[skip:]), parts, st.integers(0, 1))
        )
    if form == "named_tuple":
        cls = NamedTuple(name, list(fields.items()))
    elif form == "dataclass":
        cls = dataclasses.make_dataclass(name, list(fields.items()))
    else:
        cls = attrs.frozen(type(name, (), {"__annotations__": fields}))
    return Type(cls, parts.map(lambda values: cls(*values)))


def _containers(inner):
    forms = st.sampled_from(["tuple", "named_tuple", "dataclass", "attrs", "typed_dict"])
    keys = st.sampled_from(["a", "b", ""])
    return st.one_of(
        st.builds(_record, forms, st.lists(inner, min_size=1, max_size=3)),
        inner.map(lambda item: Type(list[item.annotation], st.lists(item.values, max_size=3))),
        inner.map(lambda item: Type(tuple[item.annotation, ...], st.lists(item.values, max_size=2).map(tuple))),
        inner.map(lambda item: Type(dict[str, item.annotation], st.dictionaries(keys, item.values, max_size=2))),
        inner.map(lambda item: Type(Optional[item.annotation], st.none() | item.values)),  # noqa: UP045
        st.builds(lambda a, b: Type(Union[a.annotation, b.annotation], a.values | b.values), inner, inner),  # noqa: UP007
    )


TYPES = st.recursive(st.sampled_from(LEAVES), _containers, max_leaves=7)


def plain(x, value):
    return x.sin(), squared(value)


def _op_for(kind):
    try:
        return squaring(f"generated{next(_numbers)}", kind.annotation, "generated")
    except declop.DefinitionError as error:
        assume("the dispatcher takes 64" not in str(error))
        raise


@settings(max_examples=100)
@given(TYPES, st.data())
def test_values_and_gradients_round_trip(kind, data):
    op, x = _op_for(kind), t()
    for value in data.draw(st.lists(kind.values, min_size=2, max_size=3)):
        expected = with_gradients(plain, x, value)
        assert_same(op.apply(x, value), expected[0])
        assert_same(with_gradients(op.apply, x, value), expected)
        with generally():
            assert_same(with_gradients(op.apply, x, value), expected)


def _copied(value):
    return tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, value)


@settings(max_examples=100)
@given(TYPES, st.data())
def test_a_written_backward_takes_and_gives_gradients_in_their_shapes(kind, data):
    def forward(self, x, value):
        return x.sin(), _copied(value)

    def backward(self, grad, x, value, result):
        assert_same(result[1], value)
        return (grad[0] * x.cos(), grad[1]) if len(operator.signature.differentiable) > 1 else grad[0] * x.cos()

    annotations = {"x": Tensor, "value": kind.annotation, "return": tuple[Tensor, kind.annotation]}
    _op_for(kind)  # it skips a type that is too wide
    op = define(f"generated{next(_numbers)}", forward, "generated", annotations, backward=backward)
    operator, x = operator_of(op), t()

    def by_slots(x, value):
        flat = operator.signature.flatten(op(), [x, value])
        return operator.signature.unpack(operator.call(flat), flat)

    for value in data.draw(st.lists(kind.values, min_size=2, max_size=3)):
        expected = with_gradients(op().forward, x, value)
        for call in (op.apply, by_slots):
            assert_same(with_gradients(call, x, value), expected)


@settings(max_examples=8)
@given(TYPES, st.data())
def test_they_round_trip_in_compiled_code(kind, data):
    op, x, value = _op_for(kind), t(), data.draw(kind.values)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, value: op.apply(x, value), fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, x, value), with_gradients(plain, x, value))
