"""Tracers see an imported class as the op itself."""

import pytest
import torch

import declop.ops
from declop.ops.aten import Add, Addmm, Max

aten = torch.ops.aten


def compiled_ops(function, *args):
    """The result of a compiled function, and the ops in its one graph."""
    graphs = []
    result = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(*args)
    (graph,) = graphs
    return result, [
        node.target for node in graph.graph.nodes if isinstance(node.target, type(aten.add) | type(aten.add.out))
    ]


made_outside = Add.Scalar()


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: Add.apply(x, x, alpha=2), aten.add),
        (lambda x: Add.Scalar.apply(x, 2), aten.add.Scalar),
        (lambda x: Add()(x, x), aten.add),
        (lambda x: Add.Tensor()(x, other=x), aten.add.Tensor),
        (lambda x: made_outside(x, 2), aten.add.Scalar),
        (lambda x: Addmm.apply(x, x, x, beta=2), aten.addmm),
        (lambda x: Max.dim.apply(x, 0)[1], aten.max.dim),
    ],
)
def test_dynamo_records_the_op(function, op):
    x = torch.randn(2, 2)
    result, ops = compiled_ops(function, x)
    assert ops == [op]
    torch.testing.assert_close(result, function(x))


def test_first_import_and_first_use_inside_compiled_code():
    with torch.library._scoped_library("imports_traced", "FRAGMENT") as library:
        for name in ("by_import", "by_attribute"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, torch.cos, "CompositeImplicitAutograd")

        def function(x):
            from declop.ops.imports_traced import ByImport

            return declop.ops.imports_traced.ByAttribute.default()(ByImport.apply(x))

        x = torch.randn(3)
        result, ops = compiled_ops(function, x)
        assert ops == [torch.ops.imports_traced.by_import, torch.ops.imports_traced.by_attribute.default]
        torch.testing.assert_close(result, x.cos().cos())


def test_a_second_call_does_not_recompile():
    function = torch.compile(lambda x: declop.ops.aten.Sin.apply(Add()(x, x)), backend="eager", fullgraph=True)
    function(torch.ones(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(function(torch.ones(2)), torch.full((2,), 2.0).sin())


def test_classes_compiled_directly_do_not_share_a_recompile_limit():
    x = torch.rand(2)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("sin", "cos", "exp"):
            compiled = torch.compile(getattr(declop.ops.aten, name.title()).apply, backend="eager", fullgraph=True)
            torch.testing.assert_close(compiled(x), getattr(x, name)())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.add = Add.Tensor()

    def forward(self, x):
        return self.add(Addmm.default.apply(x, x, x), x)


@pytest.mark.parametrize("strict", [False, True, None], ids=["export", "strict-export", "fx"])
def test_export_and_fx(strict):
    args = (torch.randn(2, 2),)
    traced = torch.fx.symbolic_trace(Model()) if strict is None else torch.export.export(Model(), args, strict=strict)
    assert [n.target for n in traced.graph.nodes if n.op == "call_function"] == [aten.addmm.default, aten.add.Tensor]
