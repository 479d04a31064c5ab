"""The annotations of kernels and rules are held against `forward` at the class statement."""

import dataclasses
import re
import typing
import warnings

import pytest
import torch
from hypothesis import given
from torch import Tensor

import declop
from declop import DeclopWarning, Op

from ..types.test_generated import TYPES

np = pytest.importorskip("numpy")
jaxtyping = pytest.importorskip("jaxtyping")


class Pair(typing.NamedTuple):
    x: Tensor
    w: Tensor


@dataclasses.dataclass
class Box:
    x: Tensor


NAMES = {**vars(typing), **{name: getattr(declop, name) for name in declop.__all__}}
NAMES |= {"T": Tensor, "Pair": Pair, "Box": Box, "np": np, "Float": jaxtyping.Float, "torch": torch}

UNARY, BINARY = "(self, x: T) -> T", "(self, x: T, w: T, n: int = 1) -> T"
KEEPS, TWO = "(self, x: T) -> WithResiduals[T, tuple[T, T]]", "(self, x: T) -> tuple[T, T]"
INDEXED = "(self, x: T) -> tuple[T, NoGrad[T]]"


def define(forward, method, postponed, body="return x", base="Op"):
    *decorators, header = method.split("\n")
    lines = [f"def forward{forward}: return x", *decorators, f"def {header}: {body}"]
    source = "\n    ".join(
        [f"class Faulty({base}, namespace='annotated'):", "__qualname__ = '<locals>.Faulty'", *lines]
    )
    future = "from __future__ import annotations" if postponed else ""
    exec(compile(f"{future}\n{source}", "ops.py", "exec"), {**NAMES, "__name__": __name__})


either_way = pytest.mark.parametrize("postponed", [False, True], ids=["evaluated", "postponed"])


@either_way
@pytest.mark.parametrize(
    ("forward", "method", "said"),
    [
        (UNARY, "cuda(self, x: T) -> tuple[T, T]", "`-> tuple[T, T]`, but forward returns `T`"),
        (UNARY, "cuda(self, x) -> None", "`-> None`, but forward returns `T`"),
        (UNARY, "cuda(self, x: list[T]) -> T", "`x: list[T]`, but forward takes `x: T`"),
        (UNARY, "cuda(self, x, *, out: tuple[T, T]) -> None", "`out: tuple[T, T]`, but forward returns `T`"),
        (UNARY, "@kernel('cpu', numpy=True)\nfast(self, x) -> list[np.ndarray]", "but forward returns `T`"),
        (UNARY, "fake(self, x) -> Box", "Box`, but forward returns `T`"),
        (UNARY, "flops(self, x) -> tuple[int, int]", "it must return a number"),
        (UNARY, "vmap(self, dims, x) -> tuple[T, int]", "no out_dims"),
        (UNARY, "jvp(self, tangents: T) -> T", "Annotate it declop.Tangents"),
        (UNARY, "jvp(self, tangents) -> tuple[T, T]", "the structure of the result, `T`"),
        (UNARY, "backward(self, grad, needs: tuple[bool, ...])", "Annotate it declop.Needs"),
        (UNARY, "backward(self, grad, result: int)", "`result: int`, but forward returns `T`"),
        (UNARY, "backward(self, grad) -> tuple[T, None]", "it must return 1 gradient: (x)"),
        (BINARY, "backward_cuda(self, grad: T) -> tuple[T, T, T]", "it must return 2 gradients: (x, w)"),
        (BINARY, "backward(self, grad: T) -> tuple[T, T, None]", "it must return 2 gradients: (x, w)"),
        (BINARY, "backward(self, grad: T) -> T", "it must return 2 gradients: (x, w)"),
        (BINARY, "backward(self, grad: T) -> tuple[T, float]", "it must return 2 gradients: (x, w)"),
        (BINARY, "backward(self, grad: T, n: T)", "`n: T`, but forward takes `n: int`"),
        (BINARY, "save(self, w: float)", "`w: float`, but forward takes `w: T`"),
        (KEEPS, "cuda(self, x) -> T", "but forward returns `WithResiduals[T, tuple[T, T]]`"),
        (KEEPS, "cuda(self, x) -> WithResiduals[T, T]", "`-> WithResiduals[T, T]`"),
        (KEEPS, "backward(self, grad, residuals: T)", "`residuals: T`"),
        (TWO, "cuda(self, x) -> tuple[T, T, T]", "but forward returns `tuple[T, T]`"),
        (TWO, "backward(self, grad: T) -> T", "`grad: T`, but forward returns `tuple[T, T]`"),
        ("(self, x: Mut[T]) -> None", "backward(self, grad_x: list[T])", "`grad_x: list[T]`"),
        ("(self, x: list[T], w: T) -> T", "backward(self, grad) -> tuple[T, T]", "that argument's structure"),
    ],
)
def test_an_annotation_that_cannot_be_right(forward, method, said, postponed):
    with pytest.warns(DeclopWarning) as caught:
        define(forward, method, postponed)
    [warning] = caught
    assert re.match(r"Faulty\.\w+ \(ops\.py:5\) is annotated", str(warning.message))
    assert said in str(warning.message).replace("Tensor", "T")
    assert (warning.filename, warning.lineno) == ("ops.py", 5)


