"""What a method reaches beyond its arguments: compiled code follows it, and tracing does not damage it."""

import dataclasses
import functools
import sys
import textwrap
import types
import typing
import weakref

import pytest
import torch
from torch import Tensor, func, nn

import declop
from declop import Op, Opaque
from declop._compile import inlining
from declop._op import operator_of

from ..support import Passing
from .support import compiled, exported

LIBRARY = """
import dataclasses, functools, typing, torch
from torch import Tensor
from declop import Op
import reached_settings

def closing(value):
    def rebind(new):
        nonlocal value
        value = new
    return lambda: value, rebind

@dataclasses.dataclass(slots=True)
class Slotted:
    level: int = 2

class Defaults:
    level = 2

class Function(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * VALUE)
    backward = staticmethod(lambda ctx, grad: grad * SLOPE)

VALUE, SLOPE, TENSOR, OPTIONS = 2, 2, torch.tensor([2.0]), {{"level": 2}}
(closed, rebind), slotted, defaults, layer = closing(2), Slotted(), Defaults(), torch.nn.LeakyReLU(2)

cached, bounded = functools.cache(lambda: Slotted()), functools.lru_cache(1)(lambda: Slotted())

@torch.no_grad()
def helper(): return VALUE

def level_of(settings): return settings.level

def imported():
    from reached_settings import level
    return level

class Base(Op):
    LEVEL: typing.ClassVar[int] = 2

    def scaled(self, x): return {scaled}

class Derived(Base):
    def forward(self, x: Tensor) -> Tensor: return self.scaled(x)

class Written(Base):
    def forward(self, x: Tensor) -> Tensor: return x.clone()
    def backward(self, grad): return self.scaled(grad)

class Inlined(Derived, inline=True): pass

class Sized(Base):
    def forward(self, x: Tensor) -> Tensor: return x.new_ones(int(self.scaled(1)))
"""

NUMBERS = {
    "global": ("x * VALUE", "VALUE = 3"),
    "in a decorated helper": ("x * helper()", "VALUE = 3"),
    "function": ("x * helper()", "helper = lambda: 3"),
    "closure": ("x * closed()", "rebind(3)"),
    "module attribute": ("x * reached_settings.level", "reached_settings.level = 3"),
    "module passed on": ("x * level_of(reached_settings)", "reached_settings.level = 3"),
    "imported inside": ("x * imported()", "reached_settings.level = 3"),
    "class attribute": ("x * self.LEVEL", "Base.LEVEL = 3"),
    "shadowed by a subclass": ("x * self.LEVEL", "Derived.LEVEL = Written.LEVEL = Sized.LEVEL = 3"),
    "shadowed by an instance": ("x * defaults.level", "defaults.level = 3"),
    "slot": ("x * slotted.level", "slotted.level = 3"),
    "item": ("x * OPTIONS['level']", "OPTIONS['level'] = 3"),
    "absent attribute": ("x * getattr(defaults, 'extra', 2)", "defaults.extra = 3"),
    "absent class attribute": ("x * (2 + hasattr(defaults, 'extra'))", "Defaults.extra = 1"),
    "absent item": ("x * OPTIONS.get('extra', 2)", "OPTIONS['extra'] = 3"),
    "absent key": ("x * (2 + ('extra' in OPTIONS))", "OPTIONS['extra'] = 1"),
    "cached object": ("x * cached().level", "cached().level = 3"),
    "object in a bounded cache": ("x * bounded().level", "bounded().level = 3"),
    "value of a tensor": ("x * TENSOR.item()", "TENSOR.add_(1)"),
}
TENSORS = {
    "tensor": ("x * TENSOR", "TENSOR = torch.tensor([3.0])"),
    "written tensor": ("x * TENSOR", "TENSOR.add_(1)"),
    "tensor written through data": ("x * (TENSOR * 1)", "TENSOR.data.add_(1)"),
    "attribute of a layer": ("-layer(-x)", "layer.negative_slope = 3"),
}


@pytest.fixture
def library(monkeypatch):
    module, settings = types.ModuleType("reached_library"), types.ModuleType("reached_settings")
    settings.level = 2
    for each in (module, settings):
        monkeypatch.setitem(sys.modules, each.__name__, each)

    def load(scaled):
        exec(LIBRARY.format(scaled=scaled), vars(module))
        return module

    yield load
    for name in ("Derived", "Written", "Inlined", "Sized"):
        declop.unregister(getattr(module, name))


