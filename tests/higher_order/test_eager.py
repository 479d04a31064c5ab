import copy
import functools
import types
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import declop
from declop import ArgumentError, ContractError, HigherOrderOp, MissingRuleError, WithResiduals

from .ops import ORACLES, Base, Call, Function, Model, OnCpu, Repeat, Scan, Tripled, assert_trains_alike, pair

pytestmark = pytest.mark.filterwarnings("ignore:Tripled.backward is not the derivative:declop.DeclopWarning")


@pytest.mark.parametrize("name", ORACLES)
def test_gradients_reach_operands_and_closed_over_tensors(name):
    model, reference = pair(name)
    assert_trains_alike(model, reference)
    x = torch.randn(4, 3)
    with torch.no_grad():
        assert_close(model(x), reference(x))
    with torch.inference_mode():
        assert_close(model(x), reference(x))


@pytest.mark.parametrize("name", ORACLES)
def test_only_the_closed_over_tensor_needs_a_gradient(name):
    x, weight = torch.randn(4, 3), torch.randn(3, requires_grad=True)
    grads = [torch.autograd.grad(op(lambda t: (t * weight).sin(), x).sum(), weight) for op in ORACLES[name]]
    assert_close(*grads)


@pytest.mark.parametrize("name", ORACLES)
def test_the_function_closes_over_its_own_operand(name):
    x = torch.randn(4, 3, requires_grad=True)
    grads = [torch.autograd.grad(op(lambda t: t.sin() * x.sum(0), x).sum(), x) for op in ORACLES[name]]
    assert_close(*grads)


@pytest.mark.parametrize("outer", ORACLES)
@pytest.mark.parametrize("inner", ["derived", "kernel"])
def test_nested_ops_lose_no_gradient(outer, inner):
    x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    grads = [
        torch.autograd.grad(first(functools.partial(second, lambda t: (t * weight).sin()), x).sum(), [x, weight])
        for first, second in zip(ORACLES[outer], ORACLES[inner])
    ]
    assert_close(*grads, atol=1e-3, rtol=1e-3)


class Exact(Base):
    def forward(self, fn: Function, x: Tensor) -> Tensor:
        return fn(x)

    def backward(self, grad, fn, x):
        return torch.func.vjp(fn, x)[1](grad)


