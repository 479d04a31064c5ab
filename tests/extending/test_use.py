import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, Op, kernel, use

from ..support import run_python
from .support import compiled, gradient, ran


class Pick(Op, namespace="forcing"):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1

    def cpu(self, x):
        return x + 2

    def xpu(self, x): ...

    @kernel("cpu", priority=1, when=lambda op, x: False)
    def shy(self, x):
        return x + 3

    def backward_cpu(self, grad):
        return grad * 7


def test_blocks_nest_and_end_with_an_error_too():
    with use(Pick, "forward"):
        assert ran(Pick) == 1
        with pytest.raises(KeyError), use(Pick(), "shy"):
            assert ran(Pick) == 3
            raise KeyError
        assert ran(Pick) == 1
    assert ran(Pick) == 2


def test_blocks_may_end_in_any_order():
    first, second = use(Pick, "forward"), use(Pick, "shy")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert ran(Pick) == 3
    second.__exit__(None, None, None)
    assert ran(Pick) == 2


def test_it_decorates_a_function():
    forced = use(Pick, "forward")(lambda: ran(Pick))
    assert (forced(), forced(), ran(Pick)) == (1, 1, 2)


def test_each_thread_has_its_own():
    together = threading.Barrier(3)

    def run(name):
        with use(Pick, name):
            together.wait()
            found = ran(Pick)
            together.wait()
        return found

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, ["forward", "cpu", "shy"])) == [1, 2, 3]


def test_a_subclass_is_another_op():
    class Child(Pick):
        pass

    with use(Pick, "forward"):
        assert ran(Child) == 2


def test_forcing_forward_sets_the_backward_kernels_aside():
    assert gradient(Pick.apply) == 7
    with use(Pick, "forward"):
        assert gradient(Pick.apply) == 1
        x = torch.ones(1, requires_grad=True)
        y = Pick.apply(x)
    assert torch.autograd.grad(y, x)[0] == 1


def test_compiled_code_honours_it_forwards_and_backwards():
    graph = compiled(lambda x: Pick.apply(x))

    def both():
        return graph(torch.zeros(1, requires_grad=True)).item(), gradient(graph).item()

    assert both() == (2, 7)
    with use(Pick, "forward"):
        assert both() == (1, 1)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(both).result() == (2, 7)
    with use(Pick, "shy"):
        assert both() == (3, 7)
    assert both() == (2, 7)


def test_inlined_code_honours_it():
    class Inlined(Op, inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        def cpu(self, x):
            return x + 2

    graph = torch.compile(Inlined.apply, fullgraph=True)
    with use(Inlined, "forward"):
        assert graph(torch.zeros(1)) == 1
    assert graph(torch.zeros(1)) == 2


def test_a_block_inside_compiled_code_is_never_traced_away():
    made = use(Pick, "shy")

    def run(x):
        with use(Pick, "forward"):
            first = Pick.apply(x)
        with made:
            second = Pick.apply(x)
        return [first, second, Pick.apply(x)]

    graph = torch.compile(run, backend="eager")
    assert graph(torch.zeros(1)) == graph(torch.zeros(1)) == [1, 3, 2]
    torch.compiler.reset()
    with pytest.raises(Exception, match="Put the `with` block around the call"):
        compiled(run)(torch.zeros(1))


def test_a_wrong_name_is_refused_at_once():
    with pytest.raises(ArgumentError, match=r"no kernel called 'foward'.*Did you mean forward"):
        use(Pick, "foward")


def test_a_kernel_for_another_device_is_an_error():
    with use(Pick, "xpu"):
        assert Pick.apply(torch.zeros(1, device="meta")).is_meta
        for call in (Pick.apply, torch.ops.forcing.pick):
            with pytest.raises(ArgumentError, match=r"xpu is forced by declop.use, but is no kernel for cpu"):
                call(torch.zeros(1))


def test_the_environment_forces_kernels_for_the_whole_process():
    source = """
        import torch, declop, pytest
        from tests.extending.test_use import Pick, ran

        class Wrong(Pick, namespace="forcing"): ...

        assert ran(Pick) == 1
        with declop.use(Pick, "cpu"):
            assert ran(Pick) == 2
        assert "forced by DECLOP_USE" in declop.explain(Pick, torch.ones(1))
        with pytest.raises(declop.ArgumentError, match="no kernel called 'typo'"):
            Wrong.apply(torch.ones(1))
    """
    run_python(source=source, env={"DECLOP_USE": "forcing::pick=forward, forcing::wrong = typo,other::op=cuda"})


@pytest.mark.parametrize(("setting", "value"), [("_USE", "pick=forward"), ("_PREFER", "cpu,strict=yes")])
def test_a_malformed_setting_is_an_error(monkeypatch, setting, value):
    class Fresh(Pick): ...

    monkeypatch.setattr(declop._dispatch.forcing, setting, value)
    with pytest.raises(ArgumentError, match="must have the form"):
        Fresh.apply(torch.ones(1))
