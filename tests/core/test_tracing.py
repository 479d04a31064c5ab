"""Both forms of call, under every tracer."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter

import declop
from declop import Op

from ..support import every_path


def define():
    class Affine(Op):
        shift: float = 1.0

        def forward(self, x: Tensor, weight: Tensor, power: int = 2) -> Tensor:
            return x**power * weight + self.shift

        def cpu(self, x, weight, power):
            return torch.from_numpy(x.detach().numpy() ** power * weight.detach().numpy() + self.shift)

        def backward(self, grad, x, weight, power):
            return grad * power * x ** (power - 1) * weight, (grad * x**power).sum(0)

    return Affine


class Model(torch.nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.cls, self.held = cls, cls(shift=2.0)
        self.weight = torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.held(x, self.weight) + self.cls.apply(x, self.weight, 3) + self.cls(shift=4.0)(x, self.weight)

    def expected(self, x):
        return (2 * x**2 + x**3) * self.weight + 7


def nodes_of(graph, cls):
    return [node for node in graph.nodes if node.target is declop.info(cls).overload]


def test_training_under_inductor_with_dynamic_shapes():
    model = Model(define())
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual, expected = compiled(x), model.expected(x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, model.weight)) for y in (actual, expected)))


@pytest.mark.parametrize(
    "wrap",
    [lambda cls: cls.apply, lambda cls: cls(), lambda cls: lambda *a: cls.apply(*a), lambda cls: lambda *a: cls()(*a)],
    ids=["apply", "instance", "apply inside", "instance inside"],
)
def test_the_first_use_may_be_a_compiled_one(wrap):
    cls, counter, x = define(), CompileCounter(), torch.full((1, 1), 2.0)
    compiled = torch.compile(wrap(cls), backend=counter, fullgraph=True)
    assert [compiled(x, x).item(), cls.apply(x, x).item(), compiled(x, x).item()] == [9, 9, 9]
    assert (counter.frame_count, counter.op_count) == (1, 1)


def test_the_first_use_may_be_in_a_frame_that_dynamo_traces_twice():
    class Scale(Op):
        def forward(self, x: Tensor, factor: float) -> Tensor:
            return x * factor

    compiled = torch.compile(lambda x, k: Scale.apply(x, k) + Scale()(x, k), backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(2), 0.5).tolist() == [1, 1]


def test_dynamo_leaves_kernels_and_rules_alone_after_a_graph_break():
    compiling = []

    class Spy(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        def cpu(self, x):
            compiling.append(torch.compiler.is_dynamo_compiling())
            return x + 1

        def backward(self, grad):
            compiling.append(torch.compiler.is_dynamo_compiling())
            return grad * 1

    @torch.compile(backend="eager")
    def step(x):
        for _ in range(2):  # a break inside a loop makes the whole frame run as plain Python
            torch._dynamo.graph_break()
            Spy.apply(x).sum().backward()

    step(torch.ones(2, requires_grad=True))
    assert compiling == [False] * 4


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_one_node_for_each_call(strict):
    model, rows = Model(define()), torch.export.Dim("rows")
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=({0: rows},), strict=strict)
    assert len(nodes_of(program.graph, model.cls)) == 3
    x = torch.randn(6, 4)
    torch.testing.assert_close(program.module()(x), model.expected(x))


def test_fx_records_the_op():
    model, x = Model(define()), torch.randn(3, 4)
    traced = torch.fx.symbolic_trace(model)
    assert len(nodes_of(traced.graph, model.cls)) == 3
    torch.testing.assert_close(traced(x), model.expected(x))


def test_meta_tensors_train():
    model = Model(define()).to("meta")
    model(torch.empty(3, 4, device="meta")).sum().backward()
    assert (model.weight.grad.shape, model.weight.grad.is_meta) == ((4,), True)


def test_opcheck_passes():
    arguments = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    results = torch.library.opcheck(declop.info(define()).overload, arguments, {"shift": 3.0})
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_kernel_with_other_strides_than_the_derived_fake_compiles(requires_grad):
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def cpu(self, x):
            return (2 * x).t().contiguous().t() if x.is_contiguous() else (2 * x).contiguous()

    def flattened(x):
        return Double.apply(x).view(-1), Double.apply(x.t()).t().view(-1)

    x = torch.randn(3, 4, requires_grad=requires_grad)
    for result in torch.compile(flattened, backend="aot_eager", fullgraph=True)(x):
        torch.testing.assert_close(result, 2 * x.view(-1))


@every_path
def test_the_profiler_sees_the_op(path):
    cls, x = define(), torch.ones(1, 4)
    cls.apply(x, x)
    with path(), torch.profiler.profile() as profile:
        cls.apply(x, x)
    assert "tests::affine" in {event.name for event in profile.events()}


def test_an_instance_can_be_the_function_of_a_compiled_vmap():
    class Times(Op):
        factor: float

        def forward(self, x: Tensor) -> Tensor:
            return x * self.factor

    batched = torch.compile(torch.vmap(Times(factor=3.0)), backend="aot_eager", fullgraph=True)
    assert batched(torch.ones(2, 1)).tolist() == [[3], [3]]
