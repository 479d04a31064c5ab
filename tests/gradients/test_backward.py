"""A written `backward`: what it gets, what is saved for it, and what it may return."""

import dataclasses
import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from declop import ContractError, DefinitionError, MissingRuleError, Mut, Needs, NoGrad, Op, WithResiduals

from ..support import run_python
from .kinds import KINDS
from .test_matrix import W, X
from .tools import compiled, eager_and_compiled, gradient, numbers, through_numpy


def packed_by(call):
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor.tolist()) or tensor, lambda t: t):
        call()
    return seen


def test_only_what_is_named_is_saved():
    class Base(Op, abstract=True):
        def forward(self, x: Tensor, ws: list[Tensor]) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x + ws[0], -x)

        def save(self, x):
            return {"twice": [2 * x], "count": 3}

    class Nothing(Base):
        def backward(self, grad, needs): ...

    class Argument(Base):
        def backward(self, grad, ws): ...

    class Result(Base):
        def backward(self, grad, result): ...

    class Residuals(Base):
        def backward(self, grad, residuals): ...

    class Saved(Base):
        def backward(self, grad, saved): ...

    x, w = numbers(), 10 * numbers(False)
    expected = {Nothing: [], Argument: [w], Result: [x + w], Residuals: [-x], Saved: [2 * x]}
    for op, tensors in expected.items():
        assert packed_by(lambda op=op: op.apply(x, [w])) == [tensor.tolist() for tensor in tensors]


def test_an_argument_that_is_not_named_may_be_overwritten():
    class Shift(Op):
        def forward(self, x: Tensor, by: Tensor) -> WithResiduals[Tensor, Tensor]:
            return WithResiduals(x * by, by.clone())

        def backward(self, grad, residuals):
            return grad * residuals, None

    def f(x):
        copy = x.clone()
        y = Shift.apply(copy, numbers(False))
        copy.zero_()
        return y.sum()

    assert gradient(f, numbers()).tolist() == torch.func.grad(f)(numbers(False)).tolist() == [1, 2, 3]


def test_overwriting_what_is_named_raises():
    x = numbers().clone()
    y = KINDS["backward"](x, W)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_argument_wins_a_clash_of_names():
    class Clash(Op):
        def forward(self, result: Tensor, needs: float) -> Tensor:
            return result * needs

        def backward(self, grad, result, result_, needs, needs_):
            assert (result_.tolist(), needs_.result) == ((result * needs).tolist(), True)
            return grad * needs

    assert gradient(lambda x: Clash.apply(x, 5.0), numbers()).tolist() == [5, 5, 5]


def test_an_unknown_name_is_refused():
    with pytest.raises(DefinitionError, match=r"names 'wieght'(.|\n)*Did you mean weight"):

        class Typo(Op):
            def forward(self, x: Tensor, weight: Tensor) -> Tensor:
                return x * weight

            def backward(self, grad, wieght): ...


class Named(NamedTuple):
    ws: list
    x: Tensor


