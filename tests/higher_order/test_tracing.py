import io
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import declop
from declop import MissingRuleError

from ..support import Module
from .ops import ORACLES, Base, Call, OnCpu, Repeat, Scan, assert_trains_alike, nodes_of, pair

pytestmark = pytest.mark.filterwarnings("ignore:Tripled.backward is not the derivative:declop.DeclopWarning")


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def subgraph_code(graph_module, name):
    (node,) = nodes_of(graph_module, name)
    return getattr(graph_module, node.args[0].target).code


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ORACLES)
def test_compiled_training(name, backend):
    model, reference = pair(name)
    assert_trains_alike(compiled(model, backend), reference)


def test_inductor_trains():
    models, references = (nn.Sequential(*each) for each in zip(*map(pair, ORACLES)))
    assert_trains_alike(compiled(models, "inductor"), references)


def test_the_function_stays_a_subgraph_under_compile():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(graph_module, inputs):
        graphs.append(graph_module)
        return graph_module

    for backend in (keep, aot_autograd(fw_compiler=keep)):
        compiled(lambda x: Repeat(times=3)(torch.sin, x), backend)(torch.randn(3, requires_grad=True))
    for graph in graphs:
        assert "sin" in subgraph_code(graph, "repeat") and "sin(" not in graph.code


@pytest.mark.parametrize("name", ["shapes", "written"])
def test_dynamic_shapes_compile_once(name):
    model, reference = pair(name)
    model = compiled(model, dynamic=True)
    assert_trains_alike(model, reference, 8)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(model, reference, 11)


def test_closed_over_numbers_may_change():
    function = compiled(lambda x, n, f: Repeat.apply(lambda t: t * n + f + x.shape[0], x))
    for size, n, f in [(2, 2, 0.5), (3, 3, 1.5), (4, 5, 2.5)]:
        x = torch.randn(size)
        assert_close(function(x, n, f), (x * n + f + size) * n + f + size)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ORACLES)
def test_export_keeps_the_subgraph_and_trains(name, strict):
    model, reference = pair(name)
    rows = {0: torch.export.Dim.AUTO}
    program = torch.export.export(model, (torch.randn(8, 3),), dynamic_shapes=[rows], strict=strict)
    assert "linear" in subgraph_code(program.graph_module, declop.info(model.op).qualname.partition("::")[2])
    assert_trains_alike(program.module(), reference, 11)


def test_export_in_inference_mode():
    def call(x, weight):
        return OnCpu.apply(lambda t: t.sin() * weight, x)

    with torch.inference_mode():
        x, weight = torch.randn(3), torch.randn(3)
        assert_close(torch.export.export(Module(call), (x, weight)).module()(x, weight), call(x, weight))


def test_an_exported_program_is_stored_and_decomposed():
    model, reference = pair("derived")
    x, file = torch.randn(4, 3), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    program = torch.export.load(file)
    assert nodes_of(program.graph_module, "repeat")[0].kwargs["times"] == 3
    assert_trains_alike(program.module(), reference)
    core = program.run_decompositions()
    assert "addmm" in subgraph_code(core.graph_module, "repeat")
    assert_close(core.module()(x), reference(x))
    plain = program.run_decompositions(declop.decompositions(Repeat))
    assert "higher" not in plain.graph_module.code
    assert_close(plain.module()(x), reference(x))


def trace_all(function, *args):
    yield compiled(function)
    yield make_fx(function)(*args)
    yield make_fx(function, tracing_mode="symbolic")(*args)
    for strict in (False, True):
        yield torch.export.export(Module(function), args, strict=strict).module()


def test_several_operands_and_results():
    def function(carry, xs):
        total, sums = Scan.apply(lambda carry, x: (carry + x, carry), carry, xs)
        return Call.apply(lambda a, b: b.clone().mul_(a), total, sums)

    carry, xs = torch.zeros(3), torch.randn(5, 3)
    for traced in trace_all(function, torch.randn(3), torch.randn(5, 3)):
        assert_close(traced(carry, xs), xs.sum(0) * (xs.cumsum(0) - xs))


def test_nested_ops():
    def function(x, weight):
        return Repeat.apply(lambda t: Repeat.apply(lambda u: (u * weight).sin() + x, t), x)

    x, weight = torch.randn(3), torch.randn(3)
    for traced in trace_all(function, torch.randn(3), torch.randn(3)):
        assert_close(traced(x, weight), function(x, weight))


