import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import declop
from declop import DefinitionError, MissingRuleError, Op, kernel

from .support import Watching, Wrapped, compiled, gradient, ran


@given(st.dictionaries(st.integers(-3, 3), st.sampled_from([None, True, False]), max_size=5))
def test_the_highest_priority_whose_when_holds_runs(kernels):
    def forward(self, x: Tensor) -> Tensor:
        return x + 99

    def make(priority, holds):
        when = None if holds is None else lambda op, x: holds
        return kernel("cpu", priority=priority, when=when)(lambda self, x: x + priority)

    body = {f"k{priority + 3}": make(priority, holds) for priority, holds in kernels.items()}
    cls = type(Op)("Chosen", (Op,), {"forward": forward, "__qualname__": "<locals>.Chosen", **body})
    expected = max((priority for priority, holds in kernels.items() if holds is not False), default=99)
    assert ran(cls) == expected
    name = "forward" if expected == 99 else f"k{expected + 3}"
    assert f"This call runs {name} at CPU" in declop.explain(cls, torch.zeros(1))


def test_when_gets_the_op_and_the_arguments_at_run_time_in_compiled_code_too():
    class Step(Op):
        limit: int = 0

        def forward(self, x: Tensor, *, by: int = 0) -> Tensor:
            return x * 0 + 1

        @kernel("cpu", when=lambda op, x, by: x.sum() > op.limit + by)
        def large(self, x, *, by):
            return x * 0 + 2

    for call in (Step(limit=3), compiled(Step(limit=3))):
        assert [call(torch.tensor([value]), by=2).item() for value in (5.0, 6.0)] == [1, 2]


@pytest.mark.parametrize("decorator", [torch.no_grad(), functools.cache], ids=["function", "object"])
def test_a_mark_survives_a_decorator(decorator):
    class Decorated(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @decorator
        @kernel("cpu")
        def mine(self, x):
            return x + 2

    assert Decorated.apply(torch.zeros(1)) == 2


def test_a_tie_gives_both_places():
    with pytest.raises(DefinitionError, match=r"(?s)two kernels for CPU.*cpu \(test_kernels.py:\d+.*other \(test_k"):

        class Tied(Op):
            def forward(self, x: Tensor) -> Tensor: ...
            def cpu(self, x): ...
            @kernel("CPU")
            def other(self, x): ...


def test_with_no_kernel_left_the_error_names_the_when():
    class Picky(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        @kernel("cpu", when=lambda op, x: False)
        def never(self, x): ...

    with pytest.raises(MissingRuleError, match="not never: its `when`, <lambda>, is false"):
        Picky.apply(torch.ones(1))


class Plain(Tensor):
    pass


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["cdua"], {}, "Did you mean cuda"),
        (["cuda:0"], {}, "not a type of device"),
        (["Dense"], {}, "not a type of device"),
        ([int], {}, "not a type of device"),
        ([Plain], {}, "no __torch_dispatch__"),
        ([ran], {}, "needs a target"),
        (["cpu"], {"priority": "high"}, "must be an int"),
        (["cpu"], {"when": False}, "must be a function"),
    ],
)
def test_bad_marks_are_refused(arguments, keywords, message):
    with pytest.raises(DefinitionError, match=message):
        kernel(*arguments, **keywords)