def returning(value_of):
    class Returns(Op):
        def forward(self, x: Tensor, scale: float, ws: list[Tensor], mask: NoGrad[Tensor]) -> Tensor:
            return x + ws[0] + ws[1].sum()

        def backward(self, grad):
            return value_of(grad)

    x, w = numbers(), torch.ones(2, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(Returns.apply(x, 1.0, [x.detach(), w], x).sum(), (x, w), materialize_grads=True)


@pytest.mark.parametrize(
    ("value_of", "expected"),
    [
        (lambda g: (g, [None, 2 * g[:2]]), (1, 2)),
        (lambda g: [g, (g, 2 * g[:2])], (1, 2)),
        (lambda g: {"ws": [None, 2 * g[:2]], "x": g}, (1, 2)),
        (lambda g: Named([None, 2 * g[:2]], g), (1, 2)),
        (lambda g: (g.float(), None), (1, 0)),
        (lambda g: (None, None), (0, 0)),
    ],
)
def test_gradients_go_in_order_or_by_name(value_of, expected):
    assert [found.tolist() for found in returning(value_of)] == [[expected[0]] * 3, [expected[1]] * 2]


@pytest.mark.parametrize(
    ("value_of", "message"),
    [
        (lambda g: g, r"must return 2: \(x, ws\)"),
        (lambda g: None, "returned None, but must return 2"),
        (lambda g: (g, None, None, None), "returned 4 gradients"),
        (lambda g: {"x": g}, "left out ws"),
        (lambda g: {"x": g, "ws": None, "mask": g}, "gradient for 'mask'"),
        (lambda g: (g[:2], None), r"shape \(2,\) for x, whose shape is \(3,\)"),
        (lambda g: (g[:, None].expand(3, 2), None), r"shape \(3, 2\) for x"),
        (lambda g: (g, [None, g]), r"for ws\[1\], whose shape is \(2,\)"),
        (lambda g: (g, [g]), "list of length 1 as the gradient of ws"),
        (lambda g: (g, g), "Tensor as the gradient of ws"),
        (lambda g: (1.0, None), "as the gradient of x"),
        (lambda g: (g * 1j, None), "complex gradient for x"),
    ],
)
def test_wrong_gradients_are_refused(value_of, message):
    with pytest.raises(ContractError, match=f"Returns.backward .*{message}"):
        returning(value_of)


@dataclasses.dataclass
class Layer:
    weight: Tensor
    bias: Tensor | None
    scale: float


@eager_and_compiled
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_structured_argument_has_a_structured_gradient(run, has_bias):
    class Affine(Op):
        def forward(self, x: Tensor, layer: Layer) -> dict[str, Tensor]:
            return {"y": x * layer.weight * layer.scale + (0 if layer.bias is None else layer.bias), "unused": -x}

        def backward_cpu(self, grad, x, layer):
            y = grad["y"]
            return y * layer.weight * layer.scale - grad["unused"], Layer(y * x * layer.scale, y, None)

    x, weight, bias = numbers(), numbers(), numbers()
    run(lambda: Affine.apply(x, Layer(weight, bias if has_bias else None, 2.0))["y"])().sum().backward()
    assert x.grad.tolist() == weight.grad.tolist() == [2, 4, 6]
    assert bias.grad.tolist() == [1, 1, 1] if has_bias else bias.grad is None


@eager_and_compiled
def test_no_grad_arguments_and_results_are_constants(run):
    class Partly(Op):
        def forward(self, x: Tensor, scale: NoGrad[Tensor]) -> tuple[Tensor, NoGrad[Tensor], Tensor]:
            return x * scale, x + 1, x.argsort()

    x, scale = numbers(), numbers()
    y, constant, order = run(lambda: Partly.apply(x, scale))()
    y.sum().backward()
    assert (x.grad.tolist(), scale.grad, constant.requires_grad, order.requires_grad) == ([1, 2, 3], None, False, False)


@eager_and_compiled
def test_forward_and_backward_see_the_same_needs(run):
    seen = []

    class Fused(Op):
        def forward(self, x: Tensor, w: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, Tensor | None]:
            return WithResiduals((x * w).sum(), x.clone() if needs.w else None)

        def cpu(self, x, w, *, needs):
            seen.append((needs.x, needs.w))
            return self.forward(x, w, needs=needs)

        def backward_cpu(self, grad, w, residuals, needs):
            seen.append((needs.x, needs.w))
            return grad * w, grad * residuals if needs.w else None

    f = run(lambda x, w: Fused.apply(x, w))
    for flags in [(True, False), (False, True)]:
        tensors = [numbers(flag) for flag in flags]
        f(*tensors).backward()
        assert (tensors[flags.index(True)].grad.tolist(), seen[-2:]) == ([1, 2, 3], [flags] * 2)
    with torch.no_grad():
        f(numbers(), numbers())
    assert seen[-1] == (False, False)


def test_needs_count_every_level():
    class Fused(Op):
        def forward(self, x: Tensor, w: Tensor, *, needs: Needs = Needs()) -> WithResiduals[Tensor, list[Tensor]]:
            return WithResiduals(x * w, [w * needs.x, x * needs.w])

        def backward(self, grad, x, w, residuals):
            return grad * residuals[0], grad * residuals[1]

        def vmap(self, dims, x, w):
            return self(x, w)

    x, w = torch.rand(2, 3), torch.rand(3, requires_grad=True)

    def both(f):
        found, value = torch.func.vmap(torch.func.grad_and_value(lambda x: f(x, w).sum()))(x)
        return found, torch.autograd.grad((found * x).sum() + value.sum(), w)

    torch.testing.assert_close(both(Fused.apply), both(torch.mul))


@pytest.mark.parametrize("name", ["backward", "backward_cpu"])
def test_residuals_can_be_consumed(name):
    seen = []

    def rule(self, grad, residuals: Mut[Tensor]):
        seen.append(residuals)
        return residuals.mul_(grad)

    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        slope = 2 * x
        seen.append(slope)
        return WithResiduals(x * x, slope)

    op = type(Op)("Square", (Op,), {"forward": forward, name: rule, "__qualname__": "<locals>.Square"})
    x = numbers()
    y = 5 * op.apply(x).sum()
    y.backward(retain_graph=True)
    assert (x.grad.tolist(), seen[0].data_ptr()) == ([10, 20, 30], seen[1].data_ptr())
    with pytest.raises(ContractError, match="has overwritten its residuals"):
        y.backward()
    assert torch.func.jacrev(op.apply)(numbers(False)).diag().tolist() == [2, 4, 6]
    assert gradient(compiled(lambda x: 5 * op.apply(x)), x).tolist() == [10, 20, 30]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "no rule"])
