"""Compiled ops that write give the values, gradients and aliasing of eager mode."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from declop import Mut, NoGrad, Op

from ..stack.support import compiled, exported


class Writes(Op, namespace="compiled_writes"):
    pass


class Derived(Writes):
    def forward(self, x: Tensor, level: Mut[NoGrad[Tensor]]) -> Tensor:
        y = x * level.clone()
        level.mul_(10)
        return y


class Written(Derived):
    def backward(self, grad, level):
        return grad * level


class Saving(Derived):
    def save(self, level):
        return level + 1

    def backward(self, grad, saved):
        return grad * (saved - 1)


class Square(Writes):
    def forward(self, x: Mut[Tensor]) -> None:
        x.square_()

    def backward(self, grad_x, x):
        return 2 * x.conj() * grad_x


def inductor(function, **options):
    return torch.compile(function, fullgraph=True, **options)


@pytest.mark.parametrize("compiler", [compiled, inductor])
def test_backward_sees_a_buffer_as_it_was_before_each_write(compiler):
    def step(x, first, second, third):
        y = Written.apply(x, first) + Written.apply(x, first) + Derived.apply(x, second[1:]) + Saving.apply(x, third)
        Square.apply(y)
        return y

    x, levels = torch.ones(2, requires_grad=True), [torch.tensor(v) for v in ([1.0, 2], [0.0, 3, 4], [5.0, 6])]
    compiler(step)(x, *levels).sum().backward()
    assert x.grad.tolist() == [2 * 19**2, 2 * 32**2]
    assert [level.tolist() for level in levels] == [[100, 200], [0, 30, 40], [50, 60]]


class Once(Derived, recompute=False):
    pass


class Drawing(Derived, random=True):
    def forward(self, x: Tensor, level: Mut[NoGrad[Tensor]]) -> Tensor:
        return super().forward(x, level) + torch.rand(())


@pytest.mark.parametrize("compiler", [compiled, inductor])
def test_backward_of_a_forward_that_runs_once_sees_a_buffer_as_it_was(compiler):
    def step(x, first, second):
        return Once.apply(x, first) + Once.apply(x, first) + Drawing.apply(x, second[1:])

    x, levels = torch.ones(2, requires_grad=True), [torch.tensor(v) for v in ([1.0, 2], [0.0, 3, 4])]
    compiler(step)(x, *levels).sum().backward()
    assert x.grad.tolist() == [1 + 10 + 3, 2 + 20 + 4]
    assert [level.tolist() for level in levels] == [[100, 200], [0, 30, 40]]


def test_two_writes_through_one_conjugate_view():
    def step(x):
        view = (x * 1j).conj()
        Square.apply(view[0])
        Square.apply(view[1])
        return view + 1

    x = torch.randn(2, 2, dtype=torch.cfloat)
    assert_close(compiled(step)(x), (x * 1j).conj().square() + 1)


def test_inductor_returns_a_written_input_as_it_was_before_a_later_write():
    def step(x):
        Square.apply(x)
        Square.apply(x)
        before = x.clone()
        x.add_(1)
        return before

    x = torch.tensor([2.0])
    assert (inductor(step)(x).item(), x.item()) == (16, 17)


def test_backward_sees_an_input_with_a_history_as_it_was():
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    y = x * 1
    compiled(lambda y: Square.apply(y))(y)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([4, 9], [4, 6])


VIEWS = [lambda y: y[1:], lambda y: y[2], lambda y: y[1::2, 1:], lambda y: y.T, lambda y: y[1:].T]


@pytest.mark.xfail(torch.__version__ < (2, 12), strict=False, raises=RuntimeError, reason="Inductor writes invalid C++")
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_trains_through_writes_to_views(dynamic):
    def step(x):
        results = [x * (index + 1) for index in range(len(VIEWS))]
        for y, view in zip(results, VIEWS):
            Square.apply(view(y))
        Square.apply(results[0])
        return torch.stack(results)

    x = torch.linspace(0.5, 1.5, 12).view(4, 3).clone().requires_grad_()
    actual, expected = inductor(step, dynamic=dynamic)(x), step(x)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_inductor_writes_to_a_clone_of_a_view():
    def step(x):
        first, second = (x + 1)[1:].clone(), (x + 2)[1:].clone()
        Square.apply(first)
        Square.apply(second[1:, ::2])
        return first + second

    assert_like_eager(inductor(step), step)


class SquareLoudly(Square, effects=True):
    pass


class SquareRandomly(Square, random=True):
    pass


@pytest.mark.parametrize("op", [Square, SquareLoudly, SquareRandomly])
@pytest.mark.parametrize("compiler", [compiled, inductor])
def test_a_write_to_a_view_of_an_input_that_has_an_offset(compiler, op):
    def step(x):
        op.apply(x[1:])
        op.apply(x[::2])
        return x + 1

    ours, theirs = torch.arange(7.0), torch.arange(7.0)
    assert_close((compiler(step)(ours[2:]), ours), (step(theirs[2:]), theirs))
    with torch.inference_mode():
        assert_close((compiler(step)(ours[2:]), ours), (step(theirs[2:]), theirs))


@pytest.mark.parametrize("compiler", [compiled, inductor])
def test_backward_sees_a_view_of_an_input_that_has_an_offset(compiler):
    x, levels = torch.ones(2, requires_grad=True), torch.arange(6.0)
    compiler(lambda x, level: Written.apply(x, level[1:3]))(x, levels[1:]).sum().backward()
    assert (x.grad.tolist(), levels.tolist()) == ([2, 3], [0, 1, 20, 30, 4, 5])


class Note(Writes):
    def forward(self, x: Tensor, peak: Mut[NoGrad[Tensor]] | None = None, *, by: float = 1.0) -> Tensor:
        if peak is not None:
            peak.copy_(x.max())
        return x + by * x.stride(0)


class Both(Writes):
    def forward(self, x: Tensor, peaks: Mut[list[Tensor]]) -> tuple[Tensor, Tensor]:
        for peak in peaks:
            peak.copy_(x.max())
        return x + 1, x + 2


class Clear(Writes):
    def forward(self, x: Tensor, out: Mut[Tensor] | None) -> None:
        if out is not None:
            out.zero_()


class Listed(Writes):
    def forward(self, x: Tensor, out: Mut[Tensor] | None) -> list[Tensor]:
        return [x * 2]


class Positive(Writes):
    def forward(self, x: Tensor, out: Mut[Tensor] | None) -> Tensor:
        return x[x > 2]


@pytest.mark.parametrize("compiler", [compiled, inductor])
def test_a_written_argument_may_be_left_out(compiler):
    def step(x):
        Clear.apply(x, None)
        notes = Note.apply(x), Note.apply((x + 1).T, by=2.0), Note.apply(x, peak := x.new_zeros(()))
        return *notes, peak, *Both.apply(x, []), *Listed.apply(x, None), Positive.apply(x, None).sum()

    x = torch.arange(6.0).view(2, 3)
    assert_close(compiler(step)(x), step(x))


class Bump(Writes):
    def forward(self, a: Mut[Tensor], b: Tensor) -> Tensor:
        a.add_(1)
        return b * 2


class BumpAll(Writes):
    def forward(self, tensors: Mut[list[Tensor]]) -> tuple[Tensor, int]:
        for tensor in tensors:
            tensor.mul_(2).add_(1)
        return tensors[0] + 0, len(tensors)


class Shift(Writes):
    def forward(self, source: Tensor, target: Mut[Tensor]) -> None:
        for index in range(len(source)):
            target.numpy()[index] = source.numpy()[index - 1]


OVERLAPS = {
    "same": lambda x: Bump.apply(x, x),
    "shifted": lambda x: Bump.apply(x[1:], x[:-1]),
    "transposed": lambda x: Bump.apply(x[:, 1], x.T),
    "expanded": lambda x: Bump.apply(x[1], x[1].expand(2, -1)),
    "reinterpreted": lambda x: Bump.apply(x[2:], x.view(torch.int16)[1:]),
    "interleaved": lambda x: Bump.apply(x[::2], x[1::2]),
    "intermediate": lambda x: Bump.apply(y := x + 1, y[1]) + y,
    "all written": lambda x: BumpAll.apply([x[:3], x[2:]])[0],
    "no result": lambda x: Shift.apply(x, x),
}


def assert_like_eager(run, function, rows=(4,)):
    for count in rows:
        ours, theirs = (torch.arange(3.0 * count).view(count, 3).clone() for _ in range(2))
        assert_close((run(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("case", OVERLAPS)
@pytest.mark.parametrize("how", ["static", "dynamic", "export"])
def test_a_kernel_sees_its_writes_through_another_argument(case, how):
    function = OVERLAPS[case]
    if how == "export":
        assert_like_eager(exported(function, torch.ones(4, 3)).run_decompositions().module(), function)
    else:
        assert_like_eager(compiled(function, dynamic=how == "dynamic"), function, (4, 5))


def test_inputs_that_are_views_of_one_tensor():
    x = torch.zeros(3)
    assert compiled(lambda a, b: Bump.apply(a, b))(x[1:], x[:2]).tolist() == [0, 2]
    assert x.tolist() == [0, 1, 1]


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="an exported program has no guard on overlap")
def test_inputs_of_a_decomposed_program_that_overlap():
    x = torch.zeros(3)
    program = exported(lambda a, b: Bump.apply(a, b), torch.ones(2), torch.ones(2)).run_decompositions()
    assert program.module()(x[1:], x[:2]).tolist() == [0, 2]


def test_inputs_that_overlap_only_in_a_later_call():
    run = compiled(lambda a, b: Bump.apply(a, b))
    for start, expected in ((None, [0, 0]), (0, [2, 2]), (1, [2, 0]), (None, [0, 0])):
        x = torch.zeros(3)
        assert run(x[:2], torch.zeros(2) if start is None else x[start : start + 2]).tolist() == expected


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_backward_does_not_recompute_from_a_buffer_that_was_written(backend):
    def step(x, level):
        y = x * (level[1:] * 2)
        Note.apply(x.detach() * 0, level[1:])
        return y

    x, level = torch.ones(2, requires_grad=True), torch.arange(3.0)
    torch.compile(step, backend=backend, fullgraph=True)(x, level).sum().backward()
    assert (x.grad.tolist(), level.tolist()) == ([2, 4], [0, 0, 0])


def shifting(x):
    Shift.apply(x.clone(), x)
    Shift.apply(x.clone()[1], x[1])
    Shift.apply(x[0], x[2])
    first, second = x + 1, x + 1
    Shift.apply(first, second)
    return second


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_apart_what_is_apart_and_together_what_is_together(dynamic):
    def step(x):
        return shifting(x), Bump.apply((y := x * 2)[1:], y[:-1]), y

    assert_like_eager(inductor(step, dynamic=dynamic), step, (4, 5) if dynamic else (4,))


@pytest.mark.xfail(torch.__version__ < (2, 12), strict=True, raises=AssertionError, reason="so it is for custom_op")
def test_inductor_reads_an_input_between_two_writes_to_it():
    def step(x):
        return shifting(x), Bump.apply(x[1:], x[:-1])

    assert_like_eager(inductor(step), step)


class Stride(Writes):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.stride(0)

    def fake(self, x):
        return x.new_empty(x.shape)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="torch replaces the input by a dense result of `mul`")
def test_an_input_with_gaps_keeps_its_strides_after_a_write():
    def step(x):
        return Stride.apply(x.mul_(2))

    assert_close(compiled(step)(torch.ones(6)[::2]), step(torch.ones(6)[::2]))


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_inductor_writes_to_complex_tensors():
    class AddInto(Op):
        def forward(self, x: Mut[Tensor], y: Tensor) -> None:
            x.add_(y)

    def step(x, y):
        AddInto.apply(x, y)
        AddInto.apply(x[1:], y[1:].conj())
        return x * 2

    x, y = torch.randn(3, dtype=torch.complex64), torch.randn(3, dtype=torch.complex64)
    expected = x + y + torch.tensor([0, 1, 1]) * y.conj()
    torch.testing.assert_close((torch.compile(step, fullgraph=True)(x, y), x), (2 * expected, expected))


def test_inductor_writes_in_forward_mode():
    def tangent(square):
        return lambda x: torch.func.jvp(lambda x: (square(y := x + 1), y)[1], (x,), (x.cos(),))

    class SquareOpaquely(Op):
        def forward(self, x: Mut[Tensor]) -> None:
            x.numpy()[...] **= 2

        def backward(self, grad_x, x):
            return 2 * x * grad_x

    x = torch.randn(3)
    assert_close(torch.compile(tangent(SquareOpaquely()), fullgraph=True)(x), tangent(Tensor.square_)(x))


@pytest.mark.parametrize("view", [Tensor.conj, lambda t: t.conj().imag])
def test_the_old_value_of_a_conjugate_or_negative_view_is_saved(view):
    def step(square):
        def run(x):
            square(view(base := x * 1))
            return base.abs().sum()

        return run

    x = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    found = [
        torch.autograd.grad(function(x), x)
        for function in (compiled(step(Square())), step(lambda t: t.mul_(t.clone())))
    ]
    assert_close(*found)
