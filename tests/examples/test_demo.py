import pytest
import torch

from ..support import run_python


def test_the_demo_runs_anywhere_without_a_compiler(tmp_path):
    printed = run_python("-m", "declop.demo", cwd=tmp_path, env={"PATH": "", "CXX": "no-such-compiler"}).stdout
    assert "demo.rms_norm.default, demo.swiglu.default" in printed
    assert "Careless fails" in printed


@pytest.mark.parametrize("wrong", [0.001, float("nan")])
def test_a_mismatch_ends_the_demo_with_an_error(wrong):
    from declop import demo

    with pytest.raises(SystemExit, match="MISMATCH in results"):
        demo.compare("results", [torch.zeros(2), torch.tensor([0, wrong])], [torch.zeros(2), torch.zeros(2)])