@pytest.mark.parametrize("ending", ["backward", "drop", "create_graph"])
def test_saved_tensors_are_freed_by_reference_counting(kind, ending):
    f, watched = KINDS[kind], []

    def pack(tensor):
        copy = tensor.detach().clone()
        watched.append(weakref.ref(copy))
        return copy

    def step():
        x = X.clone().requires_grad_()
        inner = x * 1
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = f(inner, W)
        plain = f(inner, W)
        watched.extend(map(weakref.ref, [inner, plain]))
        if ending != "drop":
            torch.autograd.grad((y + plain).sum(), x, create_graph=ending == "create_graph")
        return y if ending == "backward" else None

    step()
    watched.clear()
    gc.disable()
    try:
        result = step()
        assert len(watched) > 2
        assert [reference() for reference in watched] == [None] * len(watched), result
    finally:
        gc.enable()


@eager_and_compiled
@pytest.mark.parametrize("written", [False, True])
def test_complex_tensors_and_lazy_conjugates(run, written):
    class Product(Op):
        def forward(self, x: Tensor, w: Tensor) -> Tensor:
            return x * x * w

        def cpu(self, x, w):
            return through_numpy(lambda x, w: x * x * w, x, w)

        if written:

            def backward_cpu(self, grad, x, w):
                found = through_numpy(lambda g, x, w: [g * (2 * x * w).conj(), g * (x * x).conj()], grad, x, w)
                return found[0], found[1].real

    def f(x, w):
        return Product.apply(x.conj(), w).conj()

    arguments = torch.randn(3, dtype=torch.complex128, requires_grad=True), numbers()
    g = run(f)
    assert torch.autograd.gradcheck(g, arguments, check_forward_ad=g is f, check_undefined_grad=g is f)
    assert g is not f or torch.autograd.gradgradcheck(f, arguments)


