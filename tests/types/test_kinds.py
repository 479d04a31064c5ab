"""Every kind of type, as an argument, a result, a residual and a field, on every path that a call can take."""

import inspect
import io
import os
import traceback

import pytest
import torch
from torch import Tensor

import declop
from declop import WithResiduals
from declop._types import tree
from tests.support import generally, run_python, through_dispatcher

from .kinds import KINDS, assert_same, define, squared, squaring, t, tensors, with_gradients

every_kind = pytest.mark.parametrize("name", KINDS)
SETTINGS = [name for name, (_, make) in KINDS.items() if not tensors(make())]


def plain(x, value):
    return x.sin(), squared(value)


@every_kind
def test_values_and_gradients_round_trip(name):
    annotation, make = KINDS[name]
    op, x = squaring(name, annotation, "kinds"), t()
    for value in make():
        assert_same(op.apply(x, value), plain(x, value))
        expected = with_gradients(plain, x, value)
        assert_same(with_gradients(op.apply, x, value), expected)
        for path in (through_dispatcher, generally):
            with path():
                assert_same(op.apply(x, value), plain(x, value))
                assert_same(with_gradients(op.apply, x, value), expected)


@every_kind
def test_no_kind_needs_the_dispatcher_in_eager_mode(name):
    annotation, make = KINDS[name]
    seen = []

    def forward(self, x, value):
        seen.append(any(frame.name == "_d_dispatched" for frame in traceback.extract_stack()))
        return x + 1

    op = define(name, forward, "direct", {"x": Tensor, "value": annotation, "return": Tensor})
    op.apply(t(), make()[0])
    ambiguous = ("sections", "literals")  # their options are told apart by more than a type
    assert seen == [name in ambiguous or os.environ.get("DECLOP_DIRECT") == "0"]


@every_kind
def test_compiled_with_gradients(name):
    annotation, make = KINDS[name]
    op, x, values = squaring(name, annotation, "compiled"), t(), make()

    def each(function):
        return lambda x, values: [function(x, value) for value in values]

    compiled = torch.compile(each(op.apply), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(with_gradients(compiled, x, values), with_gradients(each(plain), x, values))


def test_inductor():
    chosen = ["float", "str", "one_or_two", "dict_of_records", "holes", "int_or_tensor", "dataclass"]
    ops, x = [squaring(name, KINDS[name][0], "inductor") for name in chosen], t()
    values = [KINDS[name][1]()[0] for name in chosen]
    compiled = torch.compile(lambda x, values: [op.apply(x, v) for op, v in zip(ops, values)], fullgraph=True)
    assert_same(compiled(x, values), [plain(x, value) for value in values])


@every_kind
@pytest.mark.parametrize("rule", ["backward", "backward_cpu"])
def test_residuals_reach_a_written_backward(name, rule):
    annotation, make = KINDS[name]
    got = []

    def forward(self, x, value):
        return WithResiduals(x * 2, squared(value))

    def backward(self, grad, value, residuals):
        got.append((value, residuals))
        return grad * 2

    annotations = {"x": Tensor, "value": declop.NoGrad[annotation], "return": WithResiduals[Tensor, annotation]}
    op = define(name, forward, "residuals", annotations, **{rule: backward})
    for value in make():
        x = t().requires_grad_()
        op.apply(x, value).sum().backward()
        assert_same(got.pop(), (value, squared(value)))
        assert_same(x.grad, torch.full_like(x, 2))


@pytest.mark.parametrize("name", [name for name in KINDS if name not in SETTINGS])
def test_a_written_backward_gets_and_gives_gradients_in_the_same_structure(name):
    annotation, make = KINDS[name]

    def forward(self, x, value):
        return tree.map_leaves(lambda leaf: leaf * 3 if isinstance(leaf, Tensor) else leaf, value)

    def backward(self, grad):
        return {"x": None, "value": tree.map_leaves(lambda g: None if g is None else g * 3, grad)}

    op = define(name, forward, "written", {"x": Tensor, "value": annotation, "return": annotation}, backward=backward)
    for value in make():
        x = t()
        assert_same(with_gradients(op.apply, x, value), with_gradients(op().forward, x, value))


@pytest.mark.parametrize("name", SETTINGS)
def test_fields_and_defaults(name):
    annotation, make = KINDS[name]
    got, first, last = [], make()[0], make()[-1]

    def forward(self, x, value=first):
        got.append((self.setting, value))
        return x + 1

    annotations = {"x": Tensor, "value": annotation, "return": Tensor}
    op = define(name, forward, "fields", annotations, setting=first, __annotations__={"setting": annotation})
    op.apply(t())
    is_spelled = all(slot.default is not inspect.Parameter.empty for slot in op._declop.signature.slots[1:])
    (declop.info(op).overload if is_spelled else op())(t())
    assert is_spelled or name == "optional_ints"  # a schema cannot say `SymInt[]? x=[4, 5]`
    with generally():
        op(setting=last)(t(), last)
    assert_same(got, [(first, first), (first, first), (last, last)])


@every_kind
def test_torch_fx_traces_an_argument_that_it_cannot_see_into(name):
    annotation, make = KINDS[name]

    def forward(self, value):
        return squared(value)

    op = define(name, forward, "fx", {"value": annotation, "return": annotation})
    traced = torch.fx.symbolic_trace(lambda value: op.apply(value))
    assert declop.info(op).overload in [node.target for node in traced.graph.nodes]
    for value in make():
        assert_same(traced(value), squared(value))


@every_kind
def test_meta_tensors(name):
    annotation, make = KINDS[name]
    op = squaring(name, annotation, "on_meta")

    def form(value):
        return tree.map_leaves(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, value)

    for value in make():
        on_meta = tree.map_leaves(lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf, value)
        result = op.apply(t().to("meta"), on_meta)
        assert all(tensor.is_meta for tensor in tensors(result))
        assert_same(form(result), form(plain(t(), value)))


def test_exported_programs_load_in_a_new_process(tmp_path):
    from . import stored

    inputs = stored.inputs()
    for strict in (False, True):
        program = torch.export.export(stored.Everything(), inputs, strict=strict)
        called = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("stored.")}
        assert called == {f"stored.{name}.default" for name in stored.OPS}
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    source = """
        import torch
        from tests.types import kinds, stored

        inputs = stored.inputs()
        for strict in (False, True):
            loaded = torch.export.load(f"{strict}.pt2").module()
            kinds.assert_same(list(loaded(*inputs)), stored.expected(*inputs))
    """
    run_python(source=source, cwd=tmp_path)


def test_a_lone_number_is_stored_too():
    class Rows(declop.Op, namespace="lone"):
        def forward(self, x: Tensor) -> int:
            return (x > 0).sum().item()

    class Model(torch.nn.Module):
        def forward(self, x):
            return x + Rows.apply(x)

    file, x = io.BytesIO(), torch.tensor([1.0, -1.0, 2.0])
    torch.export.save(torch.export.export(Model(), (x,), strict=True), file)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(-x), 1 - x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("error:Converting a tensor", "ignore::DeprecationWarning")
def test_torch_jit_trace_reads_an_outline_as_numbers():
    op = squaring("traced", tuple[list[list[Tensor]], str, int | None], "jit")

    def function(x):
        _, (nested, text, number) = op.apply(x, ([[x], [x + 1, x]], "abc", 4))
        assert (text, number) == ("abc", 4)
        return nested[1][0]

    x = t()
    assert_same(torch.jit.trace(function, t())(x), (x + 1) ** 2)
