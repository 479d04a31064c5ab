"""A graph gets from a kernel what the fake promised, or an error. Eager callers get what the kernel returned."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import declop
from declop import ContractError, Mut, Needs, Op, WithResiduals
from declop._dispatch import check_outputs

from ..stack.support import compiled, exported
from ..support import Module, every_path, run_python

WRONG = {
    "dtype": (lambda x: x.double(), r"float32\[2, 3\].*float64\[2, 3\]"),
    "shape": (lambda x: x[:1] + 1, r"\[2, 3\].*\[1, 3\]"),
    "rank": (lambda x: x.flatten() + 1, r"\[2, 3\].*\[6\]"),
    "device": (lambda x: x.to("meta"), "on cpu.*on meta"),
    "layout": (lambda x: x.to_sparse(), "sparse_coo"),
    "subclass": (lambda x: TwoTensor(x + 1, x + 2), "TwoTensor"),
}


def graph_of(how, function, *args):
    return exported(function, *args).module() if how == "export" else compiled(function)


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("written", [False, True], ids=["derived", "written"])
@pytest.mark.parametrize("fault", WRONG)
def test_a_result_that_differs_is_refused_even_after_good_calls(fault, written, how):
    wrong, message = WRONG[fault]

    class Sometimes(Op, namespace="outputs"):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        def cpu(self, x):
            return x + 1 if x.sum() > 0 else wrong(x)

        if written:

            def fake(self, x):
                return torch.empty_like(x)

    x = torch.ones(2, 3)
    run = graph_of(how, lambda x: Sometimes.apply(x) * 2, x)
    for _ in range(3):
        assert_close(run(x), 4 * x)
    with pytest.raises(ContractError, match=f"(?s)Sometimes .*traced code assumes.*{message}"):
        run(-x)


@every_path
def test_only_graphs_are_refused(path):
    class Pair(Op, namespace="outputs"):
        def forward(self, x: Tensor) -> list[Tensor]:
            return [x + 1, x + 2]

        def fake(self, x):
            return [torch.empty_like(x)]

    x = torch.zeros(2)
    run = graph_of("export", lambda x: sum(Pair.apply(x)), x)
    with path():
        for _ in range(2):
            with pytest.raises(ContractError, match="traced code assumes"):
                run(x)
            assert len(Pair.apply(x)) == len(torch.ops.outputs.pair(x)) == 2


def test_a_fake_that_gives_an_empty_list_does_not_remove_the_call():
    class Parts(Op, namespace="outputs"):
        def forward(self, x: Tensor) -> list[Tensor]:
            return [x + 1]

        def fake(self, x):
            return []

    with pytest.raises(ContractError, match="traced code assumes"):
        compiled(lambda x: x + sum(Parts.apply(x)))(torch.ones(2))


LAYOUTS = {
    "transposed": lambda y: y.T.contiguous().T,
    "offset": lambda y: torch.cat([y, y])[len(y) :],
    "gaps": lambda y: y.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_strides_than_those_of_a_written_fake_are_copied(layout, dynamic):
    class Laid(Op, namespace="outputs"):
        def forward(self, x: Tensor) -> Tensor:
            return LAYOUTS[layout](x + 1)

        def fake(self, x):
            return x.new_empty(x.shape)

    run = compiled(lambda x: Laid.apply(x).as_strided([x.numel()], [1], 0) * 2, dynamic=dynamic)
    for rows in (2, 2, 4, 5, 4):
        x = torch.randn(rows, 3)
        assert_close(run(x), 2 * (x + 1).flatten())


def test_strides_that_depend_on_data():
    class Positive(Op, namespace="outputs"):
        def forward(self, x: Tensor) -> Tensor:
            return x[x[:, 0] > 0].T

        def fake(self, x):
            return x.new_empty(x.shape[1], declop.dynamic_size())

    run = graph_of("export", lambda x: Positive.apply(x).view(-1), torch.randn(6, 3))
    for _ in range(4):
        x = torch.randn(6, 3)
        assert_close(run(x), x[x[:, 0] > 0].T.flatten())


def test_dynamic_shapes_run_the_fake_once_for_each_of_its_branches():
    fakes = []

    class Head(Op, namespace="outputs"):
        def forward(self, x: Tensor, extra: int) -> Tensor:
            return x.new_ones(min(len(x), 30) // 2 + extra, x.shape[1])

        def fake(self, x, extra):
            fakes.append(x.shape)
            return x.new_empty((x.shape[0] if x.shape[0] < 20 else 20) // 2 + extra, x.shape[1])

    run = compiled(lambda x: Head.apply(x, x.shape[0]) * 2, dynamic=True)
    run(torch.ones(4, 3))
    fakes.clear()
    assert [len(run(torch.ones(n, 3))) for n in range(5, 20)] == [n // 2 + n for n in range(5, 20)]
    assert len(fakes) == 1
    assert len(run(torch.ones(21, 3))) == 31
    with pytest.raises(ContractError, match=r"(?s)\[34, 3\].*\[36, 3\]"):
        run(torch.ones(24, 3))


def test_static_shapes_never_run_the_fake_again_and_repeated_calls_need_only_a_guard(monkeypatch):
    runs, checks, checked = [], [], check_outputs.checked

    class Scale(Op, namespace="outputs"):
        def forward(self, xs: list[Tensor], bias: Tensor | None, by: list[float]) -> tuple[Tensor, Tensor | None]:
            runs.append(type(xs[0]))
            return sum(xs) * by[0], None if bias is None else bias + 1

    def step(x, y):
        return Scale.apply([x], None, [2.0]), Scale.apply([y, y + 1], x, [3.0]), Scale.apply([y.T], None, [2.0])

    x, y = torch.ones(2, 3), torch.ones(3, 2)
    run = graph_of("export", step, x, y)
    runs.clear()
    for _ in range(2):
        run(x, y)
    monkeypatch.setattr(check_outputs, "checked", lambda *args: checks.append(args) or checked(*args))
    assert run(x, y)[1][0].tolist() == [[9, 9]] * 3
    assert runs == [Tensor] * 9 and checks == []


CHANGES = {
    "resize": (lambda out: out.resize_(8), r"from the shape \[2, 2\].* to \[8\]"),
    "transpose": (lambda out: out.t_(), r"strides \[2, 1\] to .*\[1, 2\]"),
    "set": (lambda out: out.set_(out + 1), "other memory"),
    "data": (lambda out: setattr(out, "data", out + 1), "other memory"),
}


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_written_argument_may_change_only_its_values(change, how):
    function, message = CHANGES[change]

    class Fill(Op, namespace="outputs"):
        def forward(self, outs: Mut[list[Tensor]], x: Tensor) -> None:
            outs[0].fill_(2) if x > 0 else function(outs[1])

    def step(x):
        Fill.apply(outs := [x.new_zeros(2, 2), x.new_ones(2, 2)], x)
        return sum(outs).sum()

    run = graph_of(how, step, torch.ones(()))
    assert [run(torch.ones(())) for _ in range(3)] == [12] * 3
    with pytest.raises(ContractError, match=f"Fill .*argument outs.*{message}"):
        run(-torch.ones(()))
    torch.ops.outputs.fill([torch.ones(2, 2), torch.ones(2, 2)], -torch.ones(()))


def test_a_program_from_another_process_is_checked_at_any_size(tmp_path):
    library = """
        import torch, declop

        class Tail(declop.Op, namespace="outputs_elsewhere"):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x[1:6] + 1

            def fake(self, x):
                return x.new_empty(x.shape[0] - 1)
    """
    scope = {"__name__": "elsewhere"}
    exec("if True:" + library, scope)
    shapes = {"args": ({0: torch.export.Dim.AUTO},)}
    program = torch.export.export(Module(scope["Tail"]()), (torch.ones(4),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    declop.unregister(scope["Tail"])
    source = """
        run = torch.export.load("model.pt2").module()
        for size in (5, 6, 7):
            print(len(run(torch.ones(size))))
    """
    done = run_python(source=library + source, cwd=tmp_path, check=False)
    assert done.stdout.split() == ["4", "5"] and "traced code assumes" in done.stderr


def test_inductor_gets_finished_collectives_from_kernels_and_backward_kernels():
    source = """
        import torch, declop
        import torch.distributed as dist
        from torch.distributed._functional_collectives import all_reduce

        class Total(declop.Op):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return all_reduce(2 * x, "sum", dist.group.WORLD)

            def backward_cpu(self, grad):
                return all_reduce(2 * grad, "sum", dist.group.WORLD)

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x = torch.ones(2, requires_grad=True)
        y = torch.compile(lambda x: Total.apply(x * 3) + 1)(x)
        y.sum().backward()
        print(y.tolist(), x.grad.tolist())
        dist.destroy_process_group()
    """
    assert run_python(source=source, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout.strip() == "[7.0, 7.0] [6.0, 6.0]"


def test_an_exported_program_trains_an_op_whose_residuals_follow_needs():
    class Square(Op):
        def forward(self, x: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, 2 * x if needs.x else x.new_empty(0))

        def backward(self, grad, residuals):
            return grad * residuals

    x = torch.randn(3, requires_grad=True)
    module = torch.export.export(declop.as_module(Square()), (x,)).module()
    for _ in range(4):  # The first calls take the general rules, and the others generated code.
        assert_close(torch.autograd.grad(module(x).sum(), x)[0], 2 * x)


def test_equal_calls_of_an_op_with_several_results_give_tensors_of_their_own():
    class Both(Op):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return x.sin(), x.cos()

        def backward(self, grad, result):
            return grad[0] * result[1] - grad[1] * result[0]

    def twice(x):
        return [torch.utils.checkpoint.checkpoint(Both.apply, x, use_reentrant=False)[0] for _ in range(2)]

    x = torch.randn(3, requires_grad=True)
    first, second = torch.compile(twice, backend="aot_eager", fullgraph=True)(x)
    assert first.data_ptr() != second.data_ptr()
    torch.testing.assert_close(torch.autograd.grad((first + second).sum(), x)[0], 2 * x.cos())
