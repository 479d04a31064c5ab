"""Compiled code follows edits, in a new process and in a live one."""

import json
import threading

import pytest
import torch
from torch import Tensor

import declop
from declop import Op

from ..support import run_python
from .support import compiled

LIBRARY = """
import torch
from torch import Tensor
from declop import Mut, Op

NAMES = {{"alpha", "beta", "gamma", "delta"}}

def helper(grad):
    return grad * {helper}

class Written(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x.clone()
    def backward(self, grad):
        return grad * {backward} if "alpha" in NAMES else None

class Helped(Written):
    def backward(self, grad):
        return helper(grad)

class Inlined(Op, inline=True):
    def forward(self, x: Tensor) -> Tensor:
        return x * {inlined}

class Sized(Op):
    def forward(self, x: Tensor) -> Tensor:
        return x.new_ones({size})
    def fake(self, x):
        return x.new_empty({size})

class Writing(Op):
    def forward(self, x: {annotation}) -> Tensor:
        return x.{add}(1) * 1
"""

# Each op has a graph of its own, so that one edit cannot stand in for another.
PROGRAM = """
import json, torch
from torch._dynamo.utils import counters
from cached_library import *

def run(function, requires_grad=False):
    x = torch.ones(1, requires_grad=requires_grad)
    counters.clear()
    y = torch.compile(function, fullgraph=True)(x)
    if requires_grad:
        y.backward(torch.ones(1))
    value = x.grad.item() if requires_grad else y.sum().item() * x.item()
    return value, bool(counters["aot_autograd"]["autograd_cache_hit"])

torch.compiler.config.cache_key_tag = "mine"
steps = {
    "backward": lambda: run(lambda x: Written.apply(x), True),
    "helper": lambda: run(lambda x: torch.ops.cached_library.helped(x), True),
    "inlined": lambda: run(lambda x: Inlined.apply(x)),
    "size": lambda: run(lambda x: Sized.apply(x)[-1:].expand(len(Sized.apply(x)))),
    "Mut": lambda: run(lambda x: Writing.apply(x)),
    "plain": lambda: run(lambda x: x.view(1, 1)),
}
print(json.dumps({name: steps[name]() for name in sorted(steps, reverse=REVERSED)}))
assert torch.compiler.config.cache_key_tag == "mine"
"""


def test_a_new_process_sees_edits_and_hits_the_cache_without_them(tmp_path):
    def run(number, factor, writes, reverse=False):
        words = dict.fromkeys(["helper", "backward", "inlined", "size"], factor)
        words |= {"annotation": "Mut[Tensor]", "add": "add_"} if writes else {"annotation": "Tensor", "add": "add"}
        (tmp_path / "cached_library.py").write_text("\n" * number + LIBRARY.format(**words))
        env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": str(number)}
        # With no C++ to compile, the test takes a third of the time.
        setup = f"import torch._inductor.config as c; c.fallback_by_default = True; REVERSED = {reverse}"
        return json.loads(
            run_python("-B", source=setup + PROGRAM, cwd=tmp_path, env=env, fresh=True).stdout.splitlines()[-1]
        )

    def expected(factor, hit):
        own = dict.fromkeys(["backward", "helper", "inlined", "size"], factor) | {"Mut": 2 if factor == 2 else 4}
        return {name: [value, hit] for name, value in own.items()}

    assert run(1, 2, False) == expected(2, False) | {"plain": [1, False]}
    assert run(2, 2, False, reverse=True) == expected(2, True) | {"plain": [1, True]}
    assert run(3, 3, True) == expected(3, False) | {"plain": [1, True]}


def scaling(factor):
    class Scaling(Op, namespace="stack_caches"):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * factor

    return Scaling


def gradient(function):
    x = torch.ones(1, requires_grad=True)
    function(x).backward(torch.ones(1))
    return x.grad.item()


@pytest.fixture
def empty_cache(tmp_path):
    from torch._inductor.utils import fresh_cache

    with fresh_cache(dir=tmp_path), torch._inductor.config.patch(fallback_by_default=True):
        yield


def test_a_class_redefined_in_a_live_process_is_followed_on_any_thread(empty_cache):
    function, found = torch.compile(lambda x: torch.ops.stack_caches.scaling(x), fullgraph=True), []
    for factor in (2, 3, 2):
        scaling(factor)
        thread = threading.Thread(target=lambda: found.append(gradient(function)))
        thread.start()
        thread.join()
    assert found == [2, 3, 2]


