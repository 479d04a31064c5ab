"""`info`, `lookup`, `replace`, `unregister`, and class statements that run again."""

import gc
import importlib
import pickle

import attrs
import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DeclopError, DefinitionError, Op

from .support import HEADER, Watching, compiled, gradient, ran, write


class Scale(Op, namespace="registry"):
    by: float = attrs.field(default=2.0, validator=attrs.validators.gt(0))
    name: str = "a"

    def forward(self, x: Tensor) -> Tensor:
        return x * self.by

    def cuda(self, x): ...


def test_info():
    about = declop.info(Scale)
    assert about == declop.info(Scale(by=3))
    assert (about.qualname, about.overload, about.kernels) == (
        "registry::scale",
        torch.ops.registry.scale.default,
        ("cuda", "forward"),
    )
    assert about.schema == 'registry::scale(Tensor x, *, float by=2.0, str name="a") -> Tensor'


def test_lookup():
    assert declop.lookup("registry::scale") is declop.lookup("registry::scale.default") is Scale
    about = declop.info(declop.lookup("aten::add.Tensor"))
    assert about.overload is torch.ops.aten.add.Tensor and "CPU" in about.kernels
    with pytest.raises(declop.UnknownOpError, match="Did you mean registry::scale") as caught:
        declop.lookup("registry::scael")
    assert isinstance(caught.value, LookupError) and isinstance(caught.value, DeclopError)
    for wrong in ("scale", "", "::", "a::b::c", "registry::scale.other", "aten::é", "registry::name", 3):
        with pytest.raises(DeclopError):
            declop.lookup(wrong)


def test_replace():
    op = Scale(name="b")
    assert (declop.replace(op, by=3), op) == (Scale(by=3.0, name="b"), Scale(name="b"))
    with pytest.raises(ValueError, match="by"):
        declop.replace(op, by=-1)
    with pytest.raises(ArgumentError, match="Did you mean name"):
        declop.replace(op, nmae="c")
    with pytest.raises(ArgumentError, match="instance"):
        declop.replace(Scale, by=3)


@pytest.mark.parametrize("function", [declop.info, declop.explain, declop.unregister])
@pytest.mark.parametrize("wrong", [Op, "registry::scale", int, None])
def test_what_is_no_op_is_refused(function, wrong):
    with pytest.raises(ArgumentError):
        function(wrong)


@pytest.fixture
def cell(project):
    """Runs a class statement at the top of one module, as a notebook does."""
    scope = {"__name__": "notebook"}
    exec(HEADER, scope)

    def run(result, parameters="", more="", keywords=""):
        source = (
            f"class Shift(Op{keywords}):\n def forward(self, x: Tensor{parameters}) -> Tensor: return {result}\n {more}"
        )
        exec(source, scope)
        return scope["Shift"]

    return run


def test_old_instances_follow_a_definition_with_the_same_schema(cell):
    old = cell("x + 1", more="def cpu(self, x): return x + 2")
    op, held, graph = old(), torch.ops.notebook.shift.default, compiled(old())
    assert (ran(old), gradient(graph)) == (2, 1)
    cell("x * 3 + 4")
    x = torch.zeros(1)
    assert ran(old) == op(x) == held(x) == graph(x) == 4
    assert gradient(op) == gradient(graph) == 3
    assert declop.info(op).kernels == ("forward",)


def test_a_block_of_use_spans_a_redefinition(cell):
    with declop.use(cell("x + 1"), "forward"):
        new = cell("x + 3", more="def cpu(self, x): return x + 4")
        assert ran(new) == 3
    assert ran(new) == 4


def test_with_another_schema_what_is_held_raises_or_follows(cell):
    old, x = cell("x + 1"), torch.zeros(1)
    held, packet, graph = torch.ops.notebook.shift.default, torch.ops.notebook.shift, compiled(old.apply)
    assert ran(old) == graph(x) == 1
    for count in range(1, 4):
        new = cell("x + n0", "".join(f", n{index}: int" for index in range(count)))
        gc.collect()
        for call in (old.apply, held, packet, graph):
            with pytest.raises(Exception, match=r"another schema|missing value|unregistered"):
                call(x)
        numbers = [5] * count
        with Watching() as mode:
            result = new.apply(x, *numbers)
        assert mode.seen == [torch.ops.notebook.shift.default]
        assert result == held(x, *numbers) == compiled(new.apply)(x, *numbers) == 5


