"""`check` finds no fault with the correct ops on an accelerator either."""

import pytest

pytest.importorskip("numpy")

from declop.testing import check

from ..checking import sound
from .conftest import IS_SIMULATED

# These are written for the CPU alone: in NumPy, or with a sample or a kernel that exists only there.
ON_THE_CPU = {"SignatureOnly", "NumPyForward", "BackwardInNumPy", "Cube", "SparseProduct"}
# The simulation is slow, so it takes one op for each thing that `check` does with a device.
SIMULATED = {"Gather", "AddInto", "Dropout", "Jitter", "Log", "Positives", "Ramp", "Rotate", "Max", "Twice"}


def is_checked(op):
    return op.__name__ in SIMULATED if IS_SIMULATED else op.__name__ not in ON_THE_CPU


@pytest.mark.parametrize("op", list(filter(is_checked, sound.OPS)), ids=lambda op: op.__name__)
def test_a_correct_op_passes(accelerator, op):
    slow = ["compile", "export", *(["values", "sizes"] if IS_SIMULATED else [])]
    report = check(op, device=accelerator, skip=[] if op is sound.AddInto else slow)
    assert "mutation" in report.passed
