import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from declop import ContractError, Mut, Op

M, K, N = 3, 5, 7
PRODUCT = 2 * M * N * K


def opaque(a, b):
    return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())


class Product(Op, namespace="stack_flops"):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


class WithKernel(Product):
    def cpu(self, a, b):
        return opaque(a, b)


class WithBackward(WithKernel):
    def backward(self, grad, a, b):
        return grad @ b.T, a.T @ grad


class WithBackwardKernel(WithKernel):
    def backward_cpu(self, grad, a, b):
        return opaque(grad, b.T), opaque(a.T, grad)


class Written(Product):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return opaque(a, b)

    def flops(self, a, b):
        return 2 * a.numel() * b.shape[1]


class Outer(Product):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return WithKernel.apply(a, b)


def counted(function, **options):
    with FlopCounterMode(display=False, **options) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("op", [Product, WithKernel, Written, Outer])
def test_a_product_counts_as_mm_does(op):
    a, b = torch.randn(M, K), torch.randn(K, N)
    with FlopCounterMode(display=False) as counter:
        got = op.apply(a, b)
    torch.testing.assert_close(got, a @ b)
    assert counter.get_total_flops() == counted(lambda: a @ b) == PRODUCT
    assert [str(name).partition(".")[0] for name in counter.get_flop_counts()["Global"]] == ["stack_flops"]


@pytest.mark.parametrize("op", [Product, WithKernel])
def test_tensors_without_data_count_too(op):
    assert counted(lambda: op.apply(torch.empty(M, K, device="meta"), torch.empty(K, N, device="meta"))) == PRODUCT
    with torch._subclasses.FakeTensorMode():
        assert counted(lambda: op.apply(torch.empty(M, K), torch.empty(K, N))) == PRODUCT


@pytest.mark.parametrize(("op", "products"), [(WithBackward, 3), (WithBackwardKernel, 3), (Product, 4)])
def test_the_backward_pass_counts_and_so_does_running_forward_again(op, products):
    a, b = torch.randn(M, K, requires_grad=True), torch.randn(K, N, requires_grad=True)
    assert counted(lambda: op.apply(a, b).sum().backward()) == products * PRODUCT


def test_the_count_goes_to_the_module():
    class Layer(torch.nn.Module):
        def forward(self, a):
            return WithKernel.apply(a, torch.ones(K, N))

    with FlopCounterMode(display=False) as counter:
        torch.nn.Sequential(Layer())(torch.ones(M, K))
    assert counter.get_flop_counts()["Sequential.0"] == {torch.ops.stack_flops.with_kernel: PRODUCT}


def test_a_formula_from_the_caller_wins():
    mapping = {torch.ops.stack_flops.written: lambda *shapes, out_shape: 11}
    assert counted(lambda: Written.apply(torch.ones(M, K), torch.ones(K, N)), custom_mapping=mapping) == 11


def test_counting_repeats_no_write_and_no_draw():
    class Shake(Op, random=True):
        def forward(self, x: Mut[Tensor]) -> None:
            x.add_(torch.rand(2, 2) @ torch.eye(2))

        def cpu(self, x):
            x.add_(torch.rand(2, 2))

    x = torch.zeros(2, 2)
    assert counted(lambda: Shake.apply(x)) == 16
    after = torch.rand(1)
    torch.manual_seed(0)
    torch.testing.assert_close((x, after), (torch.rand(2, 2), torch.rand(1)))


def test_what_cannot_be_counted_warns():
    class Unknown(Op):
        def forward(self, a: Tensor) -> Tensor:
            raise NotImplementedError

        def cpu(self, a):
            return opaque(a, a)

    with pytest.warns(UserWarning, match="Unknown is left out.*`flops`"):
        assert counted(lambda: Unknown.apply(torch.ones(2, 2))) == 0


def test_flops_must_give_a_number():
    class Forgetful(Product):
        def flops(self, a, b):
            a.numel()

    with pytest.raises(ContractError, match=r"Forgetful\.flops must return a number"):
        counted(lambda: Forgetful.apply(torch.ones(M, K), torch.ones(K, N)))


def test_the_profiler_shows_the_op_by_name():
    a, b = torch.randn(M, K, requires_grad=True), torch.randn(K, N)
    WithBackwardKernel.apply(a, b)
    with torch.profiler.profile(record_shapes=True) as profile:
        WithBackwardKernel.apply(a, b).sum().backward()
        Product.apply(a.detach(), b)
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["stack_flops::product"] == shapes["stack_flops::with_backward_kernel"] == [[M, K], [K, N]]
    assert "stack_flops::with_backward_kernel_backward" in shapes
