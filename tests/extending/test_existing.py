import enum
import warnings

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

import declop
from declop import DefinitionError, MissingRuleError, Mut, Op, kernel

from .support import Watching, compiled, gradient, ran


def opaque(function):
    """As a kernel in C++ is: neither autograd nor a tracer can follow it."""
    return lambda x: torch.tensor(function(x.detach().numpy())).contiguous()


@pytest.fixture
def triple(lib):
    """An op with a CPU kernel and nothing else."""
    lib.define("triple(Tensor x) -> Tensor")
    lib.impl("triple", opaque(lambda x: x * 3), "CPU")
    return f"{lib.ns}::triple"


def state(qualname):
    entry = torch._library.simple_registry.singleton.find(qualname)
    fakes, rules = list(entry.fake_impl.kernels), entry.torch_dispatch_rules
    return torch._C._dispatch_dump(qualname), fakes, set(vars(rules)), list(declop._torch.library.find(qualname).tags)


def test_a_signature_alone_changes_nothing(triple):
    before = state(triple)

    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor: ...

    assert state(triple)[:2] == before[:2]
    assert ran(Triple, torch.ones(1)) == 3
    assert declop.lookup(triple) is Triple
    with pytest.raises(declop.ArgumentError, match="x must be a Tensor"):
        Triple.apply("x")