def test_an_opaque_op_with_a_fake():
    class Rows(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return torch.from_numpy(torch.stack([fn(torch.from_numpy(row)) for row in x.numpy()]).numpy())

        def fake(self, fn, x):
            return x.new_empty(len(x), *fn(x[0]).shape)

    x = torch.randn(4, 3)
    for traced in trace_all(lambda x: Rows.apply(lambda row: row.cumsum(0), x), torch.randn(4, 3)):
        assert_close(traced(x), x.cumsum(1))


def test_a_kernel_that_calls_on_other_shapes_is_an_error():
    class Chunked(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return torch.cat([fn(part) for part in x.chunk(2)])

    with pytest.raises(MissingRuleError, match=r"called on \(float32\[2\]\), but was traced on \(float32\[4\]\)"):
        compiled(lambda x: Chunked.apply(lambda t: t / len(t), x))(torch.ones(4))


def test_gradients_belong_to_the_draw():
    x = torch.ones(64, requires_grad=True)
    result = compiled(lambda x: Repeat.apply(lambda t: nn.functional.dropout(t), x))(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)
    assert 0 < result.count_nonzero() < 32


def test_an_autograd_function_inside_keeps_its_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    weight = torch.ones(2, requires_grad=True)
    compiled(lambda x: Repeat.apply(lambda t: Reverse.apply(t) + weight, x))(torch.ones(2)).sum().backward()
    assert weight.grad.tolist() == [0, 0]


def test_a_function_that_writes_is_not_traced():
    count = torch.zeros(())

    def function(x):
        return Repeat.apply(lambda t: t + count.add_(1), x)

    assert torch.compile(function, backend="aot_eager")(torch.zeros(1)) == 3
    with pytest.raises(MissingRuleError, match="fn writes to an argument, or to a tensor that it closes over"):
        make_fx(function)(torch.zeros(1))
    with pytest.raises(Exception, match="fn writes to an argument"):
        compiled(lambda x: Repeat.apply(lambda t: t.mul_(2), x))(torch.ones(1))


def test_autocast_is_the_same_when_compiled():
    class Lower(Base, autocast="lower"):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

    def function(x):
        with torch.autocast("cpu"):
            return Repeat.apply(lambda t: t @ t, x), Lower.apply(lambda t: t @ t, x)

    for call in (function, compiled(function)):
        assert [result.dtype for result in call(torch.eye(2))] == [torch.float32, torch.bfloat16]


def test_sizes_constants_and_other_ops_inside():
    class Double(declop.Op, namespace="higher"):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

    def function(x):
        half = x.shape[0] // 2
        return Repeat.apply(lambda t: Double.apply(t) * half + torch.tensor([1.0, 2.0]), x)

    x, rows = torch.randn(9, 2), {"args": ({0: torch.export.Dim.DYNAMIC},)}
    assert_close(compiled(function, dynamic=True)(x), function(x))
    for strict in (False, True):
        program = torch.export.export(Module(function), (torch.randn(6, 2),), dynamic_shapes=rows, strict=strict)
        torch.export.save(program, file := io.BytesIO())
        assert_close(torch.export.load(file).module()(x), function(x))


def test_many_operands_are_stored():
    x, file = torch.randn(3), io.BytesIO()
    program = torch.export.export(
        Module(lambda x: Scan.apply(lambda c, x: (Call.apply(torch.add, c, x), c), x[0], x)), (x,)
    )
    torch.export.save(program, file)
    assert_close(torch.export.load(file).module()(x)[0], x[0] + x.sum())


@pytest.mark.parametrize("name", ["derived", "kernel"])
def test_compiled_inside_a_checkpoint(name):
    model, reference = pair(name)
    assert_trains_alike(compiled(Checkpointed(model)), reference)


def test_compiled_inside_transforms():
    def gradients(op):
        return torch.vmap(torch.func.grad(lambda x, weight: op(lambda t: (t * weight).sin(), x).sum(), (0, 1)))

    op, plain = ORACLES["derived"]
    x, weight = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(compiled(gradients(op))(x, weight), gradients(plain)(x, weight))
    op, plain = ORACLES["written"]
    assert_close(torch.compile(gradients(op), backend="aot_eager")(x, weight), gradients(plain)(x, weight))


@pytest.mark.parametrize(
    "function",
    [
        torch.func.grad(lambda t: t.sin().sum()),
        torch.vmap(torch.cos),
        lambda t: torch.func.jvp(torch.sin, (t,), (t,))[1],
    ],
    ids=["grad", "vmap", "jvp"],
)
def test_a_function_with_a_transform_runs_inside_the_transform_of_a_backward(function):
    class Call(declop.HigherOrderOp):
        def forward(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return torch.func.vjp(fn, x)[1](grad)[0]

    x = torch.randn(3, requires_grad=True)
    compiled = torch.compile(lambda x: Call.apply(function, x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (compiled, function)))


def test_a_function_that_closes_over_a_view_of_the_operand():
    class Call(declop.HigherOrderOp):
        def forward(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x)

    def model(x):
        row = x[0]
        return Call.apply(lambda t: t * row, x)

    x, compiled = torch.randn(2, 2, requires_grad=True), torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled(x), x * x[0])))


def test_autocast_stays_off_inside_a_compiled_transform():
    class Call(declop.HigherOrderOp):
        def forward(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return fn(x)

    x = torch.randn(3, 3)
    with torch.autocast("cpu"):
        found = torch.compile(
            torch.vmap(lambda x: Call.apply(lambda t: t @ t, x)), backend="aot_eager", fullgraph=True
        )(x[None])
    torch.testing.assert_close(found[0], x @ x)


class ByKernel(Base):
    def forward(self, fn, x: Tensor) -> Tensor:
        return fn(x)

    def cpu(self, fn, x):
        result = fn(x)
        assert not torch.is_grad_enabled()
        return result


class Slope(Base):
    def forward(self, fn, x: Tensor) -> Tensor:
        return torch.func.grad(lambda t: fn(t).sum())(x)


def partly_constant(t):
    with torch.no_grad():
        constant = t.cos()
    return constant * t


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda t: t.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


@pytest.mark.parametrize("is_grad_enabled", [True, False])
@pytest.mark.parametrize("function", [partly_constant, Rounded.apply, torch.func.grad(lambda t: t.sin().sum())])
@pytest.mark.parametrize("op", [ByKernel, Slope])
def test_a_compiled_function_switches_grad_mode_as_it_does_eagerly(op, function, is_grad_enabled):
    x = torch.rand(3)
    with torch.set_grad_enabled(is_grad_enabled):
        found = torch.compile(lambda x: op.apply(lambda t: function(t), x), backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, op().forward(function, x))
