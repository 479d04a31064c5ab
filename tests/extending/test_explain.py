import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, Mut, Op, explain, kernel

from .support import Watching, Wrapped


def is_wide(op, x):
    return x.shape[-1] > op.width


class Silent(Op, namespace="explaining"):
    """No kernel of this op can run."""

    width: int = 4

    def forward(self, x: Tensor) -> Tensor:
        pytest.fail("ran")

    def cpu(self, x):
        pytest.fail("ran")

    @kernel("cpu", priority=5, when=is_wide)
    def wide(self, x):
        pytest.fail("ran")

    @kernel(Wrapped)
    @kernel(Watching)
    def python(self, x):
        pytest.fail("ran")

    def cuda(self, x): ...
    def sparse_cpu(self, x): ...
    def backward_cuda(self, grad, x): ...


def lines(*args, **kwargs):
    return [" ".join(line.split()) for line in explain(*args, **kwargs).splitlines()]


def has(found, *starts):
    return all(any(line.startswith(start) for line in found) for start in starts)


def at(function):
    return f"test_explain.py:{function.__code__.co_firstlineno}"


def test_the_table_says_what_serves_each_key_and_where_it_is():
    found = lines(Silent)
    assert found[1] == "explaining::silent(Tensor x, *, SymInt width=4) -> Tensor"
    assert found[4:6] == [
        f"CPU wide written {at(Silent.wide)} priority 5, when is_wide",
        f"else cpu written {at(Silent.cpu)}",
    ]
    assert has(
        found,
        f"CUDA cuda written {at(Silent.cuda)}",
        "SparseCPU sparse_cpu written",
        f"other devices forward written {at(Silent.forward)}",
        "Meta forward derived",
        "Autograd forward derived",
        "AutogradCUDA backward_cuda written",
        "forward AD forward derived",
        "FuncTorchBatched forward derived",
        "Wrapped python written",
    )
    assert not has(found, "This call")


def test_it_tells_inherited_kernels_and_plugins_apart():
    class Child(Silent):
        def cuda(self, x): ...

    @kernel("xpu", of=Child)
    def vendor(op, x): ...

    assert has(
        lines(Child),
        "CUDA cuda written",
        f"else cpu inherited {at(Silent.cpu)} from Silent",
        f"XPU vendor plug-in {at(vendor)} from {__name__}",
    )


def test_it_shows_what_is_missing():
    class Bare(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        def cuda(self, x): ...

    found = lines(Bare, torch.ones(1))
    assert has(found, "CPU nothing missing", "Meta nothing missing write fake", "Autograd nothing missing")
    assert has(found, "This call runs nothing at CPU", "not cuda: it is for CUDA, and this call is on CPU")


def test_it_shows_every_written_rule():
    class Full(Op, autocast="float32"):
        def forward(self, x: Mut[Tensor]) -> None:
            x.add_(1)

        def fake(self, x): ...
        def backward(self, grad_x, new_x): ...
        def jvp(self, tangents): ...
        def vmap(self, dims, x): ...
        def flops(self, x): ...
        def sharding(self, x): ...

    assert has(
        lines(Full),
        "Meta fake written",
        f"Autograd backward written {at(Full.backward)} saves new_x",
        "forward AD jvp written",
        "FuncTorchBatched vmap written",
        "AutocastCPU casts the arguments derived",
        "ADInplaceOrView counts the writes",
        "FlopCounterMode flops written",
        "DTensor sharding written",
    )


def test_with_arguments_it_names_the_kernel_and_why_not_the_others():
    x = torch.ones(3, requires_grad=True)
    assert has(
        lines(Silent, x),
        "This call runs cpu at CPU",
        "not wide: its `when`, is_wide, is false",
        "not cuda: it is for CUDA, and this call is on CPU",
        "not forward: it runs only where no other kernel does",
        "Its gradient comes from forward",
    )
    assert has(lines(Silent(width=2), x=x), "This call runs wide", "not cpu: its priority, 0, is below the 5 of wide")
    with declop.use(Silent, "forward"):
        assert has(lines(Silent, x), "This call runs forward", "not cpu: forward is forced by declop.use")
    with declop.use(Silent, "cuda"):
        assert has(lines(Silent, x), "This call runs nothing")


def test_it_follows_layouts_subclasses_modes_and_fake_tensors():
    x = torch.ones(3)
    assert has(lines(Silent, x.to_sparse()), "This call runs sparse_cpu at SparseCPU")
    assert has(lines(Silent, x.to("meta")), "This call runs forward at Meta (derived")
    assert has(lines(Silent, Wrapped(x)), "This call runs python at Wrapped", "not cpu: the call ends at Wrapped first")
    with Watching():
        assert has(lines(Silent, x), "This call runs python at Watching")
    with torch._subclasses.FakeTensorMode():
        assert has(lines(Silent, torch.ones(3)), "This call runs forward at Meta")


def test_an_op_with_no_tensor_goes_by_its_device():
    class Make(Op):
        def forward(self, n: int, device: torch.device) -> Tensor:
            return torch.ones(n, device=device)

        def cuda(self, n, device): ...

    assert has(lines(Make, 2, "cuda"), "This call runs cuda at CUDA", "BackendSelect picks")


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_it_shows_what_others_have_registered(lib):
    class Theirs(Silent, namespace=lib.ns):
        pass

    lib.impl("theirs", lambda x: x, "XPU")
    torch.library.register_autograd(f"{lib.ns}::theirs", lambda ctx, grad: grad, lib=lib)
    found = lines(Theirs)
    assert has(found, "XPU its XPU kernel torch.library", "Autograd its Autograd kernel torch.library")
    assert not has(found, "AutogradCUDA backward_cuda")


def test_a_higher_order_op_is_explained_without_calling_its_function():
    class Twice(declop.HigherOrderOp):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(fn(x))

    for function in (torch.sin, lambda x: pytest.fail("ran")):
        assert has(lines(Twice, function, torch.ones(1)), "This call runs forward at CPU")


def test_an_imported_op_shows_the_dispatchers_table():
    from declop.ops.aten import Add, Linear

    x = torch.ones(1, requires_grad=True)
    assert has(lines(Add), "aten::add.Tensor(", "aten::add.Scalar(", "CPU its CPU kernel C++")
    found = lines(Add, x, x)
    assert has(found, "This call runs its CPU kernel at CPU", "Its gradient comes from its Autograd kernel")
    assert not has(found, "aten::add.Scalar(")
    assert has(lines(Linear), "CPU its CompositeImplicitAutograd kernel")


@pytest.mark.parametrize("arguments", [(1,), (torch.ones(1), 2)])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ArgumentError, match="Silent"):
        explain(Silent, *arguments)
