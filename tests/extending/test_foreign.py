"""What `torch.library` registers for a declop op counts on both paths, after the op has been called too."""

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import declop
from declop import Op

from .support import Watching, Wrapped, compiled, gradient, ran

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.fixture(params=["forward alone", "with a kernel and rules"])
def cls(request, lib):
    class Plain(Op, namespace=lib.ns):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    class Full(Plain):
        def cpu(self, x):
            return x + 1

        def fake(self, x):
            return torch.empty_like(x)

        def backward(self, grad):
            return grad

    cls = Plain if request.param == "forward alone" else Full
    assert (ran(cls), gradient(cls.apply)) == (1, 1)
    return cls


def calls(cls):
    return cls.apply, cls(), declop.info(cls).overload


def test_register_kernel_and_its_removal(cls, lib):
    with torch.library._scoped_library(lib.ns, "FRAGMENT") as other:
        torch.library.register_kernel(declop.info(cls).qualname, "cpu", lambda x: x + 2, lib=other)
        assert ran(cls) == ran(cls, torch.zeros(1, requires_grad=True)) == 2
        assert "runs its CPU kernel at CPU (torch.library" in declop.explain(cls, torch.ones(1))
    assert ran(cls) == 1


@pytest.mark.parametrize("file", ["/ab/k.cpp", "/a b/k.cpp"])
def test_a_cpp_kernel_counts_whatever_its_source_path(cls, lib, file):
    """Only the dispatcher's table shows such a kernel, so this one is registered without `torch.library`."""

    class Fresh(cls):
        pass

    extension = torch._C._dispatch_library("IMPL", lib.ns, "", file, 1)
    try:
        extension.impl("fresh", "CPU", lambda x: x + 2, False)
        for call in calls(Fresh):
            assert call(torch.zeros(1)) == call(torch.zeros(1, requires_grad=True)) == 2
    finally:
        extension.reset()


def test_register_fake(cls, lib):
    torch.library.register_fake(declop.info(cls).qualname, lambda x: x.new_empty(5), lib=lib)
    for call in calls(cls):
        assert call(torch.ones(1, device="meta")).shape == (5,)
        with FakeTensorMode():
            assert call(torch.ones(1)).shape == (5,)
    assert "register_fake" in declop.explain(cls)


def test_register_autograd(cls, lib):
    torch.library.register_autograd(declop.info(cls).qualname, lambda ctx, grad: grad * 5, lib=lib)
    for call in (*calls(cls), compiled(cls.apply), torch.vmap(cls.apply)):
        assert gradient(call) == 5
    assert ran(cls) == 1


def test_register_vmap(cls, lib):
    torch.library.register_vmap(declop.info(cls).qualname, lambda info, dims, x: (x + 9, dims[0]), lib=lib)
    for call in calls(cls):
        assert torch.vmap(call)(torch.zeros(2, 1)).tolist() == [[9], [9]]


def test_register_autocast(cls, lib):
    torch.library.register_autocast(declop.info(cls).qualname, "cpu", torch.float16, lib=lib)
    for call in calls(cls):
        assert call(torch.ones(1)).dtype is torch.float32
        with torch.autocast("cpu"):
            assert call(torch.ones(1)).dtype is torch.float16


def test_register_torch_dispatch(cls, lib):
    name, x = declop.info(cls).qualname, torch.zeros(1)
    torch.library.register_torch_dispatch(name, Watching, lambda mode, op, types, args, kwargs: args[0] + 4, lib=lib)
    torch.library.register_torch_dispatch(name, Wrapped, lambda kind, op, types, args, kwargs: args[0] + 6, lib=lib)
    for call in calls(cls):
        with Watching():
            watched = call(x)
        assert (watched, call(Wrapped(x)).inner, call(x)) == (4, 6, 1)