def test_an_op_that_only_a_cached_backward_calls_is_followed(empty_cache):
    def inner(factor):
        class Inner(Op, namespace="stack_caches", inline=True):
            def forward(self, x: Tensor) -> Tensor:
                return x * factor

    class Outer(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return torch.ops.stack_caches.inner(grad)

    function, found = torch.compile(lambda x: Outer.apply(x), fullgraph=True), []
    for factor in (2, 2, 3):
        inner(factor)
        found.append(gradient(function))
    assert found == [2, 2, 3]


def test_an_exported_program_is_followed(empty_cache):
    from .support import exported

    scaling(2)
    program = exported(lambda x: torch.ops.stack_caches.scaling(x), torch.ones(1)).module()
    assert gradient(torch.compile(program)) == 2
    scaling(3)
    assert gradient(torch.compile(program)) == 3


def test_forcing_forward_does_not_reuse_the_graph_of_a_backward_kernel(empty_cache):
    class Kernelled(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward_cpu(self, grad):
            return grad * 5

    function = torch.compile(lambda x: Kernelled.apply(x), fullgraph=True)
    assert gradient(function) == 5
    with declop.use(Kernelled, "forward"):
        assert gradient(function) == 1


def counted(function, use="plain"):
    """The gradient from a new compile, as in a new process, and whether AOTAutograd's cache served it."""
    from torch._dynamo.utils import counters
    from torch.testing._internal.two_tensor import TwoTensor

    torch.compiler.reset()
    counters.clear()
    x = torch.ones(4, 1)
    x = (TwoTensor(x, x.clone()) if use == "subclass" else x).requires_grad_()
    y = torch.compile(function, fullgraph=True, dynamic=use == "dynamic")(x)
    y.backward(torch.ones_like(y))
    return getattr(x.grad, "a", x.grad).mean().item(), bool(counters["aot_autograd"]["autograd_cache_hit"])


@pytest.mark.parametrize("use", ["plain", "dynamic", "vmap", "checkpoint", "inlined", "tensor", "subclass"])
def test_the_key_follows_a_value_from_a_file(empty_cache, tmp_path, use):
    path = tmp_path / "factor"

    class Loaded(Op, inline=use == "inlined"):
        def forward(self, x: Tensor) -> Tensor:
            factor = float(path.read_text())
            return x * (torch.tensor([[factor]] * 4) if use == "tensor" else factor)

        def vmap(self, dims, x):
            return x * float(path.read_text())

    def function(x):
        if use == "checkpoint":
            return torch.utils.checkpoint.checkpoint(lambda x: Loaded.apply(x), x, use_reentrant=False)
        return torch.vmap(Loaded.apply)(x) if use == "vmap" else Loaded.apply(x)

    found = []
    for factor in "232":
        path.write_text(factor)
        found.append(counted(function, use))
    assert found == [(2, False), (3, False), (2, True)]


def test_the_key_tells_a_symbolic_size_from_its_value(empty_cache):
    def define(is_symbolic):
        class Counted(Op, namespace="stack_caches"):
            def forward(self, x: Tensor) -> Tensor:
                return x.clone()

            def backward(self, grad):
                return grad * (grad.shape[0] if is_symbolic else 4)

    for is_symbolic in (False, True):
        define(is_symbolic)
        assert counted(lambda x: torch.ops.stack_caches.counted(x), "dynamic") == (4, False)


def test_inductors_key_follows_a_fake_that_only_the_backward_graph_holds(empty_cache):
    size = 2

    class Ones(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.new_ones(size)

    class Summed(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * Ones.apply(grad).sum()

    assert counted(lambda x: Summed.apply(x)) == (2, False)
    size = 3
    assert counted(lambda x: Summed.apply(x)) == (3, False)


def test_what_the_backward_pass_read_is_guarded_after_a_hit(empty_cache):
    factor = 2

    class Late(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * factor

    def function(x):
        return Late.apply(x)

    assert [counted(function) for _ in range(2)] == [(2, False), (2, True)]
    factor, x = 5, torch.ones(4, 1, requires_grad=True)
    torch.compile(function, fullgraph=True, dynamic=False)(x).sum().backward()
    assert x.grad.mean() == 5


def test_a_graph_without_these_ops_keeps_torchs_key():
    from torch._inductor.codecache import FxGraphHashDetails

    scaling(2)
    graph = torch.fx.symbolic_trace(lambda x: torch.ops.aten.add(x, x))
    assert not hasattr(FxGraphHashDetails(graph, [], {}, []), "declop_ops")


def test_a_variable_that_a_derived_gradient_has_baked_in_is_followed():
    temperature, calls, graphs = 2.0, 0, []

    class Cooled(Op):
        def forward(self, x: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            return x * temperature

    function = compiled(lambda x: Cooled.apply(x), graphs)
    assert [gradient(function), gradient(function)] == [2, 2] and len(graphs) == 2
    temperature = 3.0
    assert gradient(function) == 3


@pytest.mark.skipif(not hasattr(torch.compiler, "load_compiled_function"), reason="torch cannot compile ahead of time")
def test_guards_do_not_stop_compiling_ahead_of_time(tmp_path, monkeypatch):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    monkeypatch.setattr(kernel_side_table, "id_to_kernel", {})  # torch 2.11 would save those of earlier tests too.
    factor = 3

    class Early(Op, namespace="stack_caches", inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * factor

    x, path = torch.ones(1), str(tmp_path / "function.pt")
    with torch._dynamo.config.patch(enable_aot_compile=True), torch._inductor.config.patch(fallback_by_default=True):
        function = torch.compile(lambda x: torch.ops.stack_caches.early(x), fullgraph=True).aot_compile(((x,), {}))
        function.save_compiled_function(path)
        with open(path, "rb") as file:
            assert torch.compiler.load_compiled_function(file)(x).item() == 3


def test_the_key_is_extended_even_if_the_op_is_never_traced():
    run_python(
        fresh=True,
        source="""
        import sys, torch, declop

        class Twice(declop.Op):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x * 2

        assert "torch._inductor.codecache" not in sys.modules
        graph = torch.fx.symbolic_trace(lambda x: torch.ops.main.twice(x))
        from torch._inductor.codecache import FxGraphHashDetails
        assert "main::twice(Tensor x)" in str(FxGraphHashDetails(graph, [], {}, []).declop_ops)
        assert not any("Codecache" in repr(finder) for finder in sys.meta_path)
        """,
    )
