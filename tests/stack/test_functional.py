"""Ops that write, and whose returns torch cannot functionalize by itself."""

import pytest
import torch
from torch import Tensor

import declop
from declop import ContractError, Mut, Op

from ..support import run_python
from .support import compiled, exported


class Writing(Op, namespace="stack_functional"):
    pass


class Pieces(Writing):
    note: str = 'Tensor(a!) "x") -> y'

    def forward(self, x: Mut[Tensor], y: Tensor) -> list[Tensor]:
        x.mul_(y)
        return [x.sin(), y * len(self.note)]


class Length(Writing, overload="of"):
    def forward(self, xs: Mut[list[Tensor]], maybe: Mut[Tensor | None] = None) -> tuple[Tensor, int]:
        for x in [*xs, *([] if maybe is None else [maybe])]:
            x.add_(1)
        return xs[0] * 2, xs[0].shape[0]


class AddInto(Writing, schema="add_into(Tensor(a!) x, Tensor y) -> Tensor(a!)"):
    def forward(self, x: Mut[Tensor], y: Tensor) -> Mut[Tensor]:
        return x.add_(y)


def model(x, y):
    x = x * 1
    first, second = Pieces.apply(x[1:], y[1:])
    doubled, length = Length.apply([first, x], second)
    Length.apply([doubled])
    return AddInto.apply(x, y).sum() * length + (first * second * doubled).sum()


def plain(x, y):
    x = torch.cat([x[:1], x[1:] * y[1:]])
    first, second = x[1:].sin() + 1, y[1:] * len(Pieces().note) + 1
    return (x + 1 + y).sum() * len(first) + (first * second * (2 * first + 1)).sum()


@pytest.mark.parametrize("run", [compiled, torch.compile], ids=["traced", "inductor"])
def test_values_and_gradients_are_those_of_plain_code(run):
    x, y = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    got, expected = run(model, fullgraph=True, dynamic=True)(x, y), plain(x, y)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, (x, y)), torch.autograd.grad(expected, (x, y)))


def test_the_callers_tensor_is_written():
    x, y = torch.arange(4.0), torch.full((2,), 3.0)
    compiled(lambda x, y: Pieces.apply(x[::2], y))(x, y)
    assert x.tolist() == [0, 1, 6, 3]


def test_a_random_op_is_refused_arguments_that_overlap():
    class Shake(Writing, random=True):
        def forward(self, x: Mut[Tensor], y: Tensor) -> None:
            x.add_(torch.rand_like(y) * y)

    with pytest.raises(Exception, match="x and y overlap") as caught:
        compiled(lambda x: Shake.apply(x[1:], x[:-1]))(torch.arange(4.0))
    assert isinstance(caught.value, ContractError) or "ContractError" in str(caught.value)


def test_a_decomposed_program_loads_once_the_library_is_imported(tmp_path):
    x, y = torch.randn(4), torch.randn(4)
    torch.export.save(exported(model, x, y).run_decompositions(), tmp_path / "program.pt2")
    run_python(
        source=f"""
        import torch
        from {__name__} import plain
        x, y = torch.randn(4), torch.randn(4)
        torch.testing.assert_close(torch.export.load("program.pt2").module()(x, y), plain(x, y))
        """,
        cwd=tmp_path,
    )


def test_the_functional_variant_follows_its_op():
    def define(step):
        class Bump(Writing):
            def forward(self, x: Mut[Tensor]) -> list[Tensor]:
                return [x.add_(step) * 1]

        return Bump

    for step in (1, 2):
        op, x = define(step), torch.zeros(2)
        assert compiled(lambda x, op=op: op.apply(x))(x)[0].tolist() == x.tolist() == [step, step]
    assert hasattr(torch.ops.declop_functional, "bump__from__stack_functional")
    declop.unregister(op)
    assert not hasattr(torch.ops.declop_functional, "bump__from__stack_functional")
