"""Which device and which thread an op's work lands on."""

import contextlib
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import declop
from declop import Op
from declop._cli.main import main
from declop._torch import thread_state

from ..support import generally, through_dispatcher
from .support import compiled, ones

PATHS = {
    "direct": (contextlib.nullcontext, lambda op: op.apply),
    "dispatcher": (through_dispatcher, lambda op: op.apply),
    "general": (generally, lambda op: op.apply),
    "torch.ops": (contextlib.nullcontext, lambda op: declop.info(op).overload),
    "compiled": (contextlib.nullcontext, lambda op: compiled(op.apply)),
}


@pytest.fixture(params=PATHS)
def entry(request):
    """Turns a class into a function that calls it by one path."""
    context, function_of = PATHS[request.param]
    with context():
        yield function_of


@pytest.mark.parametrize(
    ("choose", "use_reentrant"),
    [(declop.use, False), (lambda op, name: declop.prefer(name), True)],
    ids=["use", "prefer"],
)
def test_a_choice_of_kernel_holds_on_the_backward_thread(device, entry, choose, use_reentrant):
    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def cpu(self, x):
            return x * x * 100

        cuda = privateuse1 = cpu

    square = entry(Square)
    for _ in range(4):  # the first two calls take other code than the later ones
        x = ones(device)
        with choose(Square, "forward"):
            checkpoint(lambda x: square(x) * x, x, use_reentrant=use_reentrant).sum().backward()
        assert x.grad.tolist() == [3, 3]
    x = ones(device)
    checkpoint(lambda x: square(x) * x, x, use_reentrant=use_reentrant).sum().backward()
    assert x.grad.tolist() == [102, 102]


def test_state_for_the_backward_thread_lives_as_long_as_it_is_stashed():
    value = {1}
    reference = weakref.ref(value)
    thread_state.stash("tests.value", value)
    del value
    assert reference() == {1}
    thread_state.stash("tests.value", None)
    assert reference() is None


def test_kernels_run_with_the_device_of_their_tensors_current(second_device, entry):
    module, seen = torch.get_device_module(second_device), []

    class Twice(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def cuda(self, x):
            seen.append(module.current_device())
            return x * 2

        def backward_cuda(self, grad):
            seen.append(module.current_device())
            return grad * 2

        privateuse1, backward_privateuse1 = cuda, backward_cuda

    twice = entry(Twice)
    for index in (1, 1, 0, 1):
        x = ones(torch.device(second_device.type, index))
        seen.clear()
        twice(x.detach())
        with torch.autograd.set_multithreading_enabled(False):  # or the engine's own thread has the right device
            twice(x).sum().backward()
        assert (seen, module.current_device()) == (3 * [index], 0)


def test_when_is_asked_with_the_device_of_the_tensors_current(second_device, entry):
    module, seen = torch.get_device_module(second_device), []

    def when(op, tensor):
        seen.append(module.current_device())
        return True

    class Twice(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        @declop.kernel(second_device.type, when=when)
        def doubled(self, x):
            return x * 2

        @declop.kernel(second_device.type, when=when, backward=True)
        def doubled_backward(self, grad):
            return grad * 2

    twice = entry(Twice)
    for _ in range(4):
        seen.clear()
        with torch.autograd.set_multithreading_enabled(False):
            twice(ones(second_device)).sum().backward()
        assert len(seen) >= 2 and set(seen) == {1}


def test_the_current_device_comes_back_after_an_error(second_device, entry):
    class Fails(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def cuda(self, x):
            raise ZeroDivisionError

        privateuse1 = cuda

    with pytest.raises(ZeroDivisionError):
        entry(Fails)(torch.ones(2, device=second_device))
    assert torch.get_device_module(second_device).current_device() == 0


class Timed(Op, namespace="placement"):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def samples(self, device):
        yield (torch.ones(2, device=device),)


def test_bench_waits_for_the_device_of_the_sample(second_device, monkeypatch):
    waited, synchronize = [], torch.accelerator.synchronize
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: (waited.append(device), synchronize(device)))
    assert main(["bench", f"{__name__}:Timed", f"--device={second_device}", "--no-compile", "--seconds=0.01"]) == 0
    assert set(waited) == {second_device}


def test_record_sees_the_calls_of_the_backward_thread(device):
    class Outer(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def backward(self, grad):
            return Timed.apply(grad)

    with declop.record() as calls:
        Outer.apply(ones(device)).sum().backward()
    assert calls.counts[declop.info(Timed).overload.name()] == 1


def test_a_kernel_above_the_backends_is_not_entered_again_by_its_own_backward_pass(device):
    entered = []

    class Square(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        @declop.kernel("Autograd")
        def slope(self, x):
            entered.append(None)
            assert len(entered) == 1
            return torch.autograd.grad(checkpoint(lambda x: self(x) * x, x, use_reentrant=False).sum(), x)[0]

    assert Square.apply(ones(device)).tolist() == [3, 3]


class DeviceComparison(torch.fx.Interpreter):
    """Inductor would trust the device that a node was traced with."""

    def run_node(self, node):
        value, traced = super().run_node(node), node.meta.get("val")
        if isinstance(value, Tensor) and isinstance(traced, Tensor):
            assert value.device == traced.device, node.name
        return value


class Scale(Op, namespace="placement", abstract=True):
    def forward(self, s: Tensor, x: Tensor) -> Tensor:
        return x * s


class ByKernel(Scale):
    def backward_cpu(self, grad, s, x):
        return (grad * x).sum(), grad * s

    backward_cuda = backward_privateuse1 = backward_cpu


class ByRule(Scale):
    def backward(self, grad, s, x):
        return (grad * x).sum(), grad * s


class ByUntraceableRule(Scale):
    def backward(self, grad, s, x):
        return ((grad * x).sum(), grad * s) if grad.any() else (None, None)


class Derived(Scale):
    pass


@pytest.mark.parametrize("op", [ByKernel, ByRule, ByUntraceableRule, Derived], ids=lambda op: op.__name__)
def test_the_gradient_of_a_cpu_scalar_is_on_the_cpu(accelerator, op):
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(DeviceComparison(graph).run))
    for f in (lambda s, x: op.apply(s * s, x), compiled(lambda s, x: op.apply(s * s, x), backend)):
        for _ in range(3):
            s, x = torch.tensor(3.0, requires_grad=True), ones(accelerator)
            found = torch.autograd.grad(f(s, x).sum(), (s, x))
            torch.testing.assert_close(found, (torch.tensor(12.0), torch.full_like(x, 9)))


def test_autocast_casts_the_arguments_and_is_off_inside(device, entry):
    seen = []

    class Product(Op, autocast=torch.float64):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

        def cpu(self, x):
            seen.append(torch.is_autocast_enabled(device))
            return x * 2

        def backward_cpu(self, grad):
            seen.append(torch.is_autocast_enabled(device))
            return grad * 2

        cuda = privateuse1 = cpu
        backward_cuda = backward_privateuse1 = backward_cpu

    product = entry(Product)
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            y = product(ones(device))
            y.sum().backward()
    assert y.dtype is torch.float64 and seen == 6 * [False]