def test_unregister_frees_the_name(cell):
    cls, x = cell("x + 1", more="def backward_cpu(self, grad): return grad"), torch.zeros(1)
    held = torch.ops.notebook.shift.default
    assert ran(cls) == 1 and held in (table := {held: 1})
    declop.unregister(cls)
    declop.unregister(cls)
    assert not hasattr(torch.ops.notebook, "shift") and not hasattr(torch.ops.notebook, "shift_backward")
    assert held in table
    for call in (cls.apply, held, lambda x: held.redispatch(torch._C._dispatch_keys(x), x), lambda x: declop.info(cls)):
        with pytest.raises((DeclopError, RuntimeError), match="was unregistered"):
            call(x)

    with torch.library._scoped_library("notebook", "FRAGMENT") as lib:
        lib.define("shift(Tensor x, int n) -> Tensor")
        lib.impl("shift", lambda x, n: x + n, "CPU")
        with Watching():
            assert torch.ops.notebook.shift(x, 2).item() == 2
    assert ran(cell("x + 3")) == 3


@pytest.mark.parametrize("parameters", ["", ", n: int = 0"], ids=["same schema", "another schema"])
@pytest.mark.parametrize("step", ["define", "implement", "implement_fake"])
def test_a_failed_redefinition_leaves_the_earlier_op_working(cell, monkeypatch, parameters, step):
    old = cell("x + 1", more="def backward_cpu(self, grad): return grad * 2")
    library = declop._torch.library.Library
    real, failures = getattr(library, step), [RuntimeError("refused")]

    def once(self, *args, **kwargs):
        if failures and self.name == "shift":
            raise failures.pop()
        return real(self, *args, **kwargs)

    monkeypatch.setattr(library, step, once)
    with pytest.raises(DefinitionError, match="refused"):
        cell("x + 2", parameters, "def backward_cpu(self, grad): return grad * 3", ", random=True")
    assert declop.lookup("notebook::shift") is old
    assert (ran(old), gradient(old.apply), gradient(compiled(old.apply))) == (1, 2, 2)


def test_a_clash_over_the_backward_op_registers_nothing(cell):
    class ShiftBackward(Op, namespace="notebook"):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    with pytest.raises(DefinitionError, match="notebook::shift_backward is defined twice"):
        cell("x + 1", more="def backward_cpu(self, grad): return grad")
    assert not hasattr(torch.ops.notebook, "shift") and ran(ShiftBackward) == 1


def test_a_replaced_class_from_a_function_raises():
    def make(amount):
        class Local(Op):
            def forward(self, x: Tensor) -> Tensor:
                return x + amount

        return Local

    first, second = make(1), make(2)
    with pytest.raises(DeclopError, match="its own name="):
        first.apply(torch.zeros(1))
    declop.unregister(first)
    assert ran(second) == 2


def test_one_name_from_two_classes_is_an_error(lib):
    with pytest.raises(DefinitionError, match=r"(?s)first: .*Scale \(test_registry.py:\d+.*again: .*Other \("):

        class Other(Op, namespace="registry", name="scale"):
            def forward(self, x: Tensor) -> Tensor: ...

    lib.define("taken(Tensor x) -> Tensor")
    with pytest.raises(DefinitionError, match="pass existing="):

        class Taken(Op, namespace=lib.ns):
            def forward(self, x: Tensor) -> Tensor: ...


def test_a_reload_replaces_a_parent_and_its_subclass(project):
    source = "class A(Op):\n def forward(self, x: Tensor) -> Tensor: return x + {}\nclass B(A): ..."
    write(project / "reloaded.py", source.format(1))
    module = importlib.import_module("reloaded")
    op = module.B()
    write(project / "reloaded.py", source.format(2))
    importlib.reload(module)
    assert op(torch.zeros(1)) == pickle.loads(pickle.dumps(op))(torch.zeros(1)) == 2
