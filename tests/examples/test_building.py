"""How the example library is built: its C++ on first use, and its wheel."""

import zipfile

import pytest
import torch
from fusedops import SwiGLU
from fusedops.backends import build, cpp
from torch.testing import assert_close

from ..support import run_python
from . import EXAMPLES
from .test_kernels import assert_same_function, norm_by_torch, norm_in_place


@pytest.fixture
def cache_folder(monkeypatch, tmp_path):
    """The library as it is before its first use."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build.library.cache_clear()
    yield tmp_path / "fusedops"
    build.library.cache_clear()
    cpp._function.cache_clear()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_ops_warn_once_and_run_forward(cache_folder, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    x, y = torch.randn(2, 3, 4)
    with pytest.warns(RuntimeWarning, match="cannot build its C.. kernels") as warnings:
        assert_close(SwiGLU.apply(x, y), x * x.sigmoid() * y)
        assert_same_function(norm_in_place, norm_by_torch, x, y, torch.randn(4))
    assert len(warnings) == 1
    assert list(cache_folder.iterdir()) == []


@pytest.mark.filterwarnings("ignore:fusedops cannot build")
def test_the_kernels_are_built_once(cache_folder, monkeypatch):
    if build.library() is None:
        pytest.skip("needs a C++ compiler")
    build.library.cache_clear()
    monkeypatch.setenv("PATH", "")
    assert build.library() is not None
    assert len(list(cache_folder.iterdir())) == 1


def test_the_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=EXAMPLES)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "fusedops/backends/kernels.cpp" in wheel.namelist()
        wheel.extractall(tmp_path)
    source = "import torch, fusedops as f; print(f.__file__, f.NMS.apply(torch.eye(4)[:1], torch.ones(1)).tolist())"
    assert run_python(source=source, cwd=tmp_path).stdout.split() == [str(tmp_path / "fusedops/__init__.py"), "[0]"]