@pytest.mark.parametrize(
    "target",
    [
        "cpu",
        "CPU",
        torch.device("cpu"),
        torch.DispatchKey.CPU,
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
        "CompositeImplicitAutograd",
    ],
    ids=str,
)
def test_targets_that_serve_the_cpu(target):
    class Aimed(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel(target)
        def mine(self, x):
            return x + 2

    assert ran(Aimed) == 2


def test_every_dispatch_key_can_be_a_target():
    class Aimed(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

    before = torch._C._dispatch_dump(declop.info(Aimed).qualname)
    groups = ("Undefined", "Dense", "Quantized", "Sparse", "SparseCsr", "NestedTensor", "AutogradFunctionality")
    for name in torch.DispatchKey.__members__:
        if name not in groups and not name.startswith(("StartOf", "EndOf")):
            added = kernel(name, of=Aimed)(lambda op, x: x + 2)
            assert "<lambda>" in declop.info(Aimed).kernels
            declop.unregister(added)
    assert torch._C._dispatch_dump(declop.info(Aimed).qualname) == before


def test_a_key_comes_before_an_alias_whatever_the_priority():
    class Both(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel("CompositeExplicitAutograd", priority=9)
        def anywhere(self, x):
            return x * 3

        @kernel("cpu", when=lambda op, x: x.numel() == 1)
        def here(self, x):
            return x + 2

    assert (ran(Both), ran(Both, torch.ones(2))) == (2, 3)
    assert Both.apply(torch.ones(1).to_sparse()).to_dense() == 3


def test_one_method_serves_several_targets():
    class Twice(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 1

        @kernel("cpu")
        @kernel("sparse_cpu")
        def both(self, x):
            return x * 2

    with declop.use(Twice, "both"):
        assert ran(Twice, torch.ones(1)) == Twice.apply(torch.ones(1).to_sparse()).to_dense() == 2


def test_an_implicit_composite_is_differentiated_and_traced_as_plain_code():
    class Composite(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise NotImplementedError

        @kernel("CompositeImplicitAutograd")
        def plain(self, x):
            return x * 3

    x = torch.ones(1)
    assert gradient(Composite.apply) == gradient(compiled(Composite.apply)) == 3
    assert torch.func.grad(lambda x: Composite.apply(x).sum())(x) == 3
    assert Composite.apply(x.to("meta")).is_meta

    class Overtaken(Composite):
        def cpu(self, x):
            return x * 4

    assert ran(Overtaken, x) == 4


@pytest.mark.parametrize("target", ["Autograd", "AutogradCPU"])
def test_a_kernel_for_autograd_may_call_the_op_again(target):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, op, x):
            return op(x)

        @staticmethod
        def backward(ctx, grad):
            return None, grad * 2

    class Own(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel(target, when=lambda op, x: x.numel() == 1)
        def own(self, x):
            return Doubling.apply(self, x)

    assert (ran(Own), gradient(Own.apply), gradient(Own.apply, torch.ones(2))[0]) == (1, 2, 1)


def test_a_kernel_for_autocast_runs_only_under_autocast():
    class Cast(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x @ x

        @kernel("AutocastCPU")
        def cast(self, x):
            return self(x.double())

    assert Cast.apply(torch.eye(2)).dtype is torch.float32
    with torch.autocast("cpu"):
        assert Cast.apply(torch.eye(2)).dtype is torch.float64


def test_a_kernel_that_declines_leaves_its_key_to_torch():
    class Shy(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel("Python", when=lambda op, x: False)
        def never(self, x): ...

        @kernel("ADInplaceOrView", when=lambda op, x: False)
        def nor(self, x): ...

    with Watching() as mode:
        assert Shy.apply(torch.zeros(1)).item() == 1
    assert declop.info(Shy).overload in mode.seen


def test_a_kernel_for_meta_serves_tracers_too():
    class Opaque(Op):
        def forward(self, x: Tensor) -> Tensor:
            return torch.from_numpy(x.numpy().repeat(2))

        @kernel("meta")
        def shape(self, x):
            return x.new_empty(2 * len(x))

    assert Opaque.apply(torch.ones(2, device="meta")).shape == compiled(Opaque.apply)(torch.ones(2)).shape == (4,)


def test_a_kernel_for_a_subclass_serves_its_subclasses():
    class Deeper(Wrapped):
        pass

    class Aware(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel(Wrapped, when=lambda op, x: x.numel() == 1)
        def wrapped(self, x):
            return Wrapped(self(x.inner) + 10)

    results = [Aware.apply(x) for x in (Wrapped(torch.zeros(1)), Deeper(torch.zeros(1)), Wrapped(torch.zeros(2)))]
    assert [result.inner[0].item() for result in results] == [11, 11, 1]
    with declop.use(Aware, "wrapped"):
        assert Aware.apply(Wrapped(torch.zeros(2))).inner[0] == 11


def test_a_kernel_for_a_mode_gets_the_mode():
    class Noted(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x + 1

        @kernel(Watching)
        def watched(self, x, mode):
            mode.seen.append("kernel")
            return self(x) + 1

    x = torch.zeros(1)
    with Watching() as mode:
        result = Noted.apply(x)
    assert (result, mode.seen, Noted.apply(x)) == (2, ["kernel"], 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_forward_serves_nested_tensors_on_both_paths():
    class Double(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    for call in (Double.apply, declop.info(Double).overload):
        assert call(nested).unbind()[1].tolist() == [2, 2]


def test_a_kernel_sees_conjugation_under_a_mode():
    class Norm(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.conj() * x

    x = torch.tensor([3 + 4j])
    with Watching():
        result = Norm.apply(x)
    assert result == 25


def test_overloads_share_one_name():
    class AddTensor(Op, namespace="overloaded", name="add", overload="Tensor"):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x + y

    packet, x = torch.ops.overloaded.add, torch.ones(1)

    class AddName(Op, namespace="overloaded", name="add", overload="name"):
        def forward(self, x: Tensor, y: str) -> Tensor:
            return x + len(y)

    assert (packet(x, x), packet(x, "abc"), packet.overloads()) == (2, 4, ["Tensor", "name"])
    assert declop.lookup("overloaded::add.name") is AddName
    declop.unregister(AddTensor)
    assert (packet(x, "abc"), packet.overloads()) == (4, ["name"])


def test_overloads_with_equal_arguments_can_come_and_go():
    def define(overload, amount):
        class Same(Op, namespace="overloaded", name="same", overload=overload):
            def forward(self, x: Tensor) -> Tensor:
                return x + amount

        return Same

    for _ in range(3):
        classes = [define("a", 1), define("b", 2)]
        assert [ran(cls) for cls in classes] == [1, 2]
        assert torch.ops.overloaded.same.b(torch.zeros(1)) == 2
        for cls in classes:
            declop.unregister(cls)
        torch._C._jit_get_all_schemas()
    define("a", 3)
    assert torch.ops.overloaded.same(torch.zeros(1)) == 3
