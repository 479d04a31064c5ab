"""Each broken op is caught, under the right names and no others."""

import pytest

from declop.testing import CHECKS, CheckError, check

from .subtle import SUBTLE
from .zoo import ZOO


@pytest.mark.parametrize("op", ZOO, ids=lambda op: op.__name__)
def test_a_fault_is_reported_under_its_own_name(op):
    # The slow checks of rules that the op does not write would repeat those of the correct ops.
    unwritten = {"backward", "jvp", "vmap"} - {name.removesuffix("_cpu") for name in vars(op)}
    with pytest.raises(CheckError) as caught:
        check(op, skip={"values", "sizes", "compile", "export", *unwritten} - set(ZOO[op]))
    assert caught.value.failed == ZOO[op], str(caught.value)
    assert not any("could not go on" in failure.cause for failure in caught.value.report.failures)


def test_the_zoo_reaches_every_check_that_an_op_can_fail_alone():
    assert {name for names in (ZOO | SUBTLE).values() for name in names} == set(CHECKS) - {"export"}
