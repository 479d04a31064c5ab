import pytest
import torch
from torch import Tensor

from declop import Mut, Op

from .support import compiled, exported

LOW = torch.bfloat16


class Product(Op, namespace="stack_autocast"):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


class Written(Product):
    def backward(self, grad, a, b):
        assert grad.dtype is a.dtype is b.dtype and not torch.is_autocast_enabled("cpu")
        return grad @ b.T, a.T @ grad


def cases():
    """Each op, the dtypes that it is given, and the dtype in which it must compute."""
    single = torch.float32
    for base in (Product, Written):
        for policy, given, expected in [
            (None, (single, single), single),
            ("lower", (single, LOW), LOW),
            ("float32", (LOW, LOW), single),
            ("promote", (LOW, single), single),
            (torch.float16, (single, LOW), torch.float16),
        ]:
            name = f"{base.__name__}_{policy}".replace(".", "_")
            yield type(Op)(name, (base,), {"__module__": __name__}, autocast=policy)(), given, expected


CASES = list(cases())
LOWER = CASES[1][0]


def every_op(*tensors):
    with torch.autocast("cpu", LOW):
        return [op(a, b) for (op, _, _), a, b in zip(CASES, tensors[::2], tensors[1::2])]


def under_outer_autocast(function):
    def run(*tensors):
        with torch.autocast("cpu", LOW):
            return function(*tensors)

    return run


def bare(*tensors):
    return [op(a, b) for (op, _, _), a, b in zip(CASES, tensors[::2], tensors[1::2])]


WAYS = {
    "eager": lambda tensors: every_op,
    "compiled": lambda tensors: compiled(every_op),
    "compiled inside autocast": lambda tensors: under_outer_autocast(compiled(bare)),
    "exported": lambda tensors: exported(every_op, *tensors).module(),
    "decomposed": lambda tensors: exported(every_op, *tensors).run_decompositions().module(),
}


@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients_are_those_of_explicit_casts(way):
    tensors = [torch.randn(4, 4).to(dtype).requires_grad_() for _, given, _ in CASES for dtype in given]
    expected = [a.to(dtype) @ b.to(dtype) for (_, _, dtype), a, b in zip(CASES, tensors[::2], tensors[1::2])]
    got = WAYS[way](tensors)(*tensors)
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0)
    grads = [torch.randn_like(tensor) for tensor in expected]
    # A backward graph is plain torch code, which autocast acts on if it did not while the graph was traced.
    with torch.autocast("cpu", LOW, enabled=way != "compiled"):
        found = torch.autograd.grad(got, tensors, grads)
    torch.testing.assert_close(found, torch.autograd.grad(expected, tensors, grads))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_doubles_and_integers_are_left_alone(dtype):
    a = torch.ones(2, 2, dtype=dtype)
    with torch.autocast("cpu", LOW):
        assert LOWER(a, a).dtype is torch.mm(a, a).dtype is dtype


def test_nothing_is_cast_outside_autocast():
    a = torch.ones(2, 2)
    with torch.autocast("cuda", torch.float16, enabled=torch.cuda.is_available()):
        assert LOWER(a, a).dtype is torch.float32


def test_the_policy_holds_under_transforms():
    a, b = torch.randn(3, 4, 4), torch.randn(4, 4)

    def gradients(product):
        with torch.autocast("cpu", LOW):
            batched = torch.vmap(product, (0, None))(a, b)
            return batched, torch.func.grad(lambda b: product(a[0], b).float().sum())(b)

    torch.testing.assert_close(gradients(LOWER), gradients(torch.mm))


def test_lists_are_cast_and_written_arguments_are_not():
    class Accumulate(Op, autocast="lower"):
        def forward(self, total: Mut[Tensor], terms: list[Tensor]) -> None:
            assert total.dtype is torch.float32 and all(term.dtype is LOW for term in terms)
            total.add_(sum(terms))

    total = torch.zeros(2)
    with torch.autocast("cpu", LOW):
        Accumulate.apply(total, [torch.ones(2), torch.ones(2)])
    assert total.tolist() == [2, 2]
