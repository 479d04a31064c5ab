"""A fixed slice of the generated comparison, and the proof that it can fail. `make fuzz` runs the rest."""

import json
import re

import pytest

from tests.support import ROOT, run_python

from .kinds import KINDS
from .uses import USES


def compared(*arguments):
    """Run the comparison, which must find nothing. Returns how many cases were compared, by table and row."""
    done = run_python("-m", "tests.fuzz", "--seed", 0, *arguments, cwd=ROOT, check=False, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    tables = re.findall(r"^([A-Z]+) +compared.*\n((?:.+\n)+)", done.stdout, re.MULTILINE)
    return {title: {row.split()[0]: int(row.split()[1]) for row in rows.splitlines()} for title, rows in tables}


def test_eager_cases():
    counts = compared("--cases", 620)
    assert sum(counts["KIND"].values()) > 375
    assert counts["BODY"]["OpInfo"] > 100
    # A kind with no derivative is refused by most uses, so it may take more cases until one is compared.
    if missed := [name for name in KINDS if not counts["KIND"].get(name)]:
        counts["KIND"] |= compared("--only", ",".join(missed), "--cases", 60 * len(missed))["KIND"]
    assert [name for name in KINDS if not counts["KIND"].get(name)] == []
    assert [name for name, use in USES.items() if not use.compiles and not counts["USE"].get(name)] == []


def test_compiled_cases():
    # Inductor is left to `make fuzz`: its C++ builds are too slow for this slice.
    counts = compared("--compiled", "--cases", 12, "--skip", "inductor,inductor_dynamic")
    assert sum(counts["KIND"].values()) >= 8


@pytest.mark.cuda
def test_cases_on_a_gpu():
    pytest.importorskip("numpy")
    assert sum(compared("--device", "cuda", "--cases", 300, "--minutes", 2)["KIND"].values()) > 100


@pytest.fixture(scope="module")
def found():
    return json.loads(run_python("-m", "tests.fuzz.faulty", cwd=ROOT).stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("crashes", "failed the process dies (SIGKILL)"),
        ("hangs", "failed the process dies (timeout)"),
        ("correct", "compared"),
        ("no_conjugate", "failed wrong value"),
        ("dropped_term", "failed wrong value"),
        ("single_precision", "failed wrong value"),
        ("wrong_later", "failed wrong value"),
        ("draws", "failed wrong value"),
        ("raises", "failed IndexError: oops"),
        ("refuses", "failed MissingRuleError: no"),
        ("warns", "failed DeclopWarning: careful"),
    ],
)
def test_deliberate_faults_are_found(found, fault, outcome):
    assert found[fault].startswith(outcome)


def test_a_failure_is_shrunk_to_what_it_needs(found):
    assert found["shrunk"] == "kind=no_conjugate uses=backward body=integer_result dtype=complex128"