def test_forward_supplies_only_what_the_op_lacks(triple):
    calls = []

    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor:
            calls.append(x.layout)
            return x * 3

    x, overload = torch.randn(2, dtype=torch.float64, requires_grad=True), declop.info(Triple).overload
    assert ran(Triple, torch.ones(1)) == 3 and calls == []
    assert torch.autograd.gradcheck(overload, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(overload, x)
    assert torch.equal(torch.func.jacrev(Triple.apply)(x), 3 * torch.eye(2).double())
    assert overload(torch.ones(1).to_sparse()).to_dense() == 3
    torch.library.opcheck(overload, (x,))


def test_unregister_gives_the_op_back_as_it_was(triple):
    before = state(triple)

    class Triple(Op, existing=triple, override=True, random=True):
        def forward(self, x: Tensor) -> Tensor:
            return x * 3

        def cpu(self, x):
            return x * 4

        def backward_cpu(self, grad):
            return grad * 5

    overload = declop.info(Triple).overload
    assert (overload(torch.ones(1)), gradient(compiled(overload))) == (4, 5)
    declop.unregister(Triple)
    assert (state(triple), overload(torch.ones(1))) == (before, 3)


def test_a_fake_and_a_backward_make_the_op_compile(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        def fake(self, x):
            return x.new_empty(x.shape)

        def backward(self, grad):
            return grad * 3

    assert gradient(compiled(declop.info(Triple).overload)) == gradient(compiled(Triple.apply)) == 3
    assert torch.func.grad(lambda x: Triple.apply(x).sum())(torch.ones(1)) == 3


def test_with_no_way_to_differentiate_backward_raises(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor: ...

        def fake(self, x):
            return x.new_empty(x.shape)

    with pytest.raises(MissingRuleError, match="backward"):
        gradient(Triple.apply)


def test_the_ops_own_kernel_keeps_to_the_strides_of_a_derived_fake(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor:
            return x * 3

    x = torch.randn(2, 3).t()
    assert Triple.apply(x).is_contiguous() and Triple.apply(x.to("meta")).is_meta
    with torch._subclasses.FakeTensorMode() as mode:
        traced = Triple.apply(mode.from_tensor(x))
    assert Triple.apply(x).stride() == traced.stride() == (1, 3)
    assert torch.equal(Triple.apply(x), x * 3)


def test_use_runs_the_reference(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor:
            return x * 4

    with declop.use(Triple, "forward"):
        assert ran(Triple, torch.ones(1)) == 4
    assert ran(Triple, torch.ones(1)) == 3


def test_a_method_for_a_key_that_has_a_kernel_needs_override(triple):
    before = state(triple)
    with pytest.raises(DefinitionError, match=r"(?s)already has a kernel for CPU.*again: +cpu \(.*override=True"):

        class Triple(Op, existing=triple):
            def forward(self, x: Tensor) -> Tensor: ...
            def cpu(self, x): ...

    assert state(triple) == before


def test_an_override_that_declines_leaves_the_call_to_the_op(triple):
    with warnings.catch_warnings():
        warnings.simplefilter("error")

        class Triple(Op, existing=triple, override=True):
            def forward(self, x: Tensor) -> Tensor:
                return x * 5

            @kernel("cpu", when=lambda op, x: x.numel() == 1)
            def single(self, x):
                return x * 4

    assert (ran(Triple, torch.ones(1)), ran(Triple, torch.ones(2))) == (4, 3)
    assert "runs its CPU kernel" in declop.explain(Triple, torch.ones(2))


def test_plugins_obey_the_same_rule(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor: ...

    with pytest.raises(DefinitionError, match="already has a kernel for CPU"):
        kernel("cpu", of=Triple)(lambda op, x: x)
    sparse = kernel("sparse_cpu", of=Triple)(lambda op, x: x * 3)
    assert Triple.apply(torch.ones(1).to_sparse()).to_dense() == 3
    declop.unregister(sparse)
    with pytest.raises(NotImplementedError):
        Triple.apply(torch.ones(1).to_sparse())


def test_a_failed_redefinition_leaves_the_earlier_class_attached(triple):
    def define(**methods):
        def forward(self, x: Tensor) -> Tensor: ...

        body = {"forward": forward, "__module__": __name__, **methods}
        return type(Op)("Triple", (Op,), body, existing=triple)

    define(backward=lambda self, grad: grad * 3)
    first = define(backward=lambda self, grad: grad * 4)
    with pytest.raises(DefinitionError, match="already has a kernel"):
        define(cpu=lambda self, x: x)
    assert gradient(first.apply) == 4


def test_an_op_has_one_class(triple):
    class First(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor: ...

    with pytest.raises(DefinitionError, match=r"(?s)has a class already.*First.*Second.*of="):

        class Second(Op, existing=triple):
            def forward(self, x: Tensor) -> Tensor: ...


def test_a_forward_that_calls_the_op_is_an_error_and_no_endless_loop(triple):
    class Triple(Op, existing=triple):
        def forward(self, x: Tensor) -> Tensor:
            return Triple.apply(x)

    assert Triple.apply(torch.ones(1)) == 3
    with pytest.raises(MissingRuleError, match="calls the op itself"):
        gradient(Triple.apply)
    with pytest.raises(MissingRuleError, match="calls the op itself"):
        Triple.apply(torch.ones(1, device="meta"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("aten::adm", "Did you mean aten::"), ("aten::add", "overloads: .*aten::add.Tensor"), ("relu", "namespace::name")],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(DefinitionError, match=message):

        class Wrong(Op, existing=name):
            def forward(self, x: Tensor) -> Tensor: ...


def test_a_subclass_inherits_the_ops_own_kernels_and_rules(lib):
    lib.define("times(Tensor x, int by) -> Tensor")
    lib.impl("times", lambda x, by: opaque(lambda x: x * by)(x), "CPU")
    torch.library.register_fake(f"{lib.ns}::times", lambda x, by: x.new_empty(x.shape), lib=lib)
    torch.library.register_autograd(f"{lib.ns}::times", lambda ctx, grad: (grad * 7, None), lib=lib)

    class Times(Op, existing=f"{lib.ns}::times"):
        by: int

        def forward(self, x: Tensor) -> Tensor: ...

    class Double(Times):
        by: int = 2

    class Other(Double):
        def forward(self, x: Tensor) -> Tensor:
            return x * 5

    x = torch.ones(1)
    assert (ran(Double, x), gradient(Double.apply), gradient(compiled(Double.apply)), ran(Other, x)) == (2, 7, 7, 5)
    assert gradient(torch.vmap(Double.apply)) == 7
    assert "runs existing at" in declop.explain(Double, x)


class TestDifferentiableOp:
    @pytest.fixture
    def name(self, lib):
        """Its backward is on purpose not its derivative, so that a test can tell whose rule ran."""
        op = torch.library.custom_op(
            f"{lib.ns}::own",
            opaque(lambda x: x * 3),
            mutates_args=(),
            schema="(Tensor x) -> Tensor",
            device_types="cpu",
        )
        op.register_autograd(lambda ctx, grad: grad * 7)
        op.register_fake(lambda x: x.new_empty(x.shape))
        return f"{lib.ns}::own"

    def test_it_keeps_its_rules(self, name):
        class Own(Op, existing=name):
            def forward(self, x: Tensor) -> Tensor:
                return x * 3

        for call in (Own.apply, compiled(Own.apply), torch.vmap(Own.apply)):
            assert gradient(call) == 7

    @pytest.mark.parametrize("method", ["backward", "backward_cpu", "jvp", "fake"])
    def test_a_rule_that_it_has_needs_override(self, name, method):
        def forward(self, x: Tensor) -> Tensor: ...

        rule = (lambda self, x: x) if method == "fake" else (lambda self, first: first)
        with pytest.raises(DefinitionError, match="override=True"):
            type(Op)("Own", (Op,), {"forward": forward, method: rule}, existing=name)

    def test_override_replaces_only_what_is_written(self, name):
        class Own(Op, existing=name, override=True):
            def forward(self, x: Tensor) -> Tensor: ...

            def jvp(self, tangents):
                return tangents.x * 9

            def backward_cuda(self, grad): ...

        x = torch.ones(1)
        assert (gradient(Own.apply), torch.func.jvp(Own.apply, (x,), (x,))[1]) == (7, 9)

        def slope(scale):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(Own.apply(forward_ad.make_dual(x, x))).tangent.sum() * scale

        assert torch.func.grad(slope)(torch.ones(())) == 9

    def test_override_replaces_backward(self, name):
        class Own(Op, existing=name, override=True):
            def forward(self, x: Tensor) -> Tensor: ...

            def backward(self, grad):
                return grad * 8

        assert gradient(Own.apply) == torch.func.grad(lambda x: Own.apply(x).sum())(torch.ones(1)) == 8


def test_what_custom_op_was_not_given_counts_as_lacking(lib):
    @torch.library.custom_op(f"{lib.ns}::bare", mutates_args=())
    def bare(x: Tensor, by: int = 2) -> Tensor:
        return torch.from_numpy(x.detach().numpy() * by)

    class Bare(Op, existing=f"{lib.ns}::bare"):
        by: int = 2

        def forward(self, x: Tensor) -> Tensor:
            return x * self.by

    assert gradient(compiled(lambda x: bare(x, 5))) == gradient(Bare(by=5)) == 5
    assert torch.func.grad(lambda x: bare(x).sum())(torch.ones(1)) == 2


def test_kernels_from_python_survive_an_override_under_modes_and_tracers(lib):
    """There torch looks a Python kernel up by its op and key."""
    name, x = f"{lib.ns}::layered", torch.ones(1)

    class Seven(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                return overload(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 7

    lib.define("layered(Tensor x) -> Tensor")
    lib.impl("layered", lambda x: x * 3, "CPU")
    lib.impl("layered", lambda x: torch.empty_like(x), "Meta")
    lib.impl("layered", Seven.apply, "AutogradCPU")
    overload = getattr(torch.ops, lib.ns).layered.default

    def observed():
        torch.compiler.reset()
        with Watching():
            watched = gradient(overload)
        return compiled(overload)(x), watched, gradient(compiled(overload))

    class Layered(Op, existing=name, override=True):
        def forward(self, x: Tensor) -> Tensor: ...

        def cpu(self, x):
            return x * 4

        def fake(self, x):
            return torch.empty_like(x)

        def jvp(self, tangents):
            return tangents.x * 4

    assert observed() == (4, 7, 7)
    declop.unregister(Layered)
    assert observed() == (3, 7, 7)


def test_a_custom_op_loses_the_classs_rules_under_modes_too(lib):
    @torch.library.custom_op(f"{lib.ns}::lent", mutates_args=())
    def lent(x: Tensor) -> Tensor:
        return x * 2

    class Lent(Op, existing=f"{lib.ns}::lent"):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

    with Watching():
        assert gradient(lent).item() == 2
    declop.unregister(Lent)
    with Watching(), pytest.raises(RuntimeError, match="no autograd formula"):
        gradient(lent)


class TestComposite:
    @pytest.fixture
    def name(self, lib):
        lib.define("cube(Tensor x) -> Tensor")
        lib.impl("cube", lambda x: x**3, "CompositeImplicitAutograd")
        return f"{lib.ns}::cube"

    def test_it_lacks_nothing(self, name):
        before = state(name)[:2]

        class Cube(Op, existing=name):
            def forward(self, x: Tensor) -> Tensor:
                return x * 5

        assert state(name)[:2] == before
        with declop.use(Cube, "forward"):
            assert ran(Cube, torch.ones(1)) == 5
        assert (ran(Cube, torch.ones(1)), gradient(Cube.apply)) == (1, 3)

    def test_a_new_kernel_runs_and_the_gradients_stay(self, name):
        calls = []

        class Cube(Op, existing=name):
            def forward(self, x: Tensor) -> Tensor: ...

            def cpu(self, x):
                calls.append(x)
                return opaque(lambda x: x**3)(x)

        x = torch.randn(2, dtype=torch.float64, requires_grad=True)
        assert Cube.apply(x).requires_grad and len(calls) == 1
        assert torch.autograd.gradcheck(Cube.apply, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(Cube.apply, x)
        assert gradient(compiled(Cube.apply)) == torch.func.grad(lambda x: Cube.apply(x).sum())(torch.ones(1)) == 3
        assert Cube.apply(x.to("meta")).requires_grad

    def test_its_derivative_is_replaced_only_with_override(self, name):
        def define(override):
            class Cube(Op, existing=name, override=override):
                def forward(self, x: Tensor) -> Tensor: ...

                def backward(self, grad):
                    return grad * 8

            return Cube

        with pytest.raises(DefinitionError, match="CompositeImplicitAutograd"):
            define(False)
        cube = define(True)
        assert gradient(cube.apply) == gradient(compiled(cube.apply)) == 8


def test_an_op_that_writes_and_returns_its_argument(lib):
    lib.define("scale_(Tensor(a!) self, float by) -> Tensor(a!)")
    lib.impl("scale_", lambda self, by: (self.detach().numpy().__imul__(by), self)[1], "CPU")

    class Scale(Op, existing=f"{lib.ns}::scale_"):
        def forward(self, self_: Mut[Tensor], by: float) -> Mut[Tensor]:
            return self_.mul_(by)

    x = torch.ones(1)
    assert Scale.apply(x, 2) is x and (x.item(), x._version) == (2, 1)
    for call in (lambda x: Scale.apply(x * 1, 3), compiled(lambda x: Scale.apply(x * 1, 3))):
        assert call(torch.ones(1)) == gradient(call) == 3


def test_torchs_own_ops_get_typed_signatures_and_nothing_else():
    class Reduction(enum.IntEnum):
        NONE, MEAN, SUM = range(3)

    before = torch._C._dispatch_dump("aten::mse_loss")

    class Mse(Op, existing="aten::mse_loss"):
        reduction: Reduction = Reduction.MEAN

        def forward(self, self_: Tensor, target: Tensor) -> Tensor:
            return (self_ - target).square().mean()

    class Transpose(Op, existing="aten::transpose.int"):
        def forward(self, self_: Tensor, dim0: int, dim1: int) -> Tensor: ...

    x, y = torch.randn(2, 2, 3)
    assert Mse(reduction=Reduction.SUM)(x, y) == torch.nn.functional.mse_loss(x, y, reduction="sum")
    assert torch._C._dispatch_dump("aten::mse_loss") == before
    assert Transpose.apply(x, 0, 1).data_ptr() == x.data_ptr()
    with pytest.raises(DefinitionError, match="returns a view"):
        kernel("xpu", of=Transpose)(lambda op, self_, dim0, dim1: self_)


def test_one_of_torchs_own_ops_gets_a_kernel_for_a_new_backend():
    class Erfc(Op, existing="aten::erfc"):
        def forward(self, self_: Tensor) -> Tensor: ...

        def quantized_cpu(self, self_):
            return self_.dequantize().erfc()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = torch.quantize_per_tensor(torch.zeros(1), 1.0, 0, torch.qint8)
    assert torch.erfc(x) == 1
