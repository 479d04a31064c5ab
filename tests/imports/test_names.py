"""Class names and overload attributes are valid Python, never shared, and lead back to their op."""

import keyword

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from declop._imported import names

identifiers = st.text("abAB1_", min_size=1, max_size=5).filter(str.isidentifier) | st.sampled_from(
    ["none", "None", "true", "op_a", "from", "from_", "apply", "apply_", "forward", "mro"]
)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("add", "Add"),
        ("add_", "Add_"),
        ("__add__", "__Add__"),
        ("_foo", "_Foo"),
        ("conv2d", "Conv2d"),
        ("atleast_1d", "Atleast1d"),
        ("_foreach_add_", "_ForeachAdd_"),
        ("linalg__powsum", "Linalg_Powsum"),
        ("numpy_T", "NumpyT"),
        ("Reshape", "Reshape"),
        ("none", "op_none"),
    ],
)
def test_spelling(op, name):
    assert names.class_names([op]) == {op: name}


def test_the_plain_op_keeps_a_contested_name():
    assert names.class_names(["Size", "size"]) == {"size": "Size", "Size": "op_Size"}
    assert names.class_names(["a_1", "a1"]) == {"a1": "A1", "a_1": "op_a_1"}
    assert names.class_names(["aB", "a_B"]) == {"aB": "op_aB", "a_B": "op_a_B"}


@settings(max_examples=150)
@given(st.sets(identifiers, max_size=40))
def test_names_are_valid_and_distinct(ops):
    for spelt in (names.class_names(ops), {op: names.attribute_name(op) for op in ops}):
        assert spelt.keys() == ops
        assert len(set(spelt.values())) == len(ops)
        assert all(name.isidentifier() and not keyword.iskeyword(name) for name in spelt.values())
    for op, name in names.class_names(ops).items():
        assert names.plain_op(name) == op or names.plain_op(name) not in ops