@either_way
@pytest.mark.parametrize(
    ("forward", "method"),
    [
        (UNARY, "cuda(self, x: Any) -> object"),
        (UNARY, "cuda(self, x: 'Float[T, \"n\"]') -> Optional[T]"),
        (UNARY, "cuda(self, x: 'triton.Unimported') -> 'not an expression'"),
        (UNARY, "cuda(self, x, *, out: T) -> None"),
        (UNARY, "@kernel('cpu', numpy=True)\nfast(self, x: np.ndarray) -> float"),
        (UNARY, "backward(self, grad: Mut[T], needs: Needs, shapes: Shapes) -> tuple[T]"),
        (UNARY, "backward(self, grad: T) -> None"),
        (BINARY, "backward(self, grad, n: float) -> tuple[Optional[T], None]"),
        (BINARY, "backward(self, grad) -> dict[str, T]"),
        (BINARY, "backward(self, grad) -> Pair"),
        (BINARY, "backward(self, grad) -> tuple[T, ...]"),
        (BINARY, "backward(self, grad) -> Sequence[T]"),
        (BINARY, "backward(self, grad) -> Tuple"),
        (KEEPS, "vmap(self, dims: Dims, x: T) -> T"),
        (KEEPS, "cuda(self, x) -> WithResiduals"),
        (KEEPS, "backward(self, grad: T, residuals: Mut[tuple[T, T]], result: T) -> T"),
        (TWO, "cuda(self, x) -> list[T]"),
        (TWO, "cuda(self, x) -> Pair"),
        (INDEXED, "backward(self, grad: T) -> T"),
        (INDEXED, "backward(self, grad: tuple[T, None]) -> T"),
        (INDEXED, "jvp(self, tangents: Tangents) -> T"),
        ("(self, x: T, w: NoGrad[T], y: Opaque[Box]) -> T", "backward(self, grad, y: Box) -> T"),
        ("(self, *x: T) -> T", "backward(self, grad, *x: T) -> list[T]"),
        ("(self, x: Optional[T], w: Box) -> T", "backward(self, grad, x: T) -> tuple[T, dict[str, T]]"),
    ],
)
def test_an_annotation_that_may_be_right(forward, method, postponed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        define(forward, method, postponed)
    assert caught == []


def test_a_method_that_only_raises_may_say_that_it_returns_none():
    define(UNARY, "cuda(self, x) -> None", False, body="raise RuntimeError")
    with pytest.warns(DeclopWarning, match="forward returns `Tensor`"):
        define(UNARY, "cuda(self, x) -> None", False, body="pass")


def test_backward_leaves_out_the_function_of_a_higher_order_op():
    forward = "(self, fn, x: T) -> T"
    define(forward, "backward(self, grad: T, fn: Callable) -> T", False, base="HigherOrderOp")
    with pytest.warns(DeclopWarning, match=r"1 gradient: \(x\)"):
        define(forward, "backward(self, grad) -> tuple[None, T]", False, base="HigherOrderOp")


def test_kernels_that_are_added_assigned_or_inherited():
    class Kernels:
        def cuda(self, x: Tensor) -> list[Tensor]: ...

    with pytest.warns(DeclopWarning, match=r"Double\.cuda") as caught:

        class Double(Kernels, Op):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

    assert len(caught) == 1 and Double.apply(torch.ones(())) == 2

    class Plain(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x

    with pytest.warns(DeclopWarning, match=r"Plain\.added .* 1 gradient"):

        @declop.kernel("cuda", of=Plain, backward=True)
        def added(op: Plain, grad: Tensor) -> tuple[Tensor, Tensor]: ...

    with pytest.warns(DeclopWarning, match=r"Plain\.xpu .* forward returns `Tensor`"):
        Plain.xpu = Kernels.cuda


@given(TYPES)
def test_any_type_agrees_with_itself_and_not_with_a_longer_tuple(kind):
    NAMES["Generated"] = kind.annotation
    forward = "(self, x: T, y: Generated) -> tuple[T, Generated]"
    define(forward, "fake(self, x: T, y: Generated) -> tuple[T, Generated]", False)
    define(forward, "jvp(self, tangents, y: Generated, result: tuple[T, Generated]) -> tuple[T, Generated]", False)
    with pytest.warns(DeclopWarning, match="is annotated `-> tuple"):
        define(forward, "cuda(self, x: T, y: Generated) -> tuple[T, Generated, T]", False)
