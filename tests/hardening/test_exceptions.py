"""An exception in any method keeps its type and traceback, and leaves the thread as it was."""

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import declop
from declop import Op

from ..support import every_path


class Oops(Exception):
    pass


def thread_state():
    C = torch._C
    return (
        torch.is_grad_enabled(),
        C._is_fwd_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        C._dispatch_tls_local_include_set().raw_repr(),
        C._dispatch_tls_local_exclude_set().raw_repr(),
        C._len_torch_function_stack(),
        C._len_torch_dispatch_stack(),
        C._get_torch_function_state(),
        C._functorch.get_dynamic_layer_stack_depth(),
        C._functorch.get_single_level_autograd_function_allowed(),
    )


def plain(op, x):
    return op(x.detach())


def trained(op, x):
    op(x).sum().backward()


def transformed(op, x):
    torch.func.vmap(torch.func.grad(lambda x: op(x).sum()))(x)


def pushed(op, x):
    torch.func.jvp(op, (x,), (x,))


def faked(op, x):
    with FakeTensorMode() as mode:
        op(mode.from_tensor(x))


def counted(op, x):
    with FlopCounterMode(display=False):
        op(x)


def batched(op, x):
    torch.vmap(op)(x.detach())


USES = {
    "cpu": [plain, trained, transformed, pushed],
    "when": [plain, trained],
    "forward": [faked, pushed],
    "fake": [faked],
    "save": [trained, transformed],
    "backward": [trained, transformed],
    "backward_cpu": [trained, transformed],
    "jvp": [pushed],
    "vmap": [batched],
    "flops": [counted],
}


def failing(method, error):
    def fail():
        raise error

    def forward(self, x: Tensor) -> Tensor:
        return fail() if method == "forward" else x * 2

    methods = {
        "cpu": {"cpu": lambda self, x: fail(), "forward": signature_alone, "backward": lambda self, grad: grad},
        "when": {"own": declop.kernel("cpu", when=lambda op, x: fail())(lambda self, x: x * 2)},
        "forward": {"cpu": lambda self, x: x * 2},
        "fake": {"fake": lambda self, x: fail()},
        "save": {"save": lambda self, x: fail(), "backward": lambda self, grad, saved: grad},
        "backward": {"backward": lambda self, grad: fail()},
        "backward_cpu": {"backward_cpu": lambda self, grad: fail()},
        "jvp": {"jvp": lambda self, tangents: fail()},
        "vmap": {"vmap": lambda self, dims, x: fail()},
        "flops": {"flops": lambda self, x: fail()},
    }
    return type(Op)("Failing", (Op,), {"__qualname__": "<locals>.Failing", "forward": forward, **methods[method]})


def signature_alone(self, x: Tensor) -> Tensor:
    raise NotImplementedError


@every_path
@pytest.mark.parametrize("kind", [Oops, KeyboardInterrupt])
@pytest.mark.parametrize(("method", "use"), [(method, use) for method, uses in USES.items() for use in uses])
def test_an_exception_passes_through_whole(path, kind, method, use):
    error = kind("mine")
    op, x = failing(method, error)(), torch.ones(2, 2, requires_grad=True)
    with path(), torch.autocast("cpu"):
        before = thread_state()
        with pytest.raises(kind) as caught:
            use(op, x)
        assert thread_state() == before
    assert caught.value is error
    assert caught.traceback[-1].name == "fail"
