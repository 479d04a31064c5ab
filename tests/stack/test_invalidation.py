"""A change to an op recompiles the functions that use it, and no others."""

import pytest
import torch
from torch import Tensor

import declop
from declop import Op

from .support import compiled
from .test_caches import gradient


def scaling(factor):
    class Scaling(Op, namespace="stack_invalidation"):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * factor

    return Scaling


class Bystander(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x * 7


@pytest.fixture
def bystander():
    """A function that is compiled before the test, and must not be compiled again."""
    graphs = []
    function = compiled(lambda x: Bystander.apply(x), graphs)
    assert gradient(function) == 7 and len(graphs) == 2
    yield
    assert gradient(function) == 7 and len(graphs) == 2


def test_an_op_may_be_redefined_more_often_than_the_recompile_limit(bystander):
    function = compiled(lambda x: torch.ops.stack_invalidation.scaling(x))
    for factor in range(torch._dynamo.config.recompile_limit + 2):
        scaling(factor)
        assert gradient(function) == factor


def test_a_kernel_that_tracing_would_have_used_is_added_and_removed(bystander):
    op = scaling(2)
    function = compiled(lambda x: op.apply(x))
    assert gradient(function) == 2

    @declop.kernel("AutogradCPU", of=op)
    def tripled(self, x):
        return x * 3

    assert gradient(function) == 3
    declop.unregister(tripled)
    assert gradient(function) == 2


@pytest.fixture(params=["CPU", "CompositeImplicitAutograd"])
def foreign(request):
    name = f"copy_{request.param}_{request.function.__name__}".lower()
    library = torch.library.Library("stack_invalidation", "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, torch.clone, request.param)
    if request.param == "CPU":
        torch.library.register_fake(f"stack_invalidation::{name}", torch.empty_like, lib=library)
        torch.library.register_autograd(f"stack_invalidation::{name}", lambda ctx, grad: grad, lib=library)

    def attach(factor):
        class Attached(Op, existing=f"stack_invalidation::{name}", override=True):
            def forward(self, x: Tensor) -> Tensor:
                raise NotImplementedError

            def backward(self, grad):
                return grad * factor

        return Attached

    overload = getattr(torch.ops.stack_invalidation, name).default
    attach.library = library
    return compiled(lambda x: overload(x)), attach


def test_a_function_that_was_compiled_before_a_class_attached_itself(foreign):
    function, attach = foreign
    assert gradient(function) == 1
    for factor in (2, 3):
        attached = attach(factor)
        assert gradient(function) == factor
    declop.unregister(attached)
    assert gradient(function) == 1


@pytest.mark.parametrize("foreign", ["CPU"], indirect=True)
def test_attaching_before_the_first_compile_leaves_other_functions_alone(foreign, bystander):
    function, attach = foreign
    for factor in (2, 3):
        attach(factor)
        assert gradient(function) == factor