@pytest.mark.parametrize("op", [Repeat(), OnCpu(), Exact()], ids=repr)
def test_derivatives_match_finite_differences(op):
    def function(x, weight):
        return op(lambda t: (t * weight).sin(), x)

    arguments = [torch.randn(3, dtype=torch.double, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, arguments)


@pytest.mark.parametrize("name", ORACLES)
def test_func_transforms_see_closed_over_tensors(name):
    xs, weights, found = torch.randn(2, 4, 3), torch.randn(2, 3), []
    for op in ORACLES[name]:

        def loss(x, weight, op=op):
            return op(lambda t: (t * weight).sin(), x).sum()

        gradients = torch.func.grad(loss, (0, 1))
        found.append([gradients(xs[0], weights[0]), torch.vmap(gradients)(xs, weights)])
    assert_close(*found)


def test_several_operands_and_results():
    carry, xs = torch.zeros(3), torch.randn(5, 3)
    assert_close(Scan.apply(lambda carry, x: (carry + x, carry + x), carry, xs), (xs.sum(0), xs.cumsum(0)))
    assert_close(Call.apply(torch.addcmul, carry, xs, xs), xs * xs)
    assert_close(Repeat(times=1)(fn=torch.neg, x=xs), -xs)


def test_a_result_is_a_tensor_of_its_own():
    x = torch.zeros(3)
    Repeat.apply(lambda t: t, x).add_(1)
    assert x.tolist() == [0, 0, 0]


def test_the_function_runs_once_where_forward_is_all_there_is():
    norm, x = nn.BatchNorm1d(3), torch.ones(40, 3, requires_grad=True)
    result = Call.apply(lambda t: nn.functional.dropout(t) + 0 * norm(t), x)
    result.sum().backward()
    assert_close(x.grad, result)
    assert norm.num_batches_tracked == 1


def test_a_second_run_never_draws_again():
    x = torch.ones(40, requires_grad=True)
    with pytest.raises(MissingRuleError, match="random=True"):
        OnCpu.apply(nn.functional.dropout, x).sum().backward()

    class Noisy(OnCpu, random=True):
        pass

    result = Noisy.apply(nn.functional.dropout, x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)


@pytest.mark.parametrize("name", ["derived", "kernel"])
def test_a_second_run_reads_variables_as_they_were_at_the_call(name):
    layers, x = [nn.Linear(3, 3), nn.Linear(3, 3)], torch.randn(3, requires_grad=True)
    settings, norm = types.SimpleNamespace(), nn.BatchNorm1d(3)

    def gradients(op):
        y = x[None]
        norm.eval()
        for layer, factor, settings.shift in zip(layers, (2.0, 3.0), torch.eye(3)):
            y = op(lambda t: norm(layer(t) * factor + settings.shift).sin(), y)  # noqa: B023
        norm.train()
        return torch.autograd.grad(y.sum(), [x, *layers[0].parameters(), *layers[1].parameters()])

    assert_close(*map(gradients, ORACLES[name]))
    assert norm.training and settings.shift.tolist() == [0, 1, 0]


def test_a_list_that_grows_beside_a_written_backward_is_an_error():
    class Step(Base):
        def forward(self, fn: Function, x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return torch.func.vjp(fn, x)[1](grad)[0]

    h, weight, times = torch.ones(3), torch.ones(3, requires_grad=True), []
    for step in range(3):
        times.append(step)
        h = Step.apply(lambda t: (t * weight + times[-1]).sin(), h)
    with pytest.raises(MissingRuleError, match="reads state that has changed"):
        h.sum().backward()


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("plain_first", [False, True])
def test_a_cached_parametrization(name, plain_first):
    layer = parametrizations.weight_norm(nn.Linear(3, 3))

    def gradients(call):
        with parametrize.cached():
            h = torch.ones(4, 3)
            h = layer(call(layer, layer(h) if plain_first else h))
        return torch.autograd.grad(h.sin().sum(), list(layer.parameters()))

    assert_close(*map(gradients, ORACLES[name]))


def test_a_buffer_that_a_written_backward_updates_again():
    class Fresh(Base):
        def forward(self, fn: Function, x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return torch.autograd.functional.vjp(fn, x, grad)[1]

    layer = parametrizations.spectral_norm(nn.Linear(3, 3))
    Fresh.apply(layer.eval(), torch.ones(3, requires_grad=True)).sum().backward()
    with pytest.warns(declop.DeclopWarning, match=r"calls fn again .* updates a buffer of shape \(3,\) a second time"):
        Fresh.apply(layer.train(), torch.ones(3, requires_grad=True)).sum().backward()


def test_a_fixed_point_ignores_its_initial_guess_without_a_warning():
    class FixedPoint(Base):
        def forward(self, fn: Function, z: Tensor) -> Tensor:
            while ((new := fn(z)) - z).abs().max() > 1e-9:
                z = new
            return new

        def backward(self, grad):
            return None

    x, guess = (torch.tensor([0.1, 1.0], dtype=torch.float64, requires_grad=True) for _ in range(2))
    z = FixedPoint.apply(lambda z: 0.3 * z.sin() + x, guess)
    z.sum().backward()
    assert_close(x.grad, 1 / (1 - 0.3 * z.cos()))


def test_forward_over_reverse_through_a_closed_over_input():
    inputs = [torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    function = lambda x, w: OnCpu.apply(lambda z: (z * w).sin(), x)  # noqa: E731
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_a_parameter_that_changed_inside_a_list_is_an_error():
    x, layers = torch.randn(3), [None]
    for layers[0] in (nn.Linear(3, 3), nn.Linear(3, 3)):
        x = OnCpu.apply(lambda t: layers[0](t), x)
    with pytest.raises(MissingRuleError, match="variable that has changed"):
        x.sum().backward()


def test_a_constant_that_was_overwritten_is_an_error_unless_the_function_does_that():
    x, constant, norm = torch.randn(4, 3, requires_grad=True), torch.ones(3), nn.BatchNorm1d(3)

    class Fresh(OnCpu):
        """An op warns only once."""

    with pytest.warns(declop.DeclopWarning, match=r"a second time.\nChange it outside of the op.* in eval mode.$"):
        grads = [
            torch.autograd.grad(op(norm, op(norm, x).cos()).sin().sum(), x) for op in (Fresh(), ORACLES["kernel"][1])
        ]
    assert_close(*grads, atol=1e-3, rtol=1e-3)
    y = OnCpu.apply(lambda t: t * constant, x)
    constant.mul_(5)
    with pytest.raises(MissingRuleError, match="overwritten before the backward pass"):
        y.sum().backward()


def test_a_gradient_that_cannot_be_derived_is_an_error():
    class Opaque(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return torch.from_numpy(fn(x).detach().numpy())

    class Straight(Base, surrogate=True):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x).round()

        def backward(self, grad):
            return grad

    x, weight = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with pytest.raises(MissingRuleError, match="Write a `backward`"):
        Opaque.apply(weight.mul, x.detach()).sum().backward()
    with pytest.raises(MissingRuleError, match="no gradient for the tensors that fn closes over"):
        Straight.apply(weight.mul, x).sum().backward()
    assert_close(torch.autograd.grad(Straight.apply(weight.detach().mul, x).sum(), x)[0], torch.ones(3))


def test_residuals_needs_and_backward_kernels():
    class Gate(Base):
        def forward(self, fn, x: Tensor, gate: Tensor) -> WithResiduals[Tensor, Tensor]:
            inner = fn(gate.detach())
            return WithResiduals(x * inner, inner)

        def backward_cpu(self, grad, residuals, needs):
            assert needs.x and not needs.gate
            return {"x": torch.from_numpy(grad.numpy() * residuals.numpy())}

    x, gate, weight = torch.randn(3, requires_grad=True), torch.randn(3), torch.randn(3, requires_grad=True)
    grads = torch.autograd.grad(Gate.apply(weight.mul, x, gate).sum(), [x, weight])
    assert_close(grads, (weight * gate, x * gate))


def test_backward_gives_no_gradient_for_the_function():
    class Extra(Base):
        def forward(self, fn, x: Tensor, y: Tensor) -> Tensor:
            return fn(x, y)

        def backward(self, grad):
            return None, grad, grad

    x = torch.randn(3, requires_grad=True)
    with pytest.raises(ContractError, match=r"returned 3 gradients, but must return 2: \(x, y\)"):
        Extra.apply(torch.add, x, x).sum().backward()


def test_written_jvp_and_vmap_refuse_what_they_cannot_see():
    class Linear(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def jvp(self, tangents, fn):
            return 2 * fn(tangents.x)

        def vmap(self, dims, fn, x):
            return 2 * fn(x)

    x, weight = torch.randn(2, 3), torch.randn(3)
    assert_close(torch.func.jvp(lambda t: Linear.apply(weight.mul, t), (x,), (x,))[1], 2 * weight * x)
    assert_close(torch.vmap(lambda t: Linear.apply(weight.mul, t))(x), 2 * weight * x)
    with pytest.raises(MissingRuleError, match="closes over a batched tensor"):
        torch.vmap(lambda t: Linear.apply(t.mul, t))(x)
    with forward_ad.dual_level(), pytest.raises(MissingRuleError, match="closes over a tensor with a tangent"):
        Linear.apply(forward_ad.make_dual(weight, weight.clone()).mul, x)


def test_a_tangent_reaches_a_closed_over_tensor_that_only_an_inner_grad_uses():
    def tangent(call):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(weight, weight.cos())
            return forward_ad.unpack_dual(call(torch.func.grad(lambda z: (z.sin() * dual).sum()), x)).tangent

    class Written(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        def backward(self, grad, fn, x):
            return torch.func.vjp(fn, x)[1](grad)[0]

    x, weight = torch.randn(3), torch.randn(3)
    for op in (Written, Call, OnCpu):
        assert_close(tangent(op.apply), x.cos() * weight.cos())


@pytest.mark.parametrize("rule", ["backward", "backward_cpu"])
def test_an_unused_result_gives_a_closed_over_tensor_no_nan(rule):
    class Both(Base, abstract=True):
        def forward(self, fn, x: Tensor) -> tuple[Tensor, Tensor]:
            return fn(x)

    body = {rule: lambda self, grad: 2 * grad[0], "__qualname__": "<locals>.Written"}
    x, weight = torch.ones(2), torch.zeros(2, requires_grad=True)
    used, _ = type(Both)("Written", (Both,), body).apply(lambda t: (2 * t + 3 * weight, weight.sqrt()), x)
    assert torch.autograd.grad(used.sum(), weight)[0].tolist() == [3, 3]


def test_a_kernel_for_a_mode():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    class Counted(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

        @declop.kernel(Counting)
        def counting(self, fn, x, mode):
            mode.calls += 1
            return -fn(x)

    x = torch.randn(3)
    with Counting() as mode:
        assert_close(Counted.apply(torch.sin, x), -x.sin())
        assert_close(Repeat.apply(torch.sin, x), x.sin().sin())
    assert mode.calls == 1
    assert_close(Counted.apply(torch.sin, x), x.sin())


def test_kernels_can_be_forced_and_added():
    class Later(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(x)

    x = torch.zeros(1)
    with declop.use(OnCpu, "forward"):
        assert OnCpu.apply(torch.cos, x) == 1
    assert Later.apply(torch.cos, x) == 1
    declop.kernel("cpu", of=Later)(lambda op, fn, x: fn(x) + 1)
    assert Later.apply(torch.cos, x) == 2


def test_meta_tensors():
    assert Tripled.apply(lambda t: t.sum(0), torch.empty(4, 3, device="meta")).shape == (3,)


def test_wrong_arguments():
    with pytest.raises(ArgumentError, match="Repeat: fn must be a function, but is a Tensor"):
        Repeat.apply(torch.ones(1), torch.ones(1))
    with pytest.raises(ArgumentError, match="x must be a Tensor"):
        Repeat.apply(torch.sin, 1)
    with pytest.raises(ContractError, match="did not return what"):
        Call.apply(lambda: "text")


@pytest.mark.parametrize("op", [OnCpu(), Exact()], ids=repr)
def test_parameters_that_were_swapped_back_get_their_gradients(op):
    model, x = Model(op), torch.randn(4, 3)
    moved = copy.deepcopy(model)
    parameters = {name: parameter.detach().add_(1) for name, parameter in moved.named_parameters()}
    found = torch.func.grad(lambda values: torch.func.functional_call(model, values, x).sum())(parameters)
    assert_close(tuple(found.values()), torch.autograd.grad(moved(x).sum(), list(moved.parameters())))


@pytest.mark.parametrize("op", [OnCpu(), Exact()], ids=repr)
def test_the_operand_of_an_inner_op_is_closed_over_by_the_outer_function(op):
    def product(call, a, b, c):
        return call(lambda t: call(lambda u: (u * t * c).sin(), b), a).sum()

    a, b, c = (torch.randn(3, requires_grad=True) for _ in range(3))
    for inputs in ((a, b, c), (a, a, a), (a, b, b)):
        expected = torch.autograd.grad(product(lambda fn, x: fn(x), *inputs), inputs)
        assert_close(torch.autograd.grad(product(op, *inputs), inputs), expected)
    assert_close(*(torch.func.grad(lambda x, f=f: product(f, x, x, x))(a) for f in (op, lambda fn, x: fn(x))))


@pytest.mark.parametrize("name", ORACLES)
def test_the_function_has_a_transform_inside(name):
    x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    function = torch.vmap(lambda row: (row * weight).sin())
    assert_close(*(torch.autograd.grad(op(function, x).sum(), [x, weight]) for op in ORACLES[name]))


def test_an_op_hands_its_function_to_another():
    class Outer(Base):
        def forward(self, fn, x: Tensor) -> Tensor:
            return Exact.apply(fn, Repeat.apply(fn, x))

        def cpu(self, fn, x):
            return fn(fn(fn(x)))

    def function(x, weight):
        return Outer.apply(lambda t: (t * weight).sin(), x)

    assert torch.autograd.gradcheck(function, [torch.randn(3, dtype=torch.double, requires_grad=True) for _ in "xw"])


@pytest.mark.parametrize("name", ORACLES)
def test_inside_a_checkpoint(name):
    model, reference = pair(name)
    model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)
    assert_trains_alike(model, reference)


def test_the_profiler_shows_the_op():
    with torch.profiler.profile() as profile:
        Repeat.apply(torch.sin, torch.ones(1))
    assert "higher::repeat" in {event.name for event in profile.events()}


@pytest.mark.parametrize("wrap", [lambda grads: grads, lambda grads: (grads,), lambda grads: {"xs": grads}])
def test_backward_returns_the_gradients_of_a_list_as_it_does_in_an_op(wrap):
    class Total(declop.HigherOrderOp):
        def forward(self, fn, xs: list[Tensor]) -> Tensor:
            return fn(xs[0]) + fn(xs[1])

        def backward(self, grad, fn, xs):
            return wrap([torch.func.vjp(fn, x)[1](grad)[0] for x in xs])

    xs = [torch.randn(3, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(torch.autograd.grad(Total.apply(torch.sin, xs).sum(), xs), [x.cos() for x in xs])


def test_a_kernel_under_functionalize_in_a_selective_checkpoint():
    class Call(HigherOrderOp):
        def forward(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return fn(x)

        def cpu(self, fn, x):
            return fn(x)

    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    region = torch.func.functionalize(lambda x, y: Call.apply(lambda t: t.sin() * y, x))
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])  # noqa: E731
    result = checkpoint(region, x, y, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, y)), (x.cos() * y, x.sin()))


@pytest.mark.parametrize("name", ORACLES)
def test_a_checkpoint_that_is_recomputed_under_vmap(name):
    x, weight, found = torch.randn(4, 3), torch.randn(3, requires_grad=True), []
    for op in ORACLES[name]:
        result = checkpoint(op, lambda t: (t * weight).sin(), x.requires_grad_(), use_reentrant=False).sum()
        found.append(torch.vmap(functools.partial(torch.autograd.grad, result, (x, weight)))(torch.tensor([1.0, -2.0])))
    assert_close(*found)


def test_a_residual_that_is_saved_through_a_hook_does_not_share_the_memory_of_an_argument():
    class Square(HigherOrderOp):
        def forward(self, fn: Function, x: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(fn(x) ** 2, x)

        def backward(self, grad, residuals):
            return 2 * grad * residuals

    x = torch.randn(3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        result = Square.apply(torch.clone, argument := x.clone())
    argument.mul_(5)
    assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * x)