def gradient(function, size=1):
    x = torch.ones(size, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


@pytest.mark.parametrize("name", [*NUMBERS, *TENSORS])
def test_a_change_to_what_a_method_read_compiles_again(library, name):
    scaled, change = (NUMBERS | TENSORS)[name]
    ops, graphs = library(scaled), []
    derived, written, inlined, sized = ops.Derived, ops.Written, ops.Inlined, ops.Sized
    # Each has a graph of its own, so that one guard cannot stand in for another.
    uses = [
        functools.partial(gradient, compiled(lambda x: derived.apply(x), graphs)),
        functools.partial(gradient, compiled(lambda x: written.apply(x), graphs)),
        functools.partial(compiled(lambda x: inlined.apply(x), graphs), torch.ones(1)),
        functools.partial(compiled(lambda x: torch.vmap(derived.apply)(x), graphs), torch.ones(1, 1)),
    ]
    if name in NUMBERS:
        uses.append(functools.partial(compiled(lambda x: x * len(sized.apply(x)), graphs), torch.ones(1)))
    assert {float(use()[0]) for use in uses} == {2}
    count = len(graphs)
    assert {float(use()[0]) for use in uses} == {2} and len(graphs) == count
    exec(change, vars(ops))
    assert {float(use()[0]) for use in uses} == {3}


def test_the_backward_of_a_function_inside_forward_is_followed(library):
    ops = library("Function.apply(x)")
    derived = ops.Derived
    function = compiled(lambda x: derived.apply(x))
    assert gradient(function) == [2]
    ops.SLOPE = 3
    assert gradient(function) == [3]


def test_state_that_only_the_kernel_uses_compiles_nothing_again():
    average, calls, graphs = torch.zeros(1), {"count": 0}, []
    offset = torch.zeros(1)

    class Tracking(Op):
        def forward(self, x: Tensor) -> Tensor:
            nonlocal average
            average = (average + x) / 2
            calls["count"] = calls["count"] + 1
            return x + offset

    function = compiled(lambda x: Tracking.apply(x), graphs)
    for step in range(3):
        offset = torch.full((1,), float(step))
        assert function(torch.ones(1)) == 1 + step
    assert len(graphs) == 1 and average.item() == 0.875


def make_table(size):
    return torch.arange(size) + 1.0


def in_dict():
    tables = {"cpu": {}}
    return lambda size: (
        tables["cpu"].get(size) if size in tables["cpu"] else tables["cpu"].setdefault(size, make_table(size))
    )


def in_closure():
    table = None

    def get(size):
        nonlocal table
        if table is None or len(table) != size:
            table = make_table(size)
        return table

    return get


def in_class():
    class Holder:
        @classmethod
        def get(cls, size):
            if getattr(cls, "length", 0) < size:
                cls.length, cls.table = size, make_table(size)
            return cls.table[:size]

    return Holder.get


class Growing(nn.Module):
    length = 0

    def forward(self, size):
        if self.length < size:
            self.length = size
            self.register_buffer("table", make_table(size))
        return self.table[:size]


class Lazy:
    @functools.cached_property
    def table(self):
        return make_table(8)

    def __call__(self, size):
        return self.table[:size]


@dataclasses.dataclass(slots=True)
class InSlot:
    table: typing.Any = None

    def __call__(self, size):
        if self.table is None:
            self.table = [make_table(8)]
        return self.table[0][:size]


def in_cached_methods(name):
    class Tables:
        static = staticmethod(functools.lru_cache(4)(make_table))
        of_class = classmethod(functools.cache(lambda cls, size: make_table(size)))

    return (lambda size: Tables.static(size)) if name == "static" else (lambda size: Tables.of_class(size))


def in_tensor():
    weight = torch.ones(1)

    def get(size):
        if not hasattr(weight, "packed"):
            weight.packed = make_table(8)
        return weight.packed[:size]

    return get


def in_cached_closure():
    @functools.cache
    def plan(size):
        table = make_table(size)
        return lambda: table

    return lambda size: plan(size)()


def in_weak_dict():
    key, tables = nn.Module(), weakref.WeakKeyDictionary()
    return lambda size: tables.setdefault(key, make_table(8))[:size]


def preallocated():
    table, state = torch.zeros(8), types.SimpleNamespace(is_ready=False)

    def get(size):
        if not state.is_ready:
            table.copy_(make_table(8))
            state.is_ready = True
        return table[:size]

    return get


TABLES = {
    "staticmethod": lambda: in_cached_methods("static"),
    "classmethod": lambda: in_cached_methods("class"),
    "attribute of a tensor": in_tensor,
    "cached closure": in_cached_closure,
    "weak dict": in_weak_dict,
    "preallocated": preallocated,
    "cache": lambda: functools.cache(make_table),
    "lru_cache": lambda: functools.lru_cache(maxsize=2)(make_table),
    "dict": in_dict,
    "closure": in_closure,
    "class attribute": in_class,
    "buffer": Growing,
    "cached_property": Lazy,
    "slot": InSlot,
}


@pytest.mark.parametrize("tracer", ["export", "compile", "dynamic"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_that_is_filled_on_first_use_stays_real(kind, tracer):
    table = TABLES[kind]()

    class Weigh(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * table(x.shape[-1])

    if tracer == "export":
        exported(lambda x: Weigh.apply(x), torch.ones(3))
    function = compiled(lambda x: Weigh.apply(x), dynamic=tracer == "dynamic")
    for size in (3,) if tracer == "export" else (3, 4):
        assert gradient(function, size) == make_table(size).tolist()
        assert type(table(size)) is Tensor and table(size).tolist() == make_table(size).tolist()


def test_a_cache_keeps_the_entries_that_it_had():
    table = functools.cache(torch.randn)

    class Weigh(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * table(x.shape[-1])

    before = table(2)
    exported(lambda x: Weigh.apply(x), torch.ones(3))
    assert table.cache_info().currsize == 1 and table(2) is before


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda source: (tmp_path / "reached_late.py").write_text(textwrap.dedent(source))
    sys.modules.pop("reached_late", None)


def test_a_module_that_a_traced_method_imports_gets_real_tensors(importable):
    importable("import torch; TABLE = torch.arange(3.0)")

    class Weigh(Op):
        def forward(self, x: Tensor) -> Tensor:
            from reached_late import TABLE

            return x * TABLE

    function = compiled(lambda x: Weigh.apply(x))
    assert gradient(function, 3) == [0, 1, 2]
    sys.modules["reached_late"].TABLE = torch.ones(3)
    assert gradient(function, 3) == [1, 1, 1]


@pytest.mark.parametrize("wraps", [False, True])
def test_wrap_triton_is_found_behind_an_import_inside_the_kernel(importable, wraps):
    importable(f"""
        from torch.library import wrap_triton as traceable
        def launch(x): return {"traceable(kernel)" if wraps else "kernel"}[(1,)](x)
        def unused(x): return traceable(kernel)[(1,)](x)
    """)

    class Launching(Op, inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def cuda(self, x):
            from reached_late import launch

            return launch(x)

    operator = operator_of(Launching)
    assert inlining.wraps_triton(operator, operator.kernels[0].method) is wraps


def test_constants_reach_inductor_and_an_exported_program():
    class Weigh(Op, inline=True):
        TABLE: typing.ClassVar[Tensor] = torch.arange(12.0).view(4, 3)

        def forward(self, x: Tensor) -> Tensor:
            return x @ self.TABLE.T

    with torch._inductor.config.patch(fallback_by_default=True):
        assert gradient(torch.compile(Weigh(), fullgraph=True), 3) == Weigh.TABLE.sum(0).tolist()
    program = exported(Weigh(), torch.ones(3))
    assert program.module()(torch.ones(3)).tolist() == Weigh.TABLE.sum(1).tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_constant_is_neither_made_by_tracing_nor_lost(mode):
    count = torch.zeros(())

    class Counting(Op):
        def forward(self, x: Tensor) -> Tensor:
            count.add_(1)
            return x * 2

    class Inlined(Counting, inline=True):
        pass

    with mode():
        compiled(lambda x: Counting.apply(x))(torch.ones(1))
        with pytest.raises(Exception, match=r"cannot be inlined.*writes to a tensor"):
            compiled(lambda x: Inlined.apply(x))(torch.ones(1))
    assert count == 1


def test_a_backward_pass_into_an_opaque_module_gives_its_parameters_their_gradients():
    class Recompute(Op):
        def forward(self, net: Opaque[nn.Module], x: Tensor) -> Tensor:
            return net(x)

        def backward(self, grad, net, x):
            with torch.enable_grad():
                net(x := x.detach().requires_grad_()).backward(grad)
            return x.grad

    net = nn.Linear(1, 1)
    x = torch.tensor([3.0], requires_grad=True)
    compiled(lambda x: Recompute.apply(net, x))(x).backward()
    assert x.grad == net.weight and net.weight.grad == 3 and type(net.weight.grad) is Tensor


def by_autograd(x):
    with torch.enable_grad():
        return torch.autograd.grad((x := x.detach().requires_grad_()).pow(3).sum(), x)[0]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "slope",
    [
        func.grad(lambda x: x.pow(3).sum()),
        func.vmap(func.grad(lambda x: x.pow(3))),
        lambda x: func.jvp(lambda x: x.pow(3), (x,), (torch.ones_like(x),))[1],
        by_autograd,
    ],
    ids=["grad", "vmap", "jvp", "autograd"],
)
def test_forward_may_differentiate(slope, inline):
    class Slope(Op, inline=inline):
        def forward(self, x: Tensor) -> Tensor:
            return slope(x)

        def backward(self, grad, x):
            return grad * 6 * x

    function, x = compiled(lambda x: Slope.apply(x)), torch.full((2,), 2.0)
    assert function(x).tolist() == [12, 12] and gradient(function, 2) == [6, 6]
    with Passing():
        assert Slope.apply(x).tolist() == [12, 12]


def test_the_trace_function_is_put_back():
    class Failing(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise ZeroDivisionError

    def debugger(*event):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with pytest.raises(ZeroDivisionError), torch._subclasses.FakeTensorMode():
            Failing.apply(torch.ones(1))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
