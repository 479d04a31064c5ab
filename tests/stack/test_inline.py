import pytest
import torch
from torch import Tensor

import declop
from declop import Mut, Op

from .support import compiled, exported, targets


class Inlined(Op, namespace="stack_inline", inline=True):
    pass


class Softsign(Inlined):
    scale: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x / (1 + x.abs())


class Round(Inlined, surrogate=True):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def backward(self, grad):
        return grad * 3


def names_an_op(graph):
    return "stack_inline" in graph.code


def test_inductor_fuses_forward_with_its_neighbours():
    from torch._inductor.utils import run_and_get_code

    x = torch.randn(64)
    y, (code,) = run_and_get_code(torch.compile(lambda x: Softsign(scale=2.0)(x.sin()) + 1, fullgraph=True), x)
    torch.testing.assert_close(y, 2 * torch.nn.functional.softsign(x.sin()) + 1)
    assert code.count("async_compile.cpp_pybinding(") == 1 and "= torch.ops.stack_inline" not in code


def test_gradients_are_the_written_or_the_derived_ones():
    x, graphs = torch.randn(8, requires_grad=True), []
    compiled(lambda x: Round.apply(x) + Softsign.apply(x), graphs)(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 + (1 + x.abs()) ** -2)
    assert len(graphs) == 2 and not any(map(names_an_op, graphs))


def test_export_keeps_one_node():
    program = exported(Softsign(), torch.randn(3))
    assert targets(program) == targets(program.run_decompositions()) == ["stack_inline.softsign.default"]


def test_writes_aliases_and_sizes_from_data_mean_what_they_do_eagerly():
    class Mixed(Inlined):
        def forward(self, total: Mut[Tensor], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            total.add_(x.sum())
            return x, x[:1].expand(3), x[x > 0]

    def model(total, x):
        same, spread, positive = Mixed.apply(total, x)
        return same.add_(1), spread.add_(x), positive.sum()

    given, graphs = [torch.zeros(()), torch.tensor([1.0, -2.0, 3.0])], []
    copies = [tensor.clone() for tensor in given]
    torch.testing.assert_close((compiled(model, graphs)(*given), given), (model(*copies), copies))
    assert not names_an_op(graphs[0])


def test_a_conjugate_inside_forward_counts():
    class Power(Inlined):
        def forward(self, z: Tensor) -> Tensor:
            return z.conj() * z

    z = torch.randn(4, dtype=torch.complex64)
    torch.testing.assert_close(compiled(Power())(z).real, z.abs() ** 2)


def with_kernel(**mark):
    class Served(Inlined):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @declop.kernel(**mark)
        def other(self, x):
            return x + 2

    return Served


@pytest.mark.parametrize(("target", "expected"), [("cpu", 2), ("cuda", 1)])
def test_only_a_kernel_for_the_device_stops_it(target, expected):
    op, graphs = with_kernel(target=target)(), []
    assert compiled(op, graphs)(torch.zeros(1)).item() == expected
    assert names_an_op(graphs[0]) == (target == "cpu")


def test_a_when_is_asked_at_run_time():
    function = compiled(with_kernel(target="cpu", when=lambda op, x: x.item() > 5)())
    assert [function(torch.tensor([value])).item() for value in (0.0, 10.0)] == [1, 12]


def test_forcing_is_followed_by_a_function_that_is_already_compiled():
    op, x, graphs = with_kernel(target="cpu"), torch.zeros(1), []
    function = compiled(lambda x: op.apply(x), graphs)
    with declop.use(op, "forward"):
        assert function(x).item() == 1
    assert function(x).item() == 2
    assert list(map(names_an_op, graphs)) == [False, True]


@pytest.mark.parametrize("through", ["declop", "torch.library"])
def test_a_kernel_that_comes_later_is_not_passed_over(through):
    op, x = with_kernel(target="cuda"), torch.zeros(1)
    function = compiled(lambda x: op.apply(x))
    assert function(x).item() == 1
    with torch.library._scoped_library("stack_inline", "FRAGMENT") as library:
        if through == "declop":
            declop.kernel("cpu", of=op)(lambda op, x: x + 3)
        else:
            library.impl("served", lambda x: x + 3, "CPU")
        assert function(x).item() == 3


def test_a_forward_that_leaves_torch_is_refused():
    class Numpy(Inlined):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy() + 1)

        def fake(self, x):
            return torch.empty_like(x)

    with pytest.raises(Exception, match=r"(?s)Numpy .* cannot be inlined.*Remove inline=True"):
        compiled(Numpy())(torch.zeros(1))
