import pytest
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import declop
from declop import ArgumentError, DeclopError, MissingRuleError, decompositions

from ..support import Module, run_python
from .library import USED, Accumulate, Activate, Base, Config, Mode, Model, Norm, ScaleByNumber, ScaleByTensor


def export(function, *args, **options):
    return torch.export.export(Module(function), args, **options)


def targets(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


@pytest.fixture(scope="module")
def shipped():
    torch.manual_seed(0)
    model = Model().eval()
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    return model, program, program.run_decompositions(decompositions(*USED))


def test_a_decomposed_program_has_only_functional_torch_ops(shipped):
    model, program, plain = shipped
    assert "shipped.block.default" in targets(program)
    assert [name for name in targets(plain) if not name.startswith(("aten.", "<built-in")) or "_." in name] == []
    x = torch.randn(7, 4)
    assert_close(plain.module()(x), model(x))


def test_a_decomposed_program_loads_without_the_library(shipped, tmp_path):
    model, program, plain = shipped
    x = torch.randn(5, 4)
    torch.export.save(plain, tmp_path / "plain.pt2")
    torch.export.save(program, tmp_path / "whole.pt2")
    torch.save((x, model(x).detach()), tmp_path / "values.pt")
    source = """
        import sys
        import torch

        sys.modules["declop"] = None
        x, expected = torch.load("values.pt")
        torch.testing.assert_close(torch.export.load("plain.pt2").module()(x), expected)
        try:
            torch.export.load("whole.pt2")
        except Exception as error:
            print("refused:", error)
        del sys.modules["declop"]
        import tests.deployment.library
        torch.testing.assert_close(torch.export.load("whole.pt2").module()(x), expected)
    """
    done = run_python(source=source, cwd=tmp_path)
    assert "refused:" in done.stdout
    assert "torch.ops.shipped.norm.default" in done.stdout + done.stderr


def test_a_decomposed_program_runs_in_onnxruntime(shipped, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, _, plain = shipped
    torch.onnx.export(plain, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    x = torch.randn(6, 4)
    (result,) = session.run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(result), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_writes_to_inputs_and_buffers_survive(strict):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, other):
            Accumulate.apply(self.total, x)
            Accumulate.apply(other, x)
            return self.total + 1

    program = torch.export.export(Counter(), (torch.ones(2, 3), torch.zeros(3)), strict=strict)
    plain = program.run_decompositions(decompositions(Accumulate))
    module, other = plain.module(), torch.zeros(3)
    assert "shipped" not in plain.graph_module.code
    assert [module(torch.ones(2, 3), other).tolist() for _ in range(2)] == [[1, 3, 3], [1, 5, 5]]
    assert other.tolist() == [0, 4, 4]


def test_only_the_ops_that_are_named_are_replaced():
    program = export(lambda x: ScaleByTensor.apply(ScaleByNumber.apply(x, 2), x), torch.randn(3))
    assert targets(program.run_decompositions(decompositions(ScaleByNumber))) == {
        "aten.mul.Tensor",
        "shipped.scale.tensor",
    }
    assert targets(program.run_decompositions(decompositions())) == {"aten.mul.Tensor"}


def test_the_table_adds_to_torch_s_own():
    class Linear(Base):
        def forward(self, x: Tensor) -> Tensor:
            return nn.functional.linear(x, x)

    table = torch.export.default_decompositions()
    table.update(decompositions(Linear))
    program = export(Linear(), torch.randn(3, 3))
    assert targets(program.run_decompositions(table)) == {"aten.permute.default", "aten.mm.default"}


def test_make_fx_takes_the_table():
    x = torch.randn(3)
    graph = make_fx(lambda x: ScaleByNumber.apply(x, 2), decomposition_table=decompositions(ScaleByNumber))(x)
    assert "shipped" not in graph.code
    assert_close(graph(x), 2 * x)


def test_sizes_that_depend_on_data_and_random_ops():
    class Positive(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x[x > 0]

    class Noise(Base, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x + torch.rand_like(x)

    program = export(lambda x: Noise.apply(Positive.apply(x)).floor(), torch.randn(5))
    plain = program.run_decompositions(decompositions(Positive, Noise))
    assert "shipped" not in plain.graph_module.code
    assert plain.module()(torch.tensor([1.0, -1, 2, 0, 3])).tolist() == [1, 2, 3]


def test_what_cannot_be_decomposed_is_an_error():
    class Signature(Base):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        def fake(self, x):
            return torch.empty_like(x)

    class Foreign(Base):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy())

        fake = Signature.fake

    class Branches(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1 if x.sum() > 0 else x - 1

        fake = Signature.fake

    class Outer(Base):
        def forward(self, x: Tensor) -> Tensor:
            return Signature.apply(x)

    class Log(Base, effects=True):
        def forward(self, x: Tensor) -> None:
            print(x)

    for op, message in [
        (Signature, "Signature .* cannot be decomposed: forward has no body"),
        (Outer, "Signature .* cannot be decomposed: forward has no body"),
        (Foreign, r"Foreign .* cannot be decomposed: forward cannot be traced .*numpy"),
        (Branches, "Branches .* cannot be decomposed: forward cannot be traced"),
        (Log, "Log .* cannot be decomposed: it has effects"),
    ]:
        with pytest.raises(MissingRuleError, match=message):
            table = decompositions(op)
            export(op(), torch.randn(3)).run_decompositions(table)
    with pytest.raises(ArgumentError, match="abstract"):
        decompositions(Base)
    declop.unregister(Outer)
    with pytest.raises(DeclopError, match="unregistered"):
        decompositions(Outer)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("trains", [False, True])
def test_jit_trace_records_the_op(trains, tmp_path):
    def function(x, weight):
        y = Norm(eps=0.5)(x, weight)
        Accumulate.apply(y, x.new_ones(1, 3, 4))
        return Activate.apply(y, Config(Mode.RELU)).parts[1]

    traced = torch.jit.trace(function, (torch.randn(3, 4), torch.randn(4, requires_grad=trains)))
    assert {"shipped::norm", "shipped::accumulate", "shipped::activate"} <= {n.kind() for n in traced.graph.nodes()}
    traced.save(str(tmp_path / "traced.pt"))
    x, weight = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    results = [call(x, weight) for call in (torch.jit.load(tmp_path / "traced.pt"), function)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.sum(), weight) for result in results))


@pytest.mark.parametrize("size", [6, 2000])
def test_a_forward_with_constant_tensors_is_decomposed_or_refused_by_name(size):
    table = torch.randn(size // 2, 2)

    class Constants(declop.Op):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x * torch.tensor([2, 3]) + table * torch.tensor(0.5)

    x = torch.randn(2)
    program = torch.export.export(Module(Constants.apply), (x,))
    if size > 1024:
        with pytest.raises(declop.MissingRuleError, match="constant tensor of 2000 elements"):
            program.run_decompositions(declop.decompositions(Constants))
    else:
        decomposed = program.run_decompositions(declop.decompositions(Constants))
        assert "constants" not in str(decomposed.graph)
        torch.testing.assert_close(decomposed.module()(x), x * torch.tensor([2, 3]) + table / 2)
