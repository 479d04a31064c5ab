"""Every `case_` function of cases.py, run by two gloo processes on loopback. They start once, for all cases."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ..support import ROOT, run_python

CASES = re.findall(r"^def case_(\w+)", Path(__file__).with_name("cases.py").read_text(), re.MULTILINE)

pytestmark = pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()), reason="needs gloo"
)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    chosen = [item.callspec.id for item in request.session.items if item.module is request.module]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(folder / "cache"))

    def run(rank):
        done = run_python("-m", "tests.distributed.rank", rank, folder, *chosen, cwd=ROOT, env=env, check=False)
        report = folder / f"{rank}.json"
        return json.loads(report.read_text()) if report.exists() else {}, done.stderr

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.mark.parametrize("case", CASES)
def test_case(outcomes, case):
    for rank, (report, errors) in enumerate(outcomes):
        if report.get(case) != "passed":
            pytest.fail(f"rank {rank}: {report.get(case) or 'ended early: ' + errors[-3000:]}", pytrace=False)
