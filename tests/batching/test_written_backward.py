"""`vmap` and then a backward pass, with a written `backward`: one run of each method, and still the op's derivative."""

import collections

import pytest
import torch
from torch import Tensor, func

from declop import ContractError, DeclopWarning, MissingRuleError, Needs, NoGrad, Op, WithResiduals

RUNS = collections.Counter()


@pytest.fixture(autouse=True)
def counting():
    RUNS.clear()


class Off(Op, namespace="batching"):
    """Its derivative is on purpose that of `meant`, so a `forward` that autograd followed would show."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        RUNS["forward"] += 1
        return x * weight

    def backward(self, grad, x, weight):
        RUNS["backward"] += 1
        return grad * x.cos() * weight**2, grad * x.sin() * 2 * weight


def meant(x, weight):
    other = x.sin() * weight**2
    return other + (x * weight - other).detach()


def inputs(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def gradients(function, tensors, order=1):
    """Of the sum of the cubes of the result; then of the squares of those gradients; and so on."""
    loss = function(*tensors).pow(3).sum()
    for remaining in reversed(range(order)):
        found = torch.autograd.grad(loss, tensors, create_graph=remaining > 0)
        loss = sum(grad.pow(2).sum() for grad in found)
    return found


MAPS = {
    "shared weight": (lambda f: func.vmap(f, (0, None)), [(5, 3), (3,)]),
    "both, not in front": (lambda f: func.vmap(f, (1, 0)), [(3, 5), (5, 3)]),
    "nested": (lambda f: func.vmap(func.vmap(f, (0, None)), (None, 0)), [(5, 3), (4, 3)]),
    "nested, with one tensor twice": (lambda f: func.vmap(func.vmap(lambda x: f(x, x))), [(5, 4, 3)]),
}


@pytest.mark.parametrize("how", MAPS)
def test_each_method_runs_once(how):
    mapped, shapes = MAPS[how]
    tensors = inputs(*shapes)
    expected = gradients(mapped(meant), tensors)
    torch.testing.assert_close(gradients(mapped(Off.apply), tensors), expected)
    assert RUNS == {"forward": 1, "backward": 1}
    found = func.grad(lambda *own: mapped(Off.apply)(*own).pow(3).sum(), tuple(range(len(shapes))))(*tensors)
    torch.testing.assert_close(found, expected)
    assert RUNS == {"forward": 2, "backward": 2}


@pytest.mark.parametrize("how", MAPS)
def test_higher_orders_differentiate_the_written_rule(how):
    mapped, shapes = MAPS[how]
    tensors = inputs(*shapes)
    torch.testing.assert_close(gradients(mapped(Off.apply), tensors, 3), gradients(mapped(meant), tensors, 3))
    assert RUNS["forward"] == 1


@pytest.mark.parametrize("how", MAPS)
def test_higher_orders_pass_through_a_saved_result(how):
    class Growth(Op):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return (x.detach() * weight / 4).exp()

        def backward(self, grad, x, weight, result):
            return grad * result * weight / 4, grad * result * x / 4

    def second(function):
        def loss(*own):
            return mapped(function)(*own).sum()

        return gradients(mapped(function), tensors, 2), func.grad(lambda *own: func.grad(loss)(*own).sum())(*tensors)

    mapped, shapes = MAPS[how]
    tensors = inputs(*shapes)
    torch.testing.assert_close(second(Growth.apply), second(lambda x, weight: (x * weight / 4).exp()))


def test_transforms_further_out():
    def second(function):
        def loss(x, weight):
            return func.vmap(function, (0, None))(x, weight).pow(3).sum()

        return func.vmap(func.jacrev(func.grad(loss, 1)), (0, None))(*tensors), func.hessian(loss, 1)(x[0], weight)

    tensors = x, weight = inputs((2, 5, 3), (3,))
    torch.testing.assert_close(second(Off.apply), second(meant))


def test_residuals_needs_and_saved_values():
    class Cube(Op):
        def forward(
            self, x: Tensor, scale: NoGrad[Tensor], *, needs: Needs = Needs()
        ) -> WithResiduals[Tensor, Tensor | None]:
            RUNS["forward"] += 1
            return WithResiduals(x**3 * scale, x**2 if needs.x else None)

        def save(self, scale):
            return {"factor": 3 * scale}

        def backward(self, grad, x, scale, residuals, saved):
            return grad * residuals * saved["factor"]

    class Forgetful(Cube):
        def backward(self, grad, residuals, saved):
            return grad * residuals * saved["factor"]

    x, scale = inputs((5, 3), (3,))

    def found(function, order):
        return gradients(lambda x: func.vmap(function, (0, None))(x, scale), [x], order)

    def plain(x, scale):
        return x**3 * scale

    torch.testing.assert_close(found(Forgetful.apply, 1), found(plain, 1))
    assert RUNS["forward"] == 1
    torch.testing.assert_close(found(Cube.apply, 2), found(plain, 2))
    with pytest.raises(MissingRuleError, match="no higher derivative"):
        found(Forgetful.apply, 2)


def test_a_backward_that_cannot_be_batched_runs_for_each_sample():
    class Clipped(Op, surrogate=True):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        def backward(self, grad, x, weight):
            return (grad * weight, grad * x) if x.sum() > 0 else (None, None)

    x, weight = torch.tensor([[1.0, 2], [-3, -4], [5, 6]], requires_grad=True), torch.ones(2, requires_grad=True)
    func.vmap(Clipped.apply, (0, None))(x, weight).sum().backward()
    assert x.grad.tolist() == [[1, 1], [0, 0], [1, 1]] and weight.grad.tolist() == [6, 8]


def test_a_rule_sees_one_sample():
    class Normalised(Op, surrogate=True):
        def forward(self, x: Tensor) -> Tensor:
            return x

        def backward(self, grad):
            return grad / grad.sum() * len(grad)

    (x,) = inputs((5, 3))
    result = func.vmap(Normalised.apply)(x)
    result.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))
    torch.testing.assert_close(result, 2 * x)


def test_a_failed_attempt_leaves_no_write_behind():
    class Overwrites(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def backward(self, grad):
            return torch.from_numpy(grad.mul_(2).numpy())

    (x,) = inputs((5, 3))
    with pytest.warns(DeclopWarning, match="writes to its gradient"):
        func.vmap(Overwrites.apply)(x).backward(torch.ones_like(x))
    torch.testing.assert_close(x.grad, torch.full_like(x, 2))


def test_the_checks_of_a_call_remain():
    free = torch.nn.Parameter(torch.ones(3))

    class Captures(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * free

        def backward(self, grad):
            return grad * free

    class Overwrites(Op):
        def forward(self, x: Tensor) -> Tensor:
            return 2 * x

        def backward(self, grad):
            return grad.mul_(2)

    class WrongShape(Overwrites):
        def backward(self, grad):
            return grad[:2]

    (x,) = inputs((5, 3))
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        func.vmap(Captures.apply)(x)
    with pytest.warns(DeclopWarning, match="writes to its gradient"):
        func.vmap(Overwrites.apply)(x).backward(torch.ones_like(x))
    with pytest.raises(ContractError, match=r"shape \(2,\) for x, whose shape is \(3,\)"):
        func.vmap(WrongShape.apply)(x).sum().backward()


class Sine(Op, namespace="batching"):
    """`Off` without its counts, which a compiler would guard on."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    def backward(self, grad, x, weight):
        return grad * x.cos() * weight**2, grad * x.sin() * 2 * weight


def test_a_compiled_graph_does_not_grow_with_the_batch():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    sizes = []

    def compiler(graph, examples):
        sizes.append(len(graph.graph.nodes))
        return make_boxed_func(graph)

    tensors = inputs((40, 3), (3,))
    mapped = func.vmap(Sine.apply, (0, None))
    compiled = torch.compile(lambda *own: mapped(*own), backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    torch.testing.assert_close(gradients(compiled, tensors), gradients(meant, tensors))
    assert len(sizes) == 2 and max(sizes) < 40


def test_compiled_autograd_takes_the_node_whole():
    tensors = inputs((5, 3), (3,))
    expected = gradients(meant, tensors)
    loss = func.vmap(Sine.apply, (0, None))(*tensors).pow(3).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(tuple(tensor.grad for tensor in tensors), expected)
