"""What differs between versions of Python must not change what a class means."""

import functools
import sys

import pytest
import torch
from torch import Tensor

import declop
from declop import Op

LAZY = """
import dataclasses
from typing import TYPE_CHECKING, NamedTuple, TypedDict
import declop

if TYPE_CHECKING:
    from collections.abc import Sequence
    from decimal import Context
    from torch import Tensor
    from declop import Opaque

class Pair(NamedTuple):
    a: Tensor
    b: Tensor

@dataclasses.dataclass
class Shift:
    by: Tensor

class Extra(TypedDict):
    scale: Tensor

class Base(declop.Op):
    sizes: Sequence[int] = (2,)

class Lazy(Base, namespace="lazy"):
    def forward(self, pair: Pair, shift: Shift, extra: Extra, unused: Opaque[Context] | None = None) -> Tensor:
        return (pair.a * pair.b + shift.by) * extra["scale"] * self.sizes[0]

    @declop.kernel("cpu", when=lambda op, pair, shift, extra, unused=None: True)
    def fast(self, pair: Pair, shift: Shift, extra: Extra, unused: Opaque[Context] | None = None) -> Tensor:
        return self.forward(pair, shift, extra)

class Square(declop.Op, namespace="lazy"):
    def forward(self, x: Tensor) -> Tensor:
        return x * x

    def save(self, x: Tensor) -> Tensor:
        return 2 * x

    def backward_cpu(self, grad: Tensor, saved: Tensor) -> Tensor:
        return grad * saved
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_unquoted_names_that_exist_only_for_type_checkers(monkeypatch):
    module = type(sys)("lazy")
    monkeypatch.setitem(sys.modules, "lazy", module)
    exec(LAZY, vars(module))
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    call = lambda x: module.Lazy()(module.Pair(x, x), module.Shift(x), {"scale": x}) + module.Square.apply(x)  # noqa: E731
    for run in (call, torch.compile(call, backend="aot_eager", fullgraph=True)):
        expected = (x * x + x) * x * 2 + x * x
        torch.testing.assert_close(run(x), expected)
        torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x), torch.autograd.grad(expected.sum(), x))
    declop.unregister(module.Lazy)
    declop.unregister(module.Square)


@pytest.mark.parametrize("function", [lambda by, x: x * by, lambda by, self, x: x * by * self.one])
def test_a_partial_as_a_kernel(function):
    class Triple(Op):
        one: int = 1

        def forward(self, x: Tensor) -> Tensor: ...

        cpu = functools.partial(function, 3)

    assert Triple.apply(torch.ones(1)).item() == 3
