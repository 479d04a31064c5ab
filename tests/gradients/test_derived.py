"""Derivatives that come from `forward`, and the error where they cannot."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, func

import declop
from declop import MissingRuleError, Op

from . import uses
from .kinds import KINDS, plain
from .test_matrix import working
from .tools import compiled, eager_and_compiled, gradient, numbers, through_numpy


def by_pointer(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


OPAQUE = {
    "detached": lambda x: through_numpy(lambda x: x**3, x),
    "numpy": lambda x: torch.from_numpy(x.numpy() ** 3),
    "pointer": by_pointer,
    "list": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "out": lambda x: torch.mul(x, 2, out=torch.empty_like(x)),
    "constant": lambda x: x.detach() * 2,
}


def op_of(body):
    class Body(Op):
        def forward(self, x: Tensor) -> Tensor:
            return body(x)

        def fake(self, x):
            return torch.empty_like(x)

    return lambda x: Body.apply(x)


@eager_and_compiled
@pytest.mark.parametrize("body", OPAQUE)
def test_an_opaque_forward_runs_and_its_backward_pass_raises(run, body):
    y = run(op_of(OPAQUE[body]))(numbers())
    assert y.tolist() == OPAQUE[body](numbers(False)).tolist()
    with pytest.raises(MissingRuleError, match=r"Body .* cannot be differentiated(.|\n)*Write a `backward`"):
        y.sum().backward()


@pytest.mark.parametrize("use", [uses.grad, uses.per_sample, uses.jvp, uses.dual_tensors])
@pytest.mark.parametrize("body", OPAQUE)
def test_an_opaque_forward_raises_under_transforms(use, body):
    f = op_of(OPAQUE[body])
    with pytest.raises(MissingRuleError):
        use(lambda x, w: f(x), numbers(False), numbers(False))


def test_a_signature_alone_has_no_derivative():
    class Bare(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        def cpu(self, x):
            return x * 2

    y = Bare.apply(numbers())
    with pytest.raises(MissingRuleError, match="forward has no body"):
        y.sum().backward()


@eager_and_compiled
def test_a_missing_rule_is_harmless_where_no_gradient_reaches_it(run):
    f = op_of(OPAQUE["detached"])
    assert gradient(lambda x: run(lambda x: (2 * x, f(x)))(x)[0], numbers()).tolist() == [2, 2, 2]


@pytest.mark.parametrize("use", [uses.backward, uses.dual_tensors, lambda f, x, w: uses.backward(compiled(f), x, w)])
def test_an_argument_that_only_numpy_sees_raises(use):
    class Half(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return x * through_numpy(lambda w: w**2, w)

        def fake(self, x, w):
            return torch.empty_like(x)

    with pytest.raises(MissingRuleError, match=r"through Tensor.numpy\(\)"):
        use(lambda x, w: Half.apply(w, x), numbers(False), numbers(False))
    assert gradient(lambda x: Half.apply(x, numbers(False)), numbers()).tolist() == [1, 4, 9]


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return through_numpy(lambda x: 3 * x, x)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


PLAIN = {
    "partly detached": lambda x: x * x.detach(),
    "straight through": lambda x: x + (through_numpy(lambda x: x.round(), x) - x).detach(),
    "branch on data": lambda x: x * x if x.sum() > 0 else x,
    "item": lambda x: x * x.max().item(),
    "mask": lambda x: x * x[x > 1].sum(),
    "identity": lambda x: x,
    "function": Triple.apply,
}


@eager_and_compiled
@pytest.mark.filterwarnings("ignore:.*Tensor.item:declop.DeclopWarning")
@pytest.mark.parametrize("body", PLAIN)
def test_a_derived_backward_means_what_the_plain_code_means(run, body):
    assert gradient(run(op_of(PLAIN[body])), numbers()).tolist() == gradient(PLAIN[body], numbers()).tolist()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_result_whose_size_depends_on_data_trains_when_compiled(backend):
    class Large(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x[x > 1] ** 2

        def fake(self, x):
            return x.new_empty(declop.dynamic_size())

    assert gradient(compiled(lambda x: Large.apply(x).sum(), backend=backend), numbers()).tolist() == [0, 4, 6]


def test_a_tangent_is_not_shared_with_an_argument():
    f, tangent = op_of(PLAIN["identity"]), numbers(False)
    assert func.jvp(lambda x: f(x).mul_(2) + x, (numbers(False),), (tangent,))[1].tolist() == [3, 6, 9]
    assert tangent.tolist() == [1, 2, 3]


class Mixed(Op, namespace="gradient_derived"):
    def forward(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (x * w).tanh(), torch.ones_like(x), x.argmax(-1)


STEPS = {
    "grad": lambda f: func.grad(lambda x: f(x).sin().sum()),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f: lambda x: func.vmap(f)(torch.stack([x, 2 * x])).prod(0),
}


@given(st.lists(st.sampled_from(list(STEPS)), max_size=4), st.sampled_from(["mixed", *working("forward over reverse")]))
def test_any_stack_of_transforms(steps, kind):
    def mixed(op):
        return lambda x, w: sum(op(x, w)[:2])

    pair = (mixed(Mixed.apply), mixed(Mixed().forward)) if kind == "mixed" else (KINDS[kind], plain)
    found = []
    for function in pair:
        x = numbers()

        def f(x, function=function):
            return function(x / 3, x.cos())

        for step in steps:
            f = STEPS[step](f)
        found.append((f(x), gradient(f, x)))
    torch.testing.assert_close(*found)


def test_forward_mode_beside_an_inference_tensor():
    with torch.inference_mode():
        w = numbers(False)
    found = uses.dual_tensors(lambda x, w: Mixed.apply(x, w)[0], numbers(False), w)
    torch.testing.assert_close(found, uses.dual_tensors(lambda x, w: (x * w).tanh(), numbers(False), w))
