"""When a call goes straight to its kernel, and when it does not."""

import contextlib
import functools
import inspect
import pickle
import traceback

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import checkpoint

import declop
from declop import Op
from declop._codegen.source import Module
from declop._torch import selftest

from ..support import Passing, every_path, run_python, through_dispatcher

PROBE = """
import inspect, torch, declop
class Probe(declop.Op):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tensor(any("_d_dispatched" in frame.function for frame in inspect.stack(0)))
print(Probe.apply(torch.ones(1)).item())
"""


class Probe(Op, namespace="direct"):
    """Tells whether the call came through the dispatcher."""

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return torch.tensor(float(any(frame.function == "_d_dispatched" for frame in inspect.stack(0))))


class Subclass(Tensor):
    pass


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_plain_tensors_go_direct(mode):
    tensors = [torch.ones([1] * rank, dtype=dtype) for rank in range(6) for dtype in (torch.float32, torch.int8)]
    with mode():
        for x in [*tensors, torch.nn.Parameter(torch.ones(1), False)] * 2:
            assert not Probe.apply(x) and not Probe()(x, x, x)


class Ignoring(Passing):
    """Dynamo's guards overlook such a mode, as they do torch's own."""

    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.mark.parametrize(
    "watcher", [Passing, Ignoring, torch.overrides.BaseTorchFunctionMode, torch.profiler.profile, forward_ad.dual_level]
)
def test_a_watcher_sends_the_call_through_the_dispatcher(watcher):
    x = torch.ones(1)
    assert not Probe.apply(x)
    with watcher():
        assert Probe.apply(x)
    assert not Probe.apply(x)


class Doubles(Op, namespace="direct"):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    def cpu(self, x):
        return torch.from_numpy(x.detach().numpy() * 2)


CALLERS = pytest.mark.parametrize(
    "call",
    [Doubles.apply, torch.ops.direct.doubles, torch.ops.direct.doubles.default],
    ids=["class", "packet", "overload"],
)


