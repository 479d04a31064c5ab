"""`explain` names a loop or a recomputation exactly where a call makes one."""

import collections

import pytest
import torch
from torch import Tensor, func

from declop import Op, WithResiduals, explain

RUNS = collections.Counter()


def square(self, x: Tensor) -> Tensor:
    RUNS["forward"] += 1
    return x * x


def opaque_square(self, x: Tensor) -> Tensor:
    return square(self, torch.from_numpy(x.detach().numpy()))


def gradient(self, grad, x):
    RUNS["backward"] += 1
    return 2 * grad * x


def opaque_gradient(self, grad, x):
    return gradient(self, torch.from_numpy(grad.numpy()), x)


def define(methods, **keywords):
    return type(Op)(
        "Explained", (Op,), {"__qualname__": "<locals>.Explained", "__module__": __name__, **methods}, **keywords
    )


def costs(op, x):
    return explain(op, x).partition("declaration would remove:")[2]


OPS = {
    "derived": ({"forward": square}, {}),
    "run once": ({"forward": square}, {"recompute": False}),
    "written": ({"forward": square, "backward": gradient}, {}),
    "opaque forward": ({"forward": opaque_square, "backward": gradient}, {}),
    "opaque backward": ({"forward": square, "backward": opaque_gradient}, {}),
    "effects": ({"forward": square, "backward": gradient}, {"effects": True}),
    "random": ({"forward": square, "backward": gradient}, {"random": True}),
    "backward kernel": ({"forward": square, "backward_cpu": opaque_gradient}, {}),
    "gufunc": ({"forward": opaque_square, "backward_cpu": opaque_gradient}, {"gufunc": "()->()"}),
    "vmap": ({"forward": opaque_square, "backward": gradient, "vmap": lambda self, dims, x: self(x)}, {}),
}


@pytest.mark.parametrize("name", OPS)
def test_it_says_what_the_call_then_does(name):
    op, x = define(OPS[name][0], **OPS[name][1]), torch.ones(5, requires_grad=True)
    RUNS.clear()
    said = costs(op, x)
    assert not RUNS

    result = op.apply(x)
    RUNS.clear()
    result.sum().backward()
    assert ("recomputation" in said) == (RUNS["forward"] > 0)

    RUNS.clear()
    result = func.vmap(op.apply)(x)
    loops = RUNS["forward"] >= 5
    assert ("under vmap it runs once for each sample" in said) == loops
    result.sum().backward()
    assert ("after vmap, backward runs once" in said) == (RUNS["backward"] >= 5 and not loops)

    if name != "opaque backward":  # torch.func cannot run that at all
        RUNS.clear()
        func.jacrev(op.apply)(x)
        assert ("for per-sample gradients and Jacobians" in said) == (RUNS["backward"] >= 5)
    assert ("gufunc=" in said) == ("a loop" in said)


def test_the_remedy_is_one_that_applies():
    x = torch.ones(5, requires_grad=True)
    assert "Write `backward`, or pass recompute=False." in costs(define({"forward": square}), x)
    op = define({"forward": square, "cpu": opaque_square}, recompute=False)
    assert "runs forward again\n    Write `backward`." in costs(op, x)
    assert costs(op, x.detach()) == ""


@pytest.mark.parametrize("body", [lambda x: x, lambda x: x[1:], lambda x: x.reshape(-1), lambda x: x.float()])
def test_it_names_a_copy(body):
    def forward(self, x: Tensor) -> Tensor:
        return body(x)

    said = costs(define({"forward": forward}), torch.ones(5))
    assert "a copy: result is copied, since it shares memory with an argument\n    Annotate it View[Tensor]." in said


def test_it_quotes_a_failed_attempt():
    class Branches(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x if x > 0 else -x

    assert costs(Branches, torch.ones(())) == ""
    func.vmap(Branches.apply)(torch.ones(5))
    assert "forward could not be batched (vmap: It looks like" in costs(Branches, torch.ones(()))


def test_inside_transforms():
    class Drops(Op):
        def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * x, 2 * x)

        def backward(self, grad, residuals):
            return grad * residuals

        def vmap(self, dims, x):
            return self(x)

    class Noise(Op, random=True, gufunc="()->()"):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(torch.rand_like(x).numpy())

    said = []

    def explaining(op):
        def run(x):
            result = op.apply(x)
            said.append(costs(op, x))
            return result

        return run

    func.vmap(func.grad(explaining(Drops)))(torch.ones(5))
    assert "does not return the residuals" in said.pop()
    for randomness in ("same", "different"):
        func.vmap(explaining(Noise), randomness=randomness)(torch.ones(5))
        assert ("a loop" in said.pop()) == (randomness == "same")