@eager_and_compiled
def test_a_backward_kernel_takes_what_save_returned(run):
    class Keeps(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * x / len(x)

        def save(self, x) -> tuple[Tensor, int]:
            return 2 * x, x.shape[0]

        def backward_cpu(self, grad, saved):
            return through_numpy(lambda grad, slope: grad * slope / saved[1], grad, saved[0])

    f = run(lambda x: Keeps.apply(x))
    for size in (2, 4):
        x = torch.rand(size, requires_grad=True)
        torch.testing.assert_close(gradient(f, x), 2 * x / size)


def test_a_compiled_graph_holds_the_companion_op():
    from torch._dynamo.backends.common import aot_autograd

    targets = []

    def note(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    gradient(compiled(lambda x: KINDS["all opaque"](x, W), backend=aot_autograd(fw_compiler=note)), numbers())
    assert "gradient_kinds.opaque_backward_backward.default" in targets


def test_opaque_code_in_backward_is_compiled_as_one_node_and_refused_by_transforms():
    class Misplaced(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.sum()

        def backward(self, grad, x):
            return through_numpy(lambda grad, x: grad + 0 * x, grad, x)

    assert gradient(Misplaced.apply, numbers()).tolist() == [1, 1, 1]
    assert gradient(compiled(lambda x: 2 * Misplaced.apply(x)), numbers()).tolist() == [2, 2, 2]
    with pytest.raises(MissingRuleError, match="Name it backward_cpu"):
        torch.func.grad(Misplaced.apply)(numbers())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_backward_may_branch_on_data(dynamic):
    class Branches(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x**2 if x.sum() > 0 else -x

        def fake(self, x):
            return torch.empty_like(x)

        def backward(self, grad, x):
            return 2 * x * grad if x.sum() > 0 else -grad

    f = compiled(lambda x: Branches.apply(x.sin()), dynamic=dynamic)
    for x in (torch.ones(3), -torch.ones(3), torch.ones(5)):
        expected = gradient(lambda x: Branches.forward(None, x.sin()), x.requires_grad_())
        torch.testing.assert_close(gradient(f, x), expected)


def test_a_compiled_backward_may_run_autograd_on_a_module_that_it_reaches_by_itself():
    layer = torch.nn.Linear(3, 3)

    class Reentrant(Op):
        def forward(self, x: Tensor, weight: Tensor) -> Tensor:
            return torch.nn.functional.linear(x, weight, layer.bias.detach())

        def backward(self, grad, x, weight):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return torch.autograd.grad(layer(x), (x, weight), grad)

    x = torch.rand(2, 3, requires_grad=True)
    found = torch.autograd.grad(compiled(lambda x: Reentrant.apply(x, layer.weight))(x).sum(), (x, layer.weight))
    torch.testing.assert_close(found, torch.autograd.grad(layer(x).sum(), (x, layer.weight)))


def thread_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), torch._C._len_torch_function_stack()
    return str(keys), modes, torch._C._functorch.get_single_level_autograd_function_allowed()


@pytest.mark.parametrize("place", ["forward", "save", "backward_cpu", "jvp", "vmap"])
def test_an_exception_leaves_the_thread_as_it_was(place):
    def fail(name, value):
        if name == place:
            raise KeyError(name)
        return value

    class Fails(Op):
        def forward(self, x: Tensor) -> Tensor:
            return fail("forward", x * 2)

        def save(self) -> int:
            return fail("save", 2)

        def backward_cpu(self, grad, x, saved):
            return fail("backward_cpu", grad * saved)

        def jvp(self, tangents):
            return fail("jvp", tangents.x * 2)

        def vmap(self, dims, x):
            return fail("vmap", self(x))

    before = thread_state()
    with pytest.raises(KeyError, match=place):
        torch.func.vmap(torch.func.hessian(Fails.apply))(torch.ones(2, 3))
    assert thread_state() == before


def test_an_eager_backward_pass_loads_no_compiler():
    source = """
        import sys, torch
        from tests.gradients.kinds import KINDS

        for name, f in KINDS.items():
            if name != "no rule":
                f(*torch.ones(2, 3, requires_grad=True)).sum().backward()
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """
    run_python(source=source, fresh=True)


def test_a_sparse_gradient_stays_sparse():
    class Rows(Op):
        def forward(self, table: Tensor, rows: Tensor) -> Tensor:
            return table[rows]

        def backward_cpu(self, grad, table, rows):
            return torch.sparse_coo_tensor(rows[None], grad, table.shape, check_invariants=True), None

    found = gradient(lambda table: Rows.apply(table, torch.tensor([1])), numbers())
    assert (found.layout, found.to_dense().tolist()) == (torch.sparse_coo, [0, 1, 0])


@pytest.mark.parametrize("kind", ["reference", "backward", "all opaque", "residuals", "in place", "lists"])
def test_meta_tensors_have_meta_gradients(kind):
    found = gradient(lambda x: KINDS[kind](x, 2 * x), torch.ones(3, device="meta", requires_grad=True))
    assert (found.is_meta, found.shape) == (True, (3,))


class OnlyForGpus(Op, namespace="gradient_backward"):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        return WithResiduals(x**3, x * x)

    def backward_cuda(self, grad, x, residuals):
        return 30 * grad * residuals


@eager_and_compiled
@pytest.mark.parametrize(("device", "scale"), [("cpu", 1), pytest.param("cuda", 10, marks=pytest.mark.cuda)])
def test_a_device_without_a_backward_kernel_uses_forward(run, device, scale):
    found = gradient(run(lambda x: OnlyForGpus.apply(x)), numbers().to(device))
    assert found.tolist() == [3 * scale, 12 * scale, 27 * scale]


def test_only_backward_may_consume_residuals():
    with pytest.raises(DefinitionError, match=r"jvp .* may not overwrite the residuals"):

        class Greedy(OnlyForGpus):
            def jvp(self, tangents, residuals: Mut[Tensor]): ...