@CALLERS
def test_a_fake_mode_gets_a_call_on_real_tensors_that_have_gone_direct(call):
    x = torch.ones(2)
    assert [call(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(call(x), FakeTensor)


@CALLERS
def test_the_policy_of_a_selective_checkpoint_sees_an_op_that_has_gone_direct(call):
    x, seen = torch.ones(2, requires_grad=True), set()

    def policy(context, func, *args, **kwargs):
        seen.add(func)
        return checkpoint.CheckpointPolicy.MUST_SAVE

    for _ in range(3):
        call(x)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    checkpoint.checkpoint(call, x, use_reentrant=False, context_fn=contexts)
    assert torch.ops.direct.doubles.default in seen


class Norm(Op, namespace="direct"):
    def forward(self, x: Tensor) -> Tensor:
        return x.conj() * x


@every_path
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_kernel_can_conjugate_inside_a_dispatch_mode(path, mode):
    with path(), mode():
        x = torch.tensor([2j])
        assert [Norm.apply(x).item() for _ in range(2)] == [4, 4]
        with Passing():
            assert [Norm.apply(x).item() for _ in range(3)] == [4, 4, 4]


def test_a_kernel_can_differentiate_inside_another_ops_kernel_after_inference_mode():
    class Slope(Op):
        def forward(self, x: Tensor) -> Tensor:
            if torch.is_inference_mode_enabled():
                return 2 * x
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    @torch.library.custom_op("direct::outer", mutates_args=())
    def outer(x: Tensor) -> Tensor:
        return Slope.apply(x)

    x = torch.tensor([3.0])
    with torch.inference_mode():
        assert [Slope.apply(x).item() for _ in range(2)] == [6, 6]
    assert [outer(x).item() for _ in range(3)] == [6, 6, 6]


@pytest.mark.parametrize("wrap", [torch.conj, torch._neg_view, lambda x: x.as_subclass(Subclass)])
def test_subclasses_and_lazy_views_go_through_the_dispatcher(wrap):
    x = torch.ones(1, dtype=torch.complex64)
    assert not Probe.apply(x, x.clone())
    assert Probe.apply(wrap(x)) and Probe.apply(x, wrap(x))


def test_a_later_registration_is_seen_while_it_lasts():
    x = torch.ones(1)
    assert Probe.apply(x) == 0
    with torch.library._scoped_library("direct", "IMPL") as library:
        library.impl("probe", lambda x, others: x + 6, "CPU")
        assert Probe.apply(x) == torch.ops.direct.probe(x, []) == 7
    assert Probe.apply(x) == 0


def test_a_zero_of_the_other_sign_than_the_default_is_the_same_on_both_paths():
    class Sign(Op):
        field: float = 0.0

        def forward(self, x: Tensor, k: float = 0.0) -> Tensor:
            return torch.tensor([k, self.field]).signbit()

    def signs():
        return [Sign(field=a)(torch.ones(1), b).tolist() for a in (0.0, -0.0, -1.0) for b in (0.0, -0.0, -1.0)]

    with through_dispatcher():
        expected = signs()
    assert signs() == expected


def test_apply_stored_before_its_first_use_becomes_the_generated_function():
    class Late(Op):
        def forward(self, x: Tensor, k: int = 2) -> Tensor:
            return torch.tensor(k * (inspect.stack(0)[2].function == "call"))

    def call():
        return stored(torch.ones(1))

    stored = Late.apply
    assert [call(), call()] == [0, 2] and stored is Late.apply
    assert pickle.loads(pickle.dumps(Probe.apply)) is Probe.apply


def test_generated_code_shows_in_tracebacks():
    class Fails(Op):
        def forward(self, x: Tensor) -> Tensor:
            raise KeyError

    with pytest.raises(KeyError) as caught:
        Fails.apply(torch.ones(1))
    assert "_d_result = _d_kernel(_d_op, x)" in "".join(traceback.format_tb(caught.tb))


def test_long_generated_conditions_are_wrapped_between_clauses():
    text = "'a and b' if first or second else ')'"
    condition = " and ".join([f"({text}) == ')'", '"c or (d"'] * 3)
    check = Module("wrapping").define(
        "check", ["def check(first, second):", f"    if {condition}:", "        return 1"]
    )
    assert check(False, False) == 1 and check(True, False) is None
    assert inspect.getsource(check).splitlines()[2:4] == [f"        ({text}) == ')'", '        and "c or (d"']


def test_parameters_may_be_named_like_builtins_and_generated_locals():
    class Shadows(Op):
        result: int = 1

        def forward(op, type: Tensor, self: int, len: list[Tensor], torch: float, *, all: bool = True) -> Tensor:
            return type + self + len[0] + torch + op.result

    x = torch.ones(1)
    assert Shadows.apply(x, self=1, len=[x], torch=1.0) == Shadows()(x, 1, [x], 1) == 5
    assert declop.info(Shadows).overload(x, 1, [x], 1.0) == 5


def test_the_environment_turns_the_direct_path_off():
    assert run_python(source=PROBE, env={"DECLOP_DIRECT": "0"}).stdout == "True\n"


def test_the_self_test_passes_here():
    assert selftest.failures() == []


NEWER = "import torch; torch.__version__ = '2.99.0'\n"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (NEWER, None),
        (NEWER + "torch._C._storage_Use_Count = lambda storage: 2", "shared memory does not show"),
        ("import torch; del torch._C._dynamo.guards.TensorGuards", "lacks torch._C._dynamo.guards.TensorGuards"),
    ],
    ids=["newer", "newer and different", "a name is missing"],
)
def test_an_unknown_torch_goes_direct_only_if_it_behaves_as_expected(change, complaint):
    done = run_python(source=change + PROBE)
    assert done.stdout == f"{complaint is not None}\n"
    assert complaint in done.stderr if complaint else "dispatcher" not in done.stderr


@pytest.mark.parametrize(
    "change", [NEWER + "torch._C._storage_Use_Count = lambda storage: 2", "import torch; del torch._C._dispatch_dump"]
)
def test_an_unknown_torch_skips_no_kernel_of_a_user(change):
    """On such a torch, nothing says that `torch.library` still lists its kernels where declop looks for them."""
    source = """
import declop
class Twice(declop.Op):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 2 * x
x = torch.ones((), requires_grad=True)
before = Twice.apply(x).item()
library = torch.library.Library("main", "IMPL")
library.impl("twice", lambda x: 3 * x, "CPU")
torch.library._impls.clear()
print(before, Twice.apply(x).item(), Twice.apply(x.detach()).item(), torch.ops.main.twice(x).item(), flush=True)
torch.library._impls.update(library._op_impls)
"""
    assert run_python(source=change + source).stdout == "2.0 3.0 3.0 3.0\n"


def test_eager_use_loads_nothing_heavy():
    source = """
        import sys, torch, declop
        class Square(declop.Op):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x * x
        Square.apply(torch.ones(1))
        torch.ops.main.square(torch.ones((), requires_grad=True)).backward()
        print([name for name in ("torch._dynamo", "declop.testing", "declop._cli") if name in sys.modules])
    """
    assert run_python(source=source, fresh=True).stdout == "[]\n"
