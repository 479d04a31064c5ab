"""Several backward kernels. Each multiplies by a number of its own, so that a gradient shows which one ran."""

import contextlib

import pytest
import torch
from torch import Tensor

import declop
from declop import ArgumentError, DefinitionError, MissingRuleError, Mut, Op, WithResiduals, kernel, use
from declop._autograd import written_backward
from declop._dispatch import forcing

from ..extending.support import Watching, compiled, gradient

SHORT, LONG, DOUBLE = torch.ones(1), torch.ones(5), torch.ones(5).double()


class Pick(Op, namespace="backwards"):
    def forward(self, x: Tensor) -> Tensor:
        return x * 1

    def backward(self, grad):
        return grad * 2

    @kernel("cpu", backward=True, dtypes=torch.float32)
    def cpp_backward(self, grad, result):
        return grad * result * 3

    @kernel("cpu", backward=True, priority=1, when=lambda op, grad, x: len(x) < 3 or declop.Unsupported("x is long"))
    def short_backward(self, grad, x):
        return grad * x * 4

    @kernel("cuda", backward=True)
    def triton_backward(self, grad): ...


def factor(op, x):
    """It must be the same on first calls, in generated code, in the backward op and under torch.func."""
    found = [gradient(op.apply, x) for _ in range(4)]
    with Watching():
        found.append(gradient(op.apply, x))
    found.append(torch.func.grad(lambda x: op.apply(x).sum())(x))
    [number] = {each[0].item() for each in found}
    return number


def test_priorities_and_conditions_choose_one():
    graph = compiled(lambda x: Pick.apply(x))
    for x, expected in [(SHORT, 4), (LONG, 3), (DOUBLE, 2)]:
        assert factor(Pick, x) == gradient(graph, x)[0] == expected
    assert declop.info(Pick).backward_kernels == ("short_backward", "cpp_backward", "triton_backward", "backward")
    schema = "backwards::pick_backward(Tensor[] grads, Tensor[] saved, SymInt[] sizes, str outline) -> Tensor[]"
    assert str(torch.ops.backwards.pick_backward.default._schema) == schema


class Table:
    def __init__(self, name):
        self.name = name

    def chooser(self, operator):
        return (lambda grads, saved, sizes, text: self.name) if operator.forward_op else None


@pytest.mark.parametrize(
    ("block", "x", "expected"),
    [
        (lambda: use(Pick, "short_backward"), LONG, 4),
        (lambda: use(Pick, "backward"), SHORT, 2),
        (lambda: use(Pick, "forward"), SHORT, 2),
        (lambda: declop.prefer("triton", "cpp"), SHORT, 3),
        (lambda: declop.prefer("short", "forward"), LONG, 2),
        (lambda: declop.prefer("forward"), SHORT, 2),
        (lambda: forcing.Tuned(Table("cpp_backward")), SHORT, 3),
        (lambda: forcing.Tuned(Table("backward")), SHORT, 2),
        (lambda: forcing.Tuned(Table("short_backward")), LONG, 3),
    ],
)
def test_blocks_reach_them_and_stay_in_generated_code(block, x, expected, monkeypatch):
    graph = compiled(lambda x: Pick.apply(x))
    usual = gradient(graph, x)[0]
    with block():
        assert factor(Pick, x) == gradient(graph, x)[0] == expected
        monkeypatch.setattr(written_backward, "run_rule", None)
        assert gradient(Pick.apply, x)[0] == expected
        monkeypatch.undo()
    assert gradient(graph, x)[0] == gradient(Pick.apply, x)[0] == usual


def test_a_kernel_that_cannot_be_forced_is_an_error():
    with use(Pick, "cpp_backward"), pytest.raises(ArgumentError, match="takes float32, but its gradient is float64"):
        factor(Pick, DOUBLE)
    with use(Pick, "triton_backward"), pytest.raises(ArgumentError, match="is no kernel for cpu"):
        factor(Pick, SHORT)
    with declop.prefer("short", strict=True), pytest.raises(MissingRuleError, match="not short_backward: x is long"):
        factor(Pick, LONG)


