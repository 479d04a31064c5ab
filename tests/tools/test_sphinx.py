"""Sphinx's autodoc on a library of ops, with the real torch and with a mock of it."""

import pytest

from tests.support import run_python

LIBRARY = '''
import attrs
import torch
from torch import Tensor

import declop
import declop.testing
from declop import Mut, Needs, Op, WithResiduals
from declop.ops.aten import Relu


class Norm(Op, namespace="documented", autocast="float32", tags=[torch.Tag.pointwise]):
    """Normalise the rows."""

    eps: float = attrs.field(default=1e-6, validator=attrs.validators.gt(0))

    def forward(self, x: Tensor, shift: float = 0.0, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor]:
        """Divide x by its norm."""
        return WithResiduals(Relu.apply(x), x + 1)

    @declop.kernel("cuda", dtypes=torch.float16, when=lambda op, x, shift: declop.Unsupported("never"))
    def triton(self, x: Tensor, shift: float = 0.0):
        """The kernel for a GPU."""


class Loose(Norm):
    eps = 0.5


class Fill(Op):
    def forward(self, x: Mut[Tensor], also: Mut[list[Tensor]] | None = None) -> None:
        x.zero_()


class Twice(declop.HigherOrderOp):
    def forward(self, fn, x: Tensor) -> Tensor:
        return fn(fn(x))


class Total(Op, linear="x", gufunc="(n)->(n)"):
    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    @declop.kernel("cpu", numpy=True)
    def on_arrays(self, x):
        """With NumPy."""

    @declop.spelling
    def spelt(self, x):
        """Another way."""
        return torch.cumsum(x, -1)


class Layered(Op):
    def forward(self, x: Tensor, net: torch.nn.Module, work: declop.Scratch[Tensor]) -> declop.View[Tensor]:
        return x


class CubeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        """Without this, Sphinx shows the docstring of Function.forward."""
        return x**3


Cube = declop.from_function(CubeFunction, torch.ones(2))
declop.kernel("xpu", of=Cube)(Cube.as_kernel(lambda ctx, x: x * x * x))
fuser = declop.Fuser(Total, backend="eager")
layer = declop.as_module(Total())


@declop.kernel("xpu", of=Fill)
def fill_xpu(op: Fill, x: Tensor, also=None) -> None:
    """Added from outside."""


norm = Norm(eps=0.1)
name = declop.info(Norm).qualname
'''

INDEX = """
.. automodule:: documented
   :members:
   :undoc-members:
   :special-members: __call__

.. automethod:: documented.Norm.apply
   :no-index:
"""


@pytest.mark.parametrize("mocked", [[], ["torch"]], ids=["real", "mocked"])
def test_a_library_builds_its_docs(tmp_path, mocked):
    pytest.importorskip("sphinx")
    (tmp_path / "documented.py").write_text(LIBRARY)
    (tmp_path / "index.rst").write_text(INDEX)
    settings = f"extensions = ['sphinx.ext.autodoc']\nautodoc_mock_imports = {mocked}\n"
    (tmp_path / "conf.py").write_text(settings + "python_use_unqualified_type_names = True")
    run_python("-m", "sphinx", "-W", "-q", "-b", "text", ".", "built", cwd=tmp_path, fresh=bool(mocked))
    page = " ".join((tmp_path / "built" / "index.txt").read_text().replace("torch.", "").split())
    for expected in [
        "class documented.Norm(*, eps: float = 1e-06) Normalise the rows.",
        "class documented.Loose(*, eps: float = 0.5)",
        "__call__(x: Tensor, shift: float = 0.0) -> Tensor Divide x by its norm.",
        "Norm.apply(x: Tensor, shift: float = 0.0) -> Tensor Divide x by its norm.",
        "triton(x: Tensor, shift: float = 0.0) The kernel for a GPU.",
        "on_arrays(x) With NumPy.",
        "spelt(x) Another way.",
        "Module, work: ",
        "__call__(fn, x: Tensor) -> Tensor",
        "fill_xpu(op: Fill, x: Tensor, also=None) -> None Added from outside.",
    ]:
        assert expected in page


def test_a_library_imports_where_torch_is_a_magic_mock(tmp_path):
    (tmp_path / "documented.py").write_text(LIBRARY)
    source = """
        import inspect, sys, unittest.mock
        sys.modules["torch"] = unittest.mock.MagicMock()
        import declop, documented
        assert all(hasattr(declop, name) for name in declop.__all__)
        print(list(inspect.signature(documented.Norm.apply).parameters), documented.norm.eps)
    """
    assert run_python(source=source, cwd=tmp_path, fresh=True).stdout.strip() == "['x', 'shift'] 0.1"
