"""Which kernel runs, what it sees, and what happens to what it returns."""

import numpy as np
import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, ContractError, MissingRuleError, Mut, Op, WithResiduals
from declop._torch import keys

from ..support import every_path


@pytest.mark.parametrize(("method", "key"), keys.METHOD_KEYS.items())
def test_a_method_is_registered_under_its_key(method, key):
    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    cls = type(Op)("Keyed", (Op,), {"forward": forward, method: lambda self, x: x + 1})
    try:
        assert torch._C._dispatch_has_kernel_for_dispatch_key("tests::keyed", keys.parse(key))
    finally:
        declop.unregister(cls)


@every_path
@pytest.mark.filterwarnings("ignore:Sparse|.*quantize")
def test_each_layout_reaches_its_kernel(path):
    class Which(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.tensor(0)

        def cpu(self, x):
            return torch.tensor(1)

        def sparse_cpu(self, x):
            return torch.tensor(2)

        def quantized_cpu(self, x):
            return torch.tensor(3)

    x = torch.eye(2)
    inputs = [x.to_sparse_csr(), x, x.to_sparse(), torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)]
    with path():
        assert [Which.apply(tensor).item() for tensor in inputs * 2] == [0, 1, 2, 3] * 2


@every_path
def test_a_sparse_result_passes(path):
    class Sparsify(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.to_sparse()

    with path():
        assert torch.equal(Sparsify.apply(torch.eye(2)).to_dense(), torch.eye(2))


@every_path
def test_a_device_with_no_kernel_is_named_with_the_method_to_add(path):
    class OnlyCuda(Op):
        def forward(self, x: Tensor) -> Tensor:
            """A signature alone."""
            raise NotImplementedError

        def cuda(self, x):
            return x + 1

    with path(), pytest.raises(MissingRuleError, match=r"(?s)OnlyCuda.*cannot run on cpu.*method `cpu`"):
        OnlyCuda.apply(torch.ones(1))
    with path(), pytest.raises(MissingRuleError, match="method `sparse_cpu`"):
        OnlyCuda.apply(torch.ones(1).to_sparse())


def test_an_op_with_no_tensor_dispatches_on_its_device():
    class Ramp(Op):
        def forward(self, n: int, device: torch.device | None = None) -> Tensor:
            return torch.zeros(n, device=device)

        def cpu(self, n, device):
            return torch.arange(float(n))

        def cuda(self, n, device):
            return torch.full((n,), 7.0)

    assert Ramp.apply(2).tolist() == Ramp.apply(2, torch.device("cpu")).tolist() == [0, 1]
    assert Ramp.apply(2, torch.device("meta")).is_meta
    if torch.cuda.is_available():
        assert Ramp.apply(2, torch.device("cuda")).tolist() == [7, 7]


def test_an_empty_list_reaches_a_kernel():
    class Count(Op):
        def forward(self, xs: list[Tensor]) -> Tensor:
            raise NotImplementedError

        def cpu(self, xs):
            return torch.tensor(len(xs))

    assert Count.apply([]) == 0


@every_path
@pytest.mark.parametrize("requires_grad", [False, True])
def test_neither_autograd_nor_autocast_acts_in_a_kernel(path, requires_grad):
    seen = []

    class Look(Op):
        def forward(self, x: Tensor) -> Tensor:
            with torch.enable_grad():
                own = x.detach().requires_grad_()
                (inner,) = torch.autograd.grad(own.square().sum(), own)
            seen.append((torch.is_grad_enabled(), (x @ x).dtype))
            return inner

    x = torch.eye(2, requires_grad=requires_grad)
    with path(), torch.autocast("cpu"):
        assert torch.equal(Look.apply(x), 2 * x)
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert seen == [(False, torch.float32)]


SHARING = {
    "itself": lambda x: x,
    "a view": lambda x: x[1:],
    "detached": lambda x: x.detach(),
    "through NumPy": lambda x: torch.from_numpy(np.asarray(x.detach())[1:]),
    "through DLPack": lambda x: torch.from_dlpack(x.detach()),
}


@every_path
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
def test_a_result_that_shares_memory_is_copied(path, mode, share):
    class Echo(Op):
        def forward(self, x: Tensor) -> Tensor:
            return share(x)

    class Twins(Op):
        def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
            fresh = x + 1
            return fresh, [share(fresh)]

    with path(), mode():
        x = torch.zeros(3)
        Echo.apply(x).add_(1)
        first, (second,) = Twins.apply(x)
        second.add_(1)
    assert (x.tolist(), first.tolist()) == ([0, 0, 0], [1, 1, 1])


@every_path
def test_a_result_that_is_a_view_of_a_temporary_may_be_written_to(path):
    class Flatten(Op):
        def forward(self, x: Tensor) -> Tensor:
            return (2 * x).view(-1)

    x = torch.ones(2, 2, requires_grad=True)
    with path():
        Flatten.apply(x).mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full((2, 2), 6.0))


@every_path
@pytest.mark.parametrize(
    ("annotation", "wrong"),
    [
        (Tensor, lambda x: None),
        (Tensor, lambda x: (x + 1,)),
        (Tensor, lambda x: x.detach().numpy()),
        (tuple[Tensor, Tensor], lambda x: x + 1),
        (tuple[Tensor, Tensor], lambda x: (x + 1, x + 2, x + 3)),
        (tuple[Tensor, int], lambda x: (x + 1, "2")),
        (list[Tensor], lambda x: [x + 1, None]),
        (WithResiduals[Tensor, Tensor], lambda x: (x + 1, x + 2)),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_wrong_structure_names_the_kernel(path, annotation, wrong, requires_grad):
    class Wrong(Op):
        def forward(self, x: Tensor) -> annotation:
            raise NotImplementedError

        @declop.kernel("cpu", when=lambda op, x: True)
        def faulty(self, x):
            return wrong(x)

    with path(), pytest.raises(ContractError, match=r"Wrong\.faulty did not return"):
        Wrong.apply(torch.ones(2, requires_grad=requires_grad))


@every_path
def test_a_returned_mut_tensor_is_the_argument_itself(path):
    class Bump(Op):
        def forward(self, x: Mut[Tensor], honest: bool) -> Mut[Tensor]:
            x.numpy()[...] += 1
            return x if honest else x.clone()

    x = torch.zeros(1)
    with path():
        assert Bump.apply(x, True) is x
        assert (x.item(), x._version) == (1, 1)
        with pytest.raises(ContractError, match="argument itself"):
            Bump.apply(x, False)


@every_path
def test_a_wrong_argument_names_the_parameter(path):
    class Takes(Op):
        def forward(self, x: Tensor, count: int, sizes: list[int] = (), *, scale: float = 1.0) -> Tensor:
            return x + 1

    x = torch.ones(1)
    calls = {
        "x must be a Tensor": lambda: Takes.apply([1.0], 1),
        "count must be an int": lambda: Takes.apply(x, 1.5),
        r"sizes\[i\] must be an int": lambda: Takes.apply(x, 1, ["a"]),
        "scale must be a float": lambda: Takes.apply(x, 1, scale=x),
    }
    with path():
        for message, call in calls.items():
            with pytest.raises(ArgumentError, match="Takes: " + message):
                call()
        with pytest.raises(TypeError, match=r"Takes\.apply\(\) missing.*'count'"):
            Takes.apply(x)