def test_forward_is_differentiated_where_all_decline():
    class Cube(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**3 + x * 2

        @kernel("cpu", backward=True, when=lambda op, grad: len(grad) < 3)
        def short(self, grad):
            return grad * 7

    class Bodiless(Cube):
        def forward(self, x: Tensor) -> Tensor: ...

        def cpu(self, x):
            return x * 1

        short = Cube.short

    assert (factor(Cube, SHORT), factor(Cube, LONG), gradient(compiled(Cube.apply), LONG)[0]) == (7, 5, 5)
    assert torch.autograd.gradgradcheck(Cube.apply, DOUBLE.clone().requires_grad_())
    with pytest.raises(MissingRuleError, match=r"not short: its `when`, <lambda>, is false.\nWrite backward"):
        gradient(Bodiless.apply, LONG)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_they_get_contiguous_values_and_may_name_different_ones(wrap):
    def plain(x, total):
        return total.add_(x).exp()

    class AddExp(Op):
        def forward(self, x: Tensor, total: Mut[Tensor]) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(plain(x, total), total.exp())

        @kernel("cpu", backward=True, contiguous=True, dtypes=torch.float32, priority=1)
        def flat(self, grad, grad_total, residuals, needs):
            found = (grad.view(-1) * residuals.view(-1) + grad_total.view(-1)).view(grad.shape)
            return found if needs.x else None, found

        def backward_cpu(self, grad: Mut[Tensor], grad_total, new_total):
            found = grad.mul_(new_total.exp()) + grad_total
            return found, found

    def loss(function, x):
        total = (x * 2).T
        return (function(x.T, total) + total).T[0]

    for dtype in 4 * [torch.float32] + 4 * [torch.float64]:
        x = torch.randn(2, 3, dtype=dtype)
        found = gradient(wrap(lambda x: loss(AddExp.apply, x)), x)
        torch.testing.assert_close(found, gradient(lambda x: loss(plain, x), x))


def test_plug_ins_come_and_go():
    class Bare(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 1

    class Child(Bare): ...

    graph = compiled(lambda x: Bare.apply(x))
    assert factor(Bare, SHORT) == gradient(graph) == 1

    @kernel("cpu", of=Bare, backward=True, when=lambda op, grad: len(grad) < 3)
    def vendor(op, grad):
        return grad * 6

    assert (factor(Bare, SHORT), factor(Child, SHORT), gradient(graph), factor(Bare, LONG)) == (6, 6, 6, 1)
    assert "vendor" in declop.explain(Bare) and "plug-in" in declop.explain(Bare)
    declop.unregister(vendor)
    assert factor(Bare, SHORT) == factor(Child, SHORT) == gradient(graph) == 1


@pytest.mark.parametrize("watch", [contextlib.nullcontext, Watching])
@pytest.mark.parametrize("earlier_calls", [0, 3])
@pytest.mark.parametrize("name", ["x", "needs", "residuals"])
def test_a_kernel_that_came_after_the_forward_pass_gets_no_missing_value(watch, earlier_calls, name):
    class Late(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * 1, x * 1)

        @kernel("cpu", backward=True, dtypes=torch.float32)
        def own(self, grad):
            return grad * 2

        def backward(self, grad):
            return grad

    x = torch.ones(1, requires_grad=True)
    y = [Late.apply(x) for _ in range(earlier_calls + 1)][-1]
    late = {
        "x": lambda op, grad, x: x * 9,
        "needs": lambda op, grad, needs: grad * 9 * needs.x,
        "residuals": lambda op, grad, residuals: residuals * 9,
    }
    kernel("cpu", of=Late, backward=True, priority=1)(late[name])
    with watch():
        assert torch.autograd.grad(y, x)[0] == 2
    assert factor(Late, SHORT) == 9


def test_explain_lists_them():
    text = declop.explain(Pick, torch.ones(1, requires_grad=True))
    assert "priority 1, when <lambda>" in text
    assert "Its gradient comes from short_backward or else cpp_backward or else backward at AutogradCPU" in text


def test_wrong_definitions_are_refused():
    with pytest.raises(DefinitionError, match="two backward kernels for CPU with priority 0"):

        class Tied(Pick):
            def backward_cpu(self, grad): ...

    with pytest.raises(DefinitionError, match=r"`when`.*cannot be called with the op and what the kernel takes"):
        kernel("cpu", of=Pick, backward=True, priority=5, when=lambda op, x: True)(lambda op, grad, x: grad)
    with pytest.raises(DefinitionError, match="a backward kernel is for a backend"):
        kernel("Autograd", backward=True)
    with pytest.raises(DefinitionError, match="only one of these takes grad_x"):

        class Drops(Op):
            def forward(self, x: Mut[Tensor]) -> Tensor: ...

            def backward(self, grad): ...

            @kernel("cpu", backward=True, dtypes=torch.float32)
            def fast(self, grad, grad_x): ...


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_forward_stands_in_for_kernels_that_decline_beside_a_workspace(wrap):
    class Squares(Op):
        def forward(self, x: Tensor, work: declop.Scratch[Tensor]) -> Tensor:
            return work.copy_(x) * x

        @kernel("cpu", backward=True, when=lambda op, grad, x: bool(x.sum() > 0))
        def positive(self, grad, x):
            return grad * 7

    squares = wrap(lambda x: Squares.apply(x, torch.empty(5)))
    for _ in range(3):
        for x, expected in ((LONG.clone(), 7), (-LONG, -2)):
            squares(x.requires_grad_()).sum().backward()
            assert x.grad.tolist() == 5 * [expected]
