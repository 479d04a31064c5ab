"""Kernels that fill `out`, `declop.into`, and the tags for ops that write their results."""

import re
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch._inductor.utils import run_and_get_code

import declop
from declop import (
    ArgumentError,
    ContractError,
    DefinitionError,
    MissingRuleError,
    Mut,
    Needs,
    Op,
    WithResiduals,
    kernel,
)

from ..extending.support import Watching, compiled, gradient

needs_tags = pytest.mark.skipif(not hasattr(torch.Tag, "out"), reason="this torch has no Tag.out")
filled, faked = [], []


class RowSums(Op, namespace="filling"):
    by: float = 2.0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(-1) * self.by

    def fake(self, x, y):
        faked.append(x.shape)
        if x.shape != y.shape:
            raise ValueError("two shapes")
        return x.new_empty(x.shape[:-1])

    @kernel("cpu", contiguous=True, when=lambda op, x, y: op.by > 0)
    def fast(self, x, y, *, out):
        filled.append(out.data_ptr())
        out.numpy()[...] = (x.detach().numpy() * y.detach().numpy()).sum(-1) * self.by


class Halves(NamedTuple):
    low: Tensor
    high: Tensor


class Split(Op, namespace="filling"):
    def forward(self, shift: int, x: Tensor) -> WithResiduals[Halves, Tensor]:
        return WithResiduals(Halves(x - shift, (x + shift).double()), x.sum())

    def cpu(self, shift, x, *, out):
        filled.append(out.result.low.data_ptr())
        torch.sub(x, shift, out=out.result.low), out.result.high.copy_(x + shift), out.residuals.copy_(x.sum())


def pair(*shape):
    return torch.randn(shape), torch.randn(shape)


def test_it_is_allocated_on_every_path():
    x, y = (tensor.mT for tensor in pair(2, 3, 4))
    op = RowSums(by=3.0)
    for call in (op, compiled(op), torch.vmap(op), lambda x, y: torch.ops.filling.row_sums(x, y, by=3.0)):
        torch.testing.assert_close(call(x, y), op.forward(x, y))
    for context in (Watching, torch.inference_mode):
        with context():
            torch.testing.assert_close(RowSums(by=4.0)(x, y), (x * y).sum(-1) * 4)
    for _ in range(4):
        torch.testing.assert_close(gradient(lambda x: op(x, y), x), y * 3)
    with pytest.raises(ValueError, match="two shapes"):
        op(x, y[0])


def test_the_fake_is_not_run_for_a_call_like_an_earlier_one_nor_for_each_length():
    class Fresh(RowSums): ...

    faked.clear()
    for length in 2 * [*range(2, 30)]:
        x, y = pair(length, 3)
        torch.testing.assert_close(Fresh.apply(x, y), (x * y).sum(-1) * 2)
    assert len(faked) == 5
    assert Fresh.apply(x.double(), y.double()).dtype is torch.float64
    with pytest.raises(ValueError, match="two shapes"):
        Fresh.apply(x, y[1:])


def test_it_has_the_structure_and_the_strides_of_the_result():
    class Named(Op):
        def forward(self, xs: dict[str, Tensor], *, needs: Needs = Needs()) -> tuple[dict[str, Tensor], Tensor | None]:
            return {name + "!": x * 2 for name, x in xs.items()}, xs["a"] * 3 if needs.xs else None

        def cpu(self, xs, *, needs, out):
            for name, x in xs.items():
                torch.mul(x, 2, out=out[0][name + "!"])
            if needs.xs:
                torch.mul(xs["a"], 3, out=out[1])

    for requires_grad in (False, True, False):
        x = torch.randn(2, 3).T.requires_grad_(requires_grad)
        doubled, tripled = Named.apply({"a": x, "b": x[0]})
        torch.testing.assert_close(doubled, {"a!": x * 2, "b!": x[0] * 2})
        assert doubled["a!"].stride() == (1, 3)
        assert torch.equal(tripled, x * 3) if requires_grad else tripled is None
    torch.testing.assert_close(Split.apply(1, x), Halves(x - 1, (x + 1).double()))


def test_a_parameter_of_forward_wins_the_name():
    class Own(Op):
        def forward(self, x: Tensor, *, out: Mut[Tensor]) -> None: ...

        def cpu(self, x, *, out):
            out.copy_(x)

    out = torch.zeros(1)
    Own.apply(torch.ones(1), out=out)
    assert out == 1


