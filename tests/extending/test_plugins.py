import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DefinitionError, Op, kernel

from .support import Watching, compiled, gradient, ran, write


@pytest.fixture
def base():
    class Base(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    return Base


def dump(cls):
    return torch._C._dispatch_dump(declop.info(cls).qualname)


def test_a_plugin_serves_until_it_is_unregistered(base):
    before, graph = dump(base), compiled(base.apply)
    assert ran(base) == graph(torch.zeros(1)) == 1

    @kernel("cpu", of=base)
    def fast(op, x):
        return x + 2

    assert ran(base) == graph(torch.zeros(1)) == fast(None, 0) == 2
    assert declop.info(base).kernels == ("fast", "forward")
    declop.unregister(fast)
    assert ran(base) == graph(torch.zeros(1)) == 1
    assert dump(base) == before
    with pytest.raises(ArgumentError, match="neither an op nor a kernel"):
        declop.unregister(fast)


def test_compiled_code_follows_a_plugin_that_tracing_runs(base):
    graph = compiled(base.apply)
    assert gradient(graph) == 1

    @kernel("Autograd", of=base)
    def plain(op, x):
        return x * 5

    assert gradient(graph) == 5
    declop.unregister(plain)
    assert gradient(graph) == 1


def test_a_plugin_reaches_subclasses_that_mean_the_same_whichever_comes_first(base):
    class Before(base):
        pass

    class Other(base):
        def forward(self, x: Tensor) -> Tensor:
            return x + 3

    class Own(base):
        def cpu(self, x):
            return x + 4

    @kernel("cpu", of=base)
    def fast(op, x):
        return x + 2

    class After(Before):
        pass

    class OwnAfter(base):
        def cpu(self, x):
            return x + 5

    family = Before, Other, Own, After, OwnAfter
    assert [ran(cls) for cls in family] == [2, 3, 4, 2, 5]
    declop.unregister(fast)
    assert [ran(cls) for cls in family] == [1, 3, 4, 1, 5]


def test_a_plugin_of_a_subclass_leaves_the_parent_alone(base):
    class Child(base):
        pass

    kernel("cpu", of=Child)(lambda op, x: x + 2)
    assert (ran(Child), ran(base)) == (2, 1)


def test_one_function_serves_several_targets_and_ops(base):
    class Second(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    @kernel("cpu", of=base)
    @kernel(Watching, of=base)
    @kernel("cpu", of=Second)
    def shared(op, x):
        return x + 2

    assert ran(base) == ran(Second) == 2
    declop.unregister(shared)
    assert ran(base) == ran(Second) == 1


def test_a_failed_plugin_leaves_nothing_behind(base):
    @kernel("cpu", of=base)
    def first(op, x):
        return x + 2

    def second(op, x): ...
    def misnamed(op, y): ...
    def forward(op, x): ...

    before = dump(base)
    for target, function, keywords, message in [
        ("cpu", second, {}, r"(?s)two kernels for CPU.*first \(.*second \("),
        ("xpu", misnamed, {}, "does not take the parameters"),
        ("xpu", second, {"when": lambda x: True}, "its `when`"),
        ("xpu", forward, {}, "cannot be called forward"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            kernel(target, of=base, **keywords)(function)
    assert (dump(base), declop.info(base).kernels, ran(base)) == (before, ("first", "forward"), 2)


def test_plugins_come_and_go_while_other_threads_call(base):
    overload, x, done = declop.info(base).overload, torch.zeros(1), threading.Event()

    def call():
        seen = set()
        while not done.is_set():
            with Watching():  # so that the call reaches the key that comes and goes
                seen.add(overload(x).item())
        return seen

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(call) for _ in range(2)]
        try:
            for _ in range(100):
                added = kernel("cpu", of=base)(lambda op, x: x + 2)
                assert overload(x) == 2
                declop.unregister(added)
        finally:
            done.set()
    assert all(future.result() <= {1, 2} for future in futures)


def test_of_must_be_an_op():
    class Abstract(Op):
        pass

    for wrong in (Abstract, "mylib::name"):
        with pytest.raises(ArgumentError):
            kernel("cpu", of=wrong)(lambda op, x: x)


LIBRARY = "class Shift(Op):\n    def forward(self, x: Tensor) -> Tensor:\n        return x + {}\n"
VENDOR = "import shifting\n@declop.kernel('cpu', of=shifting.Shift)\ndef {}(op, x):\n    return x + {}\n"


def test_a_subclass_and_a_plugin_may_come_from_other_packages(project):
    write(project / "shifting/__init__.py", LIBRARY.format(1))
    write(project / "vendor/__init__.py", VENDOR.format("fast", 2))
    write(project / "user/__init__.py", "import shifting\nclass Shift(shifting.Shift): ...")
    user, _ = importlib.import_module("user"), importlib.import_module("vendor")
    assert (declop.info(user.Shift).qualname, ran(user.Shift)) == ("user::shift", 2)


def test_a_reloaded_module_replaces_its_plugins(project):
    write(project / "shifting.py", LIBRARY.format(1))
    write(project / "vendor.py", VENDOR.format("fast", 2))
    vendor = importlib.import_module("vendor")
    for name, amount in (("fast", 3), ("renamed", 4)):
        write(project / "vendor.py", VENDOR.format(name, amount))
        importlib.reload(vendor)
        assert (ran(vendor.shifting.Shift), declop.info(vendor.shifting.Shift).kernels) == (amount, (name, "forward"))


def test_a_plugin_outlives_a_reload_of_its_op_while_forward_is_the_same(project):
    write(project / "shifting.py", LIBRARY.format(1))
    write(project / "vendor.py", VENDOR.format("fast", 2))
    shifting = importlib.import_module("vendor").shifting
    write(project / "shifting.py", "\n\n" + LIBRARY.format(1))
    assert ran(importlib.reload(shifting).Shift) == 2
    write(project / "shifting.py", LIBRARY.format(7))
    with pytest.warns(UserWarning, match="kernel fast .* reload vendor"):
        assert ran(importlib.reload(shifting).Shift) == 7


def test_a_notebook_cell_replaces_its_plugin(base):
    cell = {"__name__": "notebook", "kernel": kernel, "base": base}
    for priority in (1, 1, 0):
        exec(f"@kernel('cpu', of=base, priority={priority})\ndef fast(op, x): return x + {priority + 5}", cell)
    assert ran(base) == 5
