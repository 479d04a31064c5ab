"""`existing=` on an extension that is built here."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils import cpp_extension

import declop
from declop import DefinitionError, Op

from .support import compiled

pytestmark = pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="needs c++ and ninja")


@pytest.fixture(scope="module", autouse=True)
def extension(tmp_path_factory):
    source, folder = Path(__file__).with_name("extension.cpp"), tmp_path_factory.mktemp("extension")
    cpp_extension.load("native", [str(source)], ["-O0"], build_directory=str(folder), is_python_module=False)


@pytest.fixture
def pair():
    return [torch.randn(3, 2, dtype=torch.float64).t().requires_grad_() for _ in range(2)]


def test_written_rules_make_it_train_compile_and_export(pair):
    class MulAdd(Op, existing="native::muladd"):
        c: float = 0.0

        def forward(self, a: Tensor, b: Tensor) -> Tensor:
            raise NotImplementedError

        def fake(self, a, b):
            return a.new_empty(a.shape)

        def backward(self, grad, a, b):
            return grad * b, grad * a

        def sparse_cpu(self, a, b):
            return a * b

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return MulAdd(c=2)(a, b)

    a, b = pair
    assert torch.autograd.gradgradcheck(MulAdd(c=2), pair)
    torch.library.opcheck(torch.ops.native.muladd, (a, b, 2.0))
    torch.testing.assert_close(torch.autograd.grad(compiled(Model())(a, b).sum(), pair), (b, a))
    torch.testing.assert_close(torch.export.export(Model(), (a, b)).module()(a, b), a * b + 2)
    torch.testing.assert_close(MulAdd.apply(a.detach().to_sparse(), b.detach().to_sparse()).to_dense(), a * b)
    assert "CPU its CPU kernel C++ extension.cpp:" in " ".join(declop.explain(MulAdd).split())


def test_a_reference_supplies_the_rules_even_for_inductor(pair):
    class MulAdd(Op, existing="native::muladd"):
        def forward(self, a: Tensor, b: Tensor, c: float = 0.0) -> Tensor:
            return a * b + c

    a, b = pair
    assert torch.autograd.gradcheck(torch.ops.native.muladd, pair, check_forward_ad=True)
    torch.testing.assert_close(torch.vmap(MulAdd.apply)(a, b), a * b)
    with torch.no_grad():  # the kernel's result is contiguous, and that of forward is not
        torch.testing.assert_close(torch.compile(MulAdd.apply, fullgraph=True)(a, b, 1.0), a * b + 1)


def test_disagreements_are_refused():
    with pytest.raises(DefinitionError, match="c is float in the schema, but SymInt in Python"):

        class Typed(Op, existing="native::muladd"):
            def forward(self, a: Tensor, b: Tensor, c: int) -> Tensor: ...

    with pytest.raises(DefinitionError, match=r"its own: CPU \(extension.cpp:\d+\)"):

        class Again(Op, existing="native::muladd"):
            def forward(self, a: Tensor, b: Tensor, c: float) -> Tensor: ...
            def cpu(self, a, b, c): ...


def test_a_kernel_in_cpp_serves_an_op_that_a_class_defines(pair):
    class Muladd(Op, namespace="half_native"):
        def forward(self, a: Tensor, b: Tensor, c: float) -> Tensor:
            return torch.zeros_like(a)

    for call in (Muladd.apply, torch.ops.half_native.muladd):
        torch.testing.assert_close(call(*pair, 1.0), pair[0] * pair[1] + 1)


def test_a_namespace_that_a_library_brought_imports_as_classes(pair):
    from declop.ops.native import Muladd

    a, b = (tensor.detach() for tensor in pair)
    torch.testing.assert_close(Muladd.apply(a, b, c=1.0), a * b + 1)
