"""jaxtyping's annotations as the fake of an opaque kernel."""
# ruff: noqa: F722, F821 (shapes are strings)

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend

import declop
from declop import ContractError, MissingRuleError, Op, WithResiduals

from .kinds import assert_same, compiled, define, t

jaxtyping = pytest.importorskip("jaxtyping")
Bool, Float, Float32, Int, Shaped = (getattr(jaxtyping, name) for name in ("Bool", "Float", "Float32", "Int", "Shaped"))


def faked(first, second, result, shapes, kinds=(Float, Float, Float), dtypes=(torch.half, torch.half)):
    def forward(self, a, b, n, size):
        raise NotImplementedError

    a, b, returned = (kind[Tensor, text] for kind, text in zip(kinds, (first, second, result)))
    annotations = {"a": a, "b": b, "n": int, "size": tuple[int, ...], "return": returned}
    op = define("f", forward, "shapes", annotations, k=7, __annotations__={"k": int})
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(shapes, dtypes)]
    return op.apply(*tensors, 11, (2, 9))


@pytest.mark.parametrize(
    ("first", "second", "result", "shapes", "expected"),
    [
        ("m d", "d p", "m p", [(2, 3), (3, 4)], (2, 4)),
        ("*batch d", "d p", "*batch p 1", [(5, 2, 3), (3, 4)], (5, 2, 4, 1)),
        ("h *rest w", "_", "w *rest", [(5, 2), (3,)], (2,)),
        ("... d", "_ p", "... p", [(5, 2, 3), (3, 4)], (5, 2, 4)),
        ("m d", "p", "m+p d//2 2*(d-1) min(m,p) (d+1)/2", [(2, 7), (4,)], (6, 3, 12, 2, 4)),
        ("m 2*d", "k*e+1", "d e", [(2, 8), (22,)], (4, 3)),
        ("m", "p", "n k k*n *size", [(2,), (4,)], (11, 7, 77, 2, 9)),
        ("m", "p", "{n} {self.k}+m {size[1]} {b.shape[0]}", [(2,), (4,)], (11, 9, 9, 4)),
        ("#m", "#m", "m", [(1,), (4,)], (4,)),
        ("*#s", "*#s", "*s", [(3, 1), (4,)], (3, 4)),
        ("rows=m 3", "", "m", [(2, 3), ()], (2,)),
        ("a b", "", "", [(2, 3), ()], ()),
    ],
)
def test_dimensions(first, second, result, shapes, expected):
    assert faked(first, second, result, shapes).shape == expected


@pytest.mark.parametrize(
    ("kinds", "dtypes", "expected"),
    [
        ((Int, Float, Float), (torch.int32, torch.bfloat16), torch.bfloat16),
        ((Float, Int, Int), (torch.half, torch.int32), torch.int32),
        ((Float, Float, Int), (torch.half, torch.half), torch.int64),
        ((Float, Float, Float32), (torch.half, torch.half), torch.float32),
        ((Float, Float, Bool), (torch.half, torch.half), torch.bool),
        ((Float32, Shaped, Shaped), (torch.float32, torch.int8), torch.int8),
    ],
)
def test_dtypes(kinds, dtypes, expected):
    assert faked("m", "m", "m", [(2,), (2,)], kinds, dtypes).dtype == expected


@pytest.mark.parametrize(
    ("result", "shape", "message"),
    [("m nnz", (2,), 'gives the size of "nnz"'), ("*rest", (2,), '"rest"'), ("m", (2, 2), "a has 2 dimensions")],
)
def test_what_the_annotations_leave_open_is_named(result, shape, message):
    with pytest.raises(MissingRuleError, match=message):
        faked("m", "", result, [shape, ()])


def test_forward_fills_in_what_they_leave_open():
    class Widen(Op, namespace="shapes"):
        def forward(self, x: Float[Tensor, "m"], w: Float[Tensor, "m"]) -> Float[Tensor, "more"]:
            return torch.cat([x, w])

    result = Widen.apply(torch.empty(2, device="meta"), torch.empty(2, device="meta", dtype=torch.float64))
    assert (result.shape, result.dtype) == ((4,), torch.float64)


def test_an_opaque_kernel_compiles_once_for_all_sizes():
    class Gate(Op, namespace="shapes"):
        def forward(self, x: Float[Tensor, "*b 2*d"]) -> WithResiduals[Float[Tensor, "*b d"], Bool[Tensor, "*b"]]:
            array, half = x.numpy(), x.shape[-1] // 2
            product = (array[..., :half] * array[..., half:]).copy(order="F")
            return WithResiduals(torch.from_numpy(product), torch.from_numpy(array[..., 0] > 0))

    assert declop.info(Gate).schema == "shapes::gate(Tensor x) -> (Tensor, Tensor)"
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: Gate.apply(x).view(-1), counter, dynamic=True)
    for x in (t(3, 8), t(5, 12)):
        assert_same(fast(x), torch.mul(*x.chunk(2, -1)).view(-1))
    assert counter.frame_count == 1


def test_a_kernel_that_belies_its_annotations_is_caught():
    class Sum(Op, namespace="shapes"):
        def forward(self, x: Float[Tensor, "m d"]) -> Float[Tensor, "m"]:
            return torch.from_numpy(x.numpy().sum(-1, dtype="float32"))

    with pytest.raises(ContractError, match=r"(?s)annotations: torch.float64\[2\].*kernel: torch.float32\[2\]"):
        compiled(Sum.apply)(t(2, 3))