def test_what_cannot_be_filled_is_refused():
    with pytest.raises(DefinitionError, match="only a result that is made of new tensors"):

        class Counts(Op):
            def forward(self, x: Tensor) -> tuple[Tensor, int]: ...
            def cpu(self, x, *, out): ...

    class Flatten(Op):
        def forward(self, x: Tensor) -> declop.View[Tensor]:
            return x.view(-1)

    with pytest.raises(DefinitionError, match="only a result that is made of new tensors"):
        kernel("cpu", of=Flatten)(lambda op, x, *, out: None)
    with pytest.raises(DefinitionError, match="would be a view of a copy"):
        kernel("cpu", of=Flatten, contiguous=True)(lambda op, x: x.view(-1))

    class Nonzero(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.nonzero()

        def cpu(self, x, *, out): ...

    class Ignores(RowSums):
        def fast(self, x, y, *, out):
            return (x * y).sum(-1)

    with pytest.raises(MissingRuleError, match="depends on data"):
        Nonzero.apply(torch.ones(2))
    with pytest.raises(ContractError, match="takes `out`, but returned something else"):
        Ignores.apply(*pair(2, 3))


def test_into_hands_the_buffer_to_the_kernel():
    (x, y), rows = pair(2, 3), torch.zeros(3, 2)
    for buffer in (rows[1], torch.zeros(2)):
        version = buffer._version
        assert declop.into(buffer, RowSums())(x, y=y) is buffer
        assert filled[-1] == buffer.data_ptr() and buffer._version > version
        torch.testing.assert_close(buffer, (x * y).sum(-1) * 2)
    assert not rows[::2].any() and RowSums.apply(x, y).data_ptr() != buffer.data_ptr()
    halves = Halves(torch.zeros(2, 3), torch.zeros(2, 3).double())
    assert declop.into(halves, Split())(1, x) is halves and filled[-1] == halves.low.data_ptr()
    torch.testing.assert_close(halves, Halves(x - 1, (x + 1).double()))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_into_copies_where_it_must(wrap):
    x, y = pair(2, 3)
    for by, buffer in [(2.0, torch.zeros(4)[::2]), (-1.0, torch.zeros(2))]:
        assert wrap(lambda buffer, by=by: declop.into(buffer, RowSums(by=by))(x, y))(buffer) is buffer
        torch.testing.assert_close(buffer, (x * y).sum(-1) * by)
    torch.testing.assert_close(gradient(wrap(lambda x: declop.into(torch.zeros(2), RowSums())(x, y)), x), y * 2)
    halves = wrap(lambda x: declop.into(Halves(x * 0, x.double() * 0), Split())(1, x))(x)
    torch.testing.assert_close(halves, Halves(x - 1, (x + 1).double()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: torch.zeros(3, 2), r"must be torch.float32\[2\] on cpu, as RowSums returns, but is .*\[3, 2\]"),
        (lambda x: torch.zeros(2).double(), r"but is torch.float64\[2\]"),
        (lambda x: x[1, 1:], "overlaps an argument"),
        (lambda x: [torch.zeros(2)], "does not have the type that RowSums returns"),
    ],
)
def test_into_refuses_a_buffer_that_does_not_fit_and_leaves_it_alone(make, message):
    x, y = pair(2, 3)
    buffer = make(x)
    before = buffer[0].clone()
    with pytest.raises(ArgumentError, match=message):
        declop.into(buffer, RowSums())(x, y)
    assert torch.equal(buffer[0], before)


