"""Ops that declop did not define, as classes."""

import importlib
import inspect
import pydoc
import threading

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import declop
from declop import DefinitionError, Op
from declop._imported.classes import class_for, target_of
from declop.ops import ImportedOp, aten
from declop.ops.aten import Add, Add_, Addmm, Relu
from tests.support import run_python

ATEN = {(s.name, s.overload_name) for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")}


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def library(request):
    """A torch.library namespace named after the test."""
    with torch.library._scoped_library(request.node.name, "FRAGMENT") as made:
        yield made


def test_every_op_imports_as_a_class_of_its_own():
    imported = {}
    exec("from declop.ops.aten import *", imported)
    del imported["__builtins__"]
    reached = []
    for name, cls in imported.items():
        assert issubclass(cls, Op)
        assert (cls.__module__, cls.__name__) == ("declop.ops.aten", name)
        assert getattr(aten, "op_" + target_of(cls).name) is cls
        overloads = [value for value in vars(cls).values() if isinstance(value, type)]
        reached += [target_of(overload).main()._schema for overload in overloads]
    assert sorted((schema.name, schema.overload_name) for schema in reached) == sorted(ATEN)
    assert len(imported) == len({name for name, _ in ATEN}) > 1500
    assert set(imported) <= set(dir(aten))


def test_torchs_other_namespaces_import():
    for namespace in ("prim", "prims", "quantized", "_quantized", "profiler", "onnx"):
        module = importlib.import_module(f"declop.ops.{namespace}")
        assert namespace in dir(declop.ops)
        assert {target_of(getattr(module, name)).main().namespace for name in module.__all__} == {namespace}


def test_importing_registers_nothing_and_loads_no_compiler():
    run_python(
        fresh=True,
        source="""
        import sys, torch, declop
        def state():
            names, table = torch._C._dispatch_get_all_op_names(), torch._C._dispatch_dump("aten::addmm")
            return sorted(names), table, set(torch.library._impls)
        before = state()
        assert declop.ops.aten.Addmm.apply(*[torch.eye(2)] * 3).sum() == 4
        from declop.ops.aten import Add, Addmm
        assert state() == before and not declop._dispatch.registry.operators()
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
        """,
    )


def test_a_call_runs_the_overload_that_torch_ops_would():
    x, y, out = torch.randn(3), torch.randn(3), torch.empty(3)
    with Seen() as seen:
        results = [Add.apply(x, y), Add()(self=x, other=y), Add.apply(x, y, out=out), Add.Scalar.apply(x, 2, 3)]
        results.append(Add.Scalar()(x, 2, alpha=3))
    add = torch.ops.aten.add
    assert seen.ops == [add.Tensor, add.Tensor, add.out, add.Scalar, add.Scalar]
    torch.testing.assert_close(results, [x + y, x + y, x + y, x + 6, x + 6])
    assert results[2] is out
    assert Add_.apply(x, y) is x
    assert Add.int.apply(1, 2) == 3
    with pytest.raises(RuntimeError, match=r"aten::add\.Scalar"):
        Add.Scalar.apply(x, y)


def test_gradients_and_transforms_are_the_ops_own():
    args = [torch.randn(2, 2, dtype=torch.double, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(Addmm.apply, args, check_forward_ad=True)
    torch.testing.assert_close(torch.vmap(Relu())(args[0]), args[0].relu())


def test_a_target_tells_which_overload_serves():
    x, ops = torch.ones(2), torch.ops.aten
    assert [target_of(cls).main() for cls in (Add, Addmm, Add.out)] == [ops.add.Tensor, ops.addmm.default, ops.add.out]
    assert target_of(Add).resolve((x, x), {"out": x}) is ops.add.out
    assert target_of(Addmm()).resolve((x, x, x), {}) is ops.addmm.default
    with pytest.raises(declop.ArgumentError, match="No overload of aten::addmm"):
        target_of(Addmm).resolve(("x",), {})
    assert [class_for(name) for name in ("aten::add", "aten::add.out", "aten::addmm.default")] == [
        Add,
        Add.out,
        Addmm.default,
    ]
    assert [class_for(name) for name in ("aten::nope", "aten::add.nope", "add", "", "::", "aten::add.")] == [None] * 6


def test_instances_are_values_without_fields():
    assert Add() == Add() != Add.Tensor()
    assert len({Add(), Add(), Add.Tensor()}) == 2
    assert repr(Add.Scalar()) == "Add.Scalar()"
    assert isinstance(Add(), ImportedOp)
    assert declop.replace(Add()) == Add()
    with pytest.raises(TypeError, match=r"Add.apply\(\.\.\.\)"):
        Add(torch.ones(1), 2)


def test_help_shows_the_schemas():
    assert str(torch.ops.aten.add.Scalar._schema) in inspect.getdoc(Add)
    assert "add.Tensor" not in inspect.getdoc(Add.Scalar)
    assert "aten::addmm.out(" in pydoc.plain(pydoc.render_doc(Addmm))
    assert {"Tensor", "Scalar", "out", "default"} <= set(dir(Add))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("from declop.ops.aten import Admm", "cannot import name 'Admm'.*Did you mean Addmm"),
        ("from declop.ops.aten import max_pool2d", "Did you mean MaxPool2d "),
        ("from declop.ops.aten import RMSNorm", "Did you mean RmsNorm"),
        ("from declop.ops.aten import Add, Zzzzzzzz", "'Zzzzzzzz'.*load that library first"),
        ("from declop.ops.atten import Add", "Did you mean aten"),
        ("from declop.ops import atten", "Did you mean aten"),
        ("import declop.ops.aten.Add", "from declop.ops.aten import Add"),
        ("import declop.ops.higher_order", "no ops of the dispatcher"),
    ],
)
def test_a_wrong_name_is_an_import_error_with_suggestions(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement, {})


def test_a_wrong_attribute_is_an_attribute_error():
    for name in ("Nope", "add", "__version__", "__wrapped__", "op_", "op_name", "_", "", "é", "a b", "a::b"):
        assert not hasattr(aten, name)
    assert not hasattr(declop.ops, "nope")
    assert "nope" not in dir(torch.ops)
    with pytest.raises(AttributeError, match="Did you mean Addmm"):
        _ = aten.Admm
    with pytest.raises(AttributeError, match="Did you mean Scalar"):
        _ = Add.scalar
    assert not hasattr(Add.Scalar, "Tensor")


def test_odd_names(library):
    schemas = ["f", "f_", "_f", "__f__", "F", "f_1", "none", "f.apply", "f.apply_", "f.from", "f.forward", "f.mro"]
    for index, name in enumerate(schemas):
        library.define(f"{name}(int unused{index}=0) -> str")
        library.impl(name, lambda name=name: name, "CompositeImplicitAutograd")
    ops = importlib.import_module(f"declop.ops.{library.ns}")
    classes = [ops.F.default, ops.F_, ops._F, ops.__F__, ops.op_F, ops.F1, ops.op_none]
    classes += [ops.F.apply_, ops.F.apply__, ops.F.from_, ops.F.forward_, ops.F.mro_]
    assert [cls.apply() for cls in classes] == schemas
    assert ops.__all__ == sorted(["F", "F_", "_F", "__F__", "op_F", "F1", "op_none"])


def test_late_definitions(library):
    with pytest.raises(ModuleNotFoundError, match="load that library first"):
        importlib.import_module(f"declop.ops.{library.ns}")
    library.define("first(Tensor x) -> Tensor")
    ops = importlib.import_module(f"declop.ops.{library.ns}")
    first = ops.First
    assert not hasattr(ops, "Second")
    library.define("second(Tensor x) -> Tensor")
    library.define("first.int(int x) -> int")
    library.impl("first.int", lambda x: x + 1, "CompositeImplicitAutograd")
    assert ops.Second.__name__ == "Second"
    assert first.int.apply(1) == first.apply(1) == 2
    assert "first.int" in first.__doc__


def test_a_class_follows_an_op_that_is_defined_again():
    def define(factor):
        @torch.library.custom_op("imports_again::scale", mutates_args=())
        def scale(x: Tensor) -> Tensor:
            return x * factor

    define(2)
    from declop.ops.imports_again import Scale

    assert Scale.apply(torch.ones(())) == Scale.default.apply(torch.ones(())) == 2
    define(3)
    assert Scale.apply(torch.ones(())) == Scale.default.apply(torch.ones(())) == 3


def test_threads_get_one_class(library):
    library.define("raced(Tensor x) -> Tensor")
    ops, found, barrier = importlib.import_module(f"declop.ops.{library.ns}"), [], threading.Barrier(4)
    threads = [threading.Thread(target=lambda: (barrier.wait(), found.append(ops.Raced))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [ops.Raced] * 4


def test_a_subclass_is_a_new_op_and_leaves_its_parent_alone():
    class Leaky(Relu, namespace="imports_sub"):
        slope: float = 0.5

        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x) - self.slope * super().forward(-x)

    x = torch.tensor([-2.0, 2.0], requires_grad=True)
    assert declop.info(Leaky).qualname == "imports_sub::leaky"
    assert Leaky.apply(x).tolist() == [-1, 2]
    assert torch.autograd.grad(Leaky(slope=0.25)(x).sum(), x)[0].tolist() == [0.25, 1]
    assert Relu.apply(x).tolist() == [0, 2]
    assert target_of(Leaky) is None

    class Leakier(Leaky, namespace="imports_sub"):
        slope: float = 1.0

    assert Leakier.apply(x).tolist() == [-2, 2]


def test_a_subclass_needs_a_forward():
    with pytest.raises(DefinitionError, match=r"subclasses the imported aten::relu.*\n.*existing="):

        class Mine(Relu):
            def backward(self, grad):
                return grad


def test_what_needs_a_definition_points_to_existing():
    with pytest.raises(declop.ArgumentError, match="existing='aten::relu'"):
        declop.unregister(Relu)
    assert Relu.apply(-torch.ones(())) == 0
