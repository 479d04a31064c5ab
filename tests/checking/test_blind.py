"""The kernels of blind.py are wrong, and `check` finds the kinds of mistake that no other test shows it."""

import pytest

from declop.testing import CheckError, check

from . import blind


@pytest.mark.parametrize("cls", blind.OPS, ids=lambda cls: cls.__name__)
def test_a_kernel_is_right_on_its_samples_and_wrong_on_its_witness(cls):
    assert not any(blind.differs(cls, cls(), sample.args) for sample in cls().samples("cpu"))
    op = cls(**getattr(cls, "witness_fields", {}))
    assert blind.differs(cls, op, op.witness())


@pytest.mark.parametrize(
    ("op", "options", "found"),
    [
        (blind.RoundHalfUp, {"only": "values"}, "odd multiples of 0.125"),
        (blind.ShiftByZero, {"only": "values"}, "steps=0"),
        (blind.NegativeDimNotWrapped, {"only": "values"}, "dim=-1"),
        (blind.TableCachedByLength, {"only": "values"}, "base=50.0"),
        (blind.MaskByMultiplying, {"only": "values", "nonfinite": True}, "-inf"),
        (blind.GroupedHeadsTiled, {"only": "sizes"}, "k.shape[0] = 2"),
        (blind.UpperMedian, {"only": "sizes"}, "x.shape["),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_mistake_is_found(op, options, found):
    with pytest.raises(CheckError) as caught:
        check(op, device="cpu", **options)
    assert f"With {found}" in str(caught.value)


def test_a_fault_is_not_left_to_a_check_that_was_not_asked_for():
    """This kernel also fails `values`, by an overflow in float16."""
    with pytest.raises(CheckError) as caught:
        check(blind.CausalMaskFromTheWrongCorner, device="cpu", only="sizes")
    assert caught.value.failed == ["sizes"]
