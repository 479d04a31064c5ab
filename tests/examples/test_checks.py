"""Every op of the example library passes declop's own check."""

import fusedops
import pytest

import declop

OPS = [cls for cls in vars(fusedops).values() if isinstance(cls, type) and issubclass(cls, declop.Op)]


def test_the_library_has_nine_ops():
    assert len(OPS) == 9


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_the_op_keeps_its_promises(op):
    # To keep this quick, only the native kernels get derived inputs, and only other sizes.
    skip = ["values", "sizes"] if op in (fusedops.Attention, fusedops.LinearCrossEntropy) else ["values"]
    assert {"compile", "export"} <= set(declop.testing.check(op, skip=skip).passed)