def test_an_inlined_kernel_gets_out_from_the_graph():
    class Inlined(Op, inline=True):
        def forward(self, x: Tensor) -> Tensor:
            return x[1:] * 2

        def cpu(self, x, *, out):
            assert torch.library.wrap_triton
            out.copy_(x[1:] * 3)

    graph = torch.compile(Inlined.apply, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (3, 5):
        assert torch.equal(graph(torch.ones(length)), torch.full((length - 1,), 3.0))


@needs_tags
def test_inductor_reuses_its_buffers_through_them():
    class Both(Op, namespace="filling"):
        def forward(self, by: float, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * by, x + by

        def cpu(self, by, x, *, out):
            torch.mul(x, by, out=out[0]), torch.add(x, by, out=out[1])

    class Scaled(Op, namespace="filling"):  # Inductor would pass these two in the wrong order.
        def forward(self, by: float, x: Tensor) -> Tensor:
            return x * by

        def cpu(self, by, x, *, out):
            torch.mul(x, by, out=out)

    def model(x, call=lambda op, *args: op(*args)):
        for by in (2.0, 3.0, 0.5):
            x, y = call(Both(), by, x)
            x = call(RowSums(by=by - 1), x, y)
        first = call(Both(), 2.0, call(Scaled(), 2.0, x))[0]
        return call(RowSums(), first, x)

    x = torch.rand(2, 1, 1, 1, 1)
    found, [code] = run_and_get_code(torch.compile(model, fullgraph=True), x)
    torch.testing.assert_close(found, model(x, lambda op, *args: op.forward(*args)))
    calls = re.findall(r"^ *(?:buf\d+ = )?torch\.ops\.(\w+\.\w+)", code, re.MULTILINE)
    through = ["declop_out.both__from__filling", "declop_out.row_sums__from__filling"]
    assert calls == [*through, *through, *through, "filling.scaled", "filling.both", through[1]]
    assert "# reuse" in code and filled[-1] == found.data_ptr()


@needs_tags
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_trains_through_them(dynamic):
    class Times(Op, namespace="filling"):
        by: tuple[int, int] = (1, 2)

        def forward(self, x: Tensor, count: int, scale: float = 2.0) -> Tensor:
            return x * count * scale * self.by[1]

        def cpu(self, x, count, scale=2.0, *, out):
            torch.mul(x, count * scale * self.by[1], out=out)

        def backward_cpu(self, grad, count, scale):
            return grad * count * scale * self.by[1]

    class Twins(Op, namespace="filling"):
        def forward(self, count: int, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * count, x + count

        def cpu(self, count, x, *, out):
            torch.mul(x, count, out=out[0]), torch.add(x, count, out=out[1])

    def model(x):
        return Times(by=(3, 4))(Times.apply(x, len(x)), 2, 0.5), *Twins.apply(len(x), x.detach())

    graph = torch.compile(model, fullgraph=True, dynamic=dynamic)
    for count in (3, 5) if dynamic else (3,):
        x = torch.randn(count, requires_grad=True)
        y, *twins = graph(x)
        found = [y, *twins, *torch.autograd.grad(y, x, torch.ones(count))]
        torch.testing.assert_close(found, [x * count * 16, x * count, x + count, torch.full((count,), count * 16.0)])


@needs_tags
@pytest.mark.parametrize("tag", ["out", "inplace"])
def test_the_tags_need_the_schemas_that_torch_requires(tag):
    with pytest.raises(DefinitionError, match=f"tagged with torch.Tag.{tag}"):

        class Wrong(Op, tags=getattr(torch.Tag, tag)):
            def forward(self, x: Tensor, out: Mut[Tensor]) -> None: ...


@needs_tags
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_ops_with_the_tags_compile(backend):
    class Twice(Op, tags=torch.Tag.out, schema="twice(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"):
        def forward(self, x: Tensor, *, out: Mut[Tensor]) -> Mut[Tensor]:
            return out.copy_(x * 2)

    class Bump(Op, tags=torch.Tag.inplace, schema="bump_(Tensor(a!) x) -> Tensor(a!)"):
        def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
            return x.add_(1)

    x, out = torch.ones(3), torch.zeros(3)
    graph = torch.compile(lambda x, out: Bump.apply(Twice.apply(x, out=out)), backend=backend, fullgraph=True)
    assert graph(x, out) is out and out.tolist() == [3, 3, 3]


class Plan:
    def __init__(self, length):
        self.length = length


def test_out_follows_the_opaque_object_that_the_fake_reads():
    class Head(Op):
        def forward(self, x: Tensor, plan: declop.Opaque[Plan]) -> Tensor:
            return x[: plan.length] * 2

        def cpu(self, x, plan, *, out):
            out.copy_(x[: len(out)] * 2)

    x, kept = torch.arange(9.0), Plan(0)
    for length in range(1, 9):
        kept.length = length
        assert torch.equal(Head.apply(x, kept), x[:length] * 2)
        assert torch.equal(Head.apply(x, Plan(length)), x[:length] * 2)  # often at the address of the last


def test_a_fake_that_ignores_an_opaque_object_runs_once():
    runs = []

    class Planned(Op):
        def forward(self, x: Tensor, plan: declop.Opaque[Plan]) -> Tensor:
            return x * plan.length

        def fake(self, x, plan):
            runs.append(None)
            return torch.empty_like(x)

        def cpu(self, x, plan, *, out):
            torch.mul(x, plan.length, out=out)

    plan = Plan(3)
    assert [Planned.apply(torch.ones(1), plan).item() for _ in range(4)] == 4 * [3] and len(runs) == 1
