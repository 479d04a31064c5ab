"""No correct op is flagged, and what is reported as passed was really run."""

import pytest

from declop.testing import CHECKS, check

from . import sound

TRACED = {
    "AddInto",
    "ScaleInPlace",
    "FusedLoss",
    "Dropout",
    "Log",
    "Positives",
    "Apply",
    "Ramp",
    "SparseProduct",
    "Cube",
}

SEARCHED = {"RoundsEveryStep", "SignatureOnly", "Quantise", "Entropy", "Rotate", "FusedAdd", "SparseProduct"}
"""Those that show `values` and `sizes` something that the kernels of honest.py do not."""

NO_GRADIENT = {"backward", "jvp"}
SKIPPED = {
    "NumPyForward": {"fake", *NO_GRADIENT},
    "Quantise": NO_GRADIENT,
    "StraightThrough": {"jvp"},
    "Log": NO_GRADIENT,
    "Ticket": {"layouts", "determinism", *NO_GRADIENT},
    "DerivedDynamicSize": NO_GRADIENT,
    "Apply": {"export"},
    "Ramp": {"vmap", "layouts", *NO_GRADIENT},
    "SparseProduct": {"compile"},
}


@pytest.mark.parametrize("op", sound.OPS, ids=lambda op: op.__name__)
def test_a_correct_op_passes(op):
    left_out = set() if op.__name__ in TRACED else {"compile", "export"}
    left_out |= set() if op.__name__ in SEARCHED else {"values", "sizes"}
    report = check(op, skip=left_out)
    assert set(report.passed) - {"kernels"} == set(CHECKS) - {"kernels"} - left_out - SKIPPED.get(op.__name__, set())
    assert all(report.skipped[name] for name in CHECKS if name not in report.passed)
