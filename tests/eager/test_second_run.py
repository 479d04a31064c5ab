"""A derived derivative runs `forward` again. That run means what the first one meant, or the author is told."""

import copy
import math
import random
import threading

import numpy as np
import pytest
import torch
from torch import Tensor, func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from declop import DeclopWarning, DefinitionError, MissingRuleError, Mut, Op, Opaque

from ..support import run_python
from .tools import every_path, grad, leaf, through_numpy


def op_of(function, **keywords):
    class Body(Op, **keywords):
        def forward(self, x: Tensor) -> Tensor:
            return function(x)

    return Body.apply


def runner(**keywords):
    class Run(Op, **keywords):
        def forward(self, x: Tensor, module: Opaque[nn.Module]) -> Tensor:
            return module(x)

    return Run.apply


def reverse(f, x):
    y = f(x := x.detach().requires_grad_())
    return y, grad(y, x)


MODES = {
    "backward": reverse,
    "grad": lambda f, x: func.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True)(x)[::-1],
    "jvp": lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),)),
    "per sample": lambda f, x: func.vmap(func.grad_and_value(f), randomness="same")(x)[::-1],
}
TORCH, NUMPY, PYTHON = torch.Generator(), np.random.default_rng(0), random.Random(0)
DRAWS = {
    "python": lambda x: x * random.random(),
    "python's own": lambda x: x * PYTHON.uniform(1, 2),
    "numpy": lambda x: x * float(np.random.rand()),
    "numpy's own": lambda x: x * float(NUMPY.normal()),
    "torch's own": lambda x: x * torch.rand(x.shape, generator=TORCH),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("draw", DRAWS)
def test_another_draw_raises_on_every_call(draw, mode):
    f = op_of(DRAWS[draw])
    for _ in range(5):
        with pytest.raises(MissingRuleError, match="random=True"):
            MODES[mode](f, leaf().detach())


@pytest.mark.parametrize("keywords", [{"random": True}, {"recompute": False}])
@pytest.mark.parametrize("draw", DRAWS)
def test_either_remedy_gives_the_gradient_of_the_draw(draw, keywords):
    f, x = op_of(DRAWS[draw], **keywords), leaf().detach()
    for mode in MODES.values():
        y, found = mode(f, x)
        assert_close(found * x, y)


def test_a_draw_that_begins_late_is_noticed():
    class Noise(Op):
        def forward(self, x: Tensor, training: bool) -> Tensor:
            return x * random.random() if training else x * 1

    for _ in range(10):
        grad(Noise.apply(x := leaf(), False), x)
    with pytest.raises(MissingRuleError, match="other results"):
        grad(Noise.apply(x := leaf(), True), x)


def test_a_seeded_generator_and_a_kernel_that_rounds_are_no_draws():
    class Coarse(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) / 3

        def cpu(self, x):
            return self.forward(x).round(decimals=1)

    assert_close(grad(Coarse.apply(x := leaf()), x), grad(Coarse().forward(x), x))


def test_debugging_sees_a_draw_while_other_threads_exist():
    source = """
        import threading, torch, declop
        class Noise(declop.Op):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x * torch.rand_like(x)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        Noise.apply(torch.ones(2))
    """
    assert "draws random numbers" in run_python(source=source, env={"DECLOP_DEBUG": "1"}, check=False).stderr


def test_the_checks_do_not_take_another_threads_draws_for_the_ops():
    def draw_elsewhere(x):
        (thread := threading.Thread(target=lambda: (torch.rand(3), random.random()))).start()
        thread.join()
        return x * x

    (waiting := threading.Thread(target=(done := threading.Event()).wait)).start()
    try:
        assert grad(op_of(draw_elsewhere)(x := leaf()), x).tolist() == [2, 4, 6]
    finally:
        done.set(), waiting.join()


@every_path
@pytest.mark.parametrize("wrap", [lambda f: f, func.vmap, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)])
def test_one_tensor_for_two_arguments_stays_one(path, wrap):
    class Same(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return x * y * (3 if x is y else 1)

    x = leaf()
    with path():
        assert grad(Same.apply(x, x * 1), x).tolist() == [2, 4, 6]
        for mode in MODES.values() if wrap is func.vmap else [reverse]:
            f = wrap(lambda x: Same.apply(x, x)) if mode is not MODES["per sample"] else lambda x: Same.apply(x, x)
            assert [found.tolist() for found in mode(f, x.detach())] == [[3, 12, 27], [6, 12, 18]]


@pytest.mark.parametrize(
    "transform", [func.grad_and_value, func.functionalize, lambda f: func.grad_and_value(f, (0, 1))]
)
def test_two_wrappers_of_one_tensor_stay_two(transform):
    def plain(x, y):
        return (x * y * (3 if x is y else 1)).sum()

    class Same(Op):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return plain(x, y)

    class Counts(Op):
        def forward(self, x: Tensor, y: Tensor, count: Mut[Tensor]) -> Tensor:
            count.add_(1)
            return plain(x, y)

    x = torch.rand(3)
    for op in Same.apply, lambda x, y: Counts.apply(x, y, torch.zeros_like(x)):
        assert_close(transform(op)(x, x), transform(plain)(x, x))


@pytest.mark.parametrize("mode", ["backward", "grad", "per sample"])
def test_an_unused_result_adds_no_nan(mode):
    class Two(Op):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            return x * 2, x.sqrt()

    assert MODES[mode](lambda x: Two.apply(x)[0], torch.tensor([0.0, 1.0]))[1].tolist() == [2, 2]


@every_path
def test_a_field_that_changes_after_the_call_does_not_change_its_gradient(path):
    class Scale(Op):
        factors: list[float]

        def forward(self, x: Tensor) -> Tensor:
            return x * self.factors[0]

    x, op = leaf(1.0), Scale(factors=[2.0])
    with path():
        y = op(x)
    op.factors[0] = 5.0
    assert grad(y, x).tolist() == [2]


def test_statistics_that_update_twice_are_reported_also_for_a_later_module():
    run, x = runner(), torch.randn(4, 3, requires_grad=True)
    for _ in range(5):
        grad(run(x, nn.Tanh()), x)
    with pytest.warns(DeclopWarning, match=r"(?s)changed that tensor a second time.*recompute=False"):
        grad(run(x, nn.BatchNorm1d(3, affine=False)), x)


def test_a_workspace_and_frozen_statistics_are_not_reported():
    scratch, norm = torch.zeros(4, 3), nn.BatchNorm1d(3).requires_grad_(False).eval()
    f, x = op_of(lambda x: norm(x) * (scratch.copy_(x.detach()) > 0)), torch.randn(4, 3, requires_grad=True)
    assert_close(grad(f(x), x), grad(norm(x) * (x > 0), x))


@pytest.mark.parametrize("needs_gradient", [True, False])
@pytest.mark.parametrize("reach", ["opaque", "closure", "written"])
def test_a_parameter_that_is_no_argument_is_reported_once(reach, needs_gradient):
    layer, x = nn.Linear(3, 1), torch.ones(3, requires_grad=needs_gradient)

    class Written(Op):
        def forward(self, x: Tensor) -> Tensor:
            return layer(x)

        def backward(self, grad):
            return grad @ layer.weight

    run = runner()
    f = {"opaque": lambda x: run(x, layer), "closure": op_of(layer), "written": Written.apply}[reach]
    with torch.no_grad():
        for _ in range(5):
            f(x)
    with pytest.warns(DeclopWarning, match="requires a gradient, but is not among its arguments") as caught:
        results = [f(x) for _ in range(5)]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert all(torch.equal(result, layer(x)) and result.requires_grad == needs_gradient for result in results)


def test_a_parameter_that_is_used_as_a_constant_is_not_reported():
    teacher = nn.Linear(3, 3).double()

    def distil(x):
        with torch.no_grad():
            target = teacher(x)
        return x * target + teacher.bias.detach()

    assert_close(grad(op_of(distil)(x := leaf()), x), grad(distil(x), x))


LOST = {
    "item": lambda x: x * math.exp(x[0].item()),
    "float": lambda x: x * float(x.sum()),
    "tolist": lambda x: x * torch.tensor(x.tolist(), dtype=x.dtype).sin(),
    "numpy": lambda x: x * through_numpy(np.sin, x),
}
HARMLESS = {
    "logged": lambda x: ([x.sum().item()], x * x)[1],
    "cancels": lambda x: (e := (x - x.max().item()).exp()) / e.sum() * x,
    "steers": lambda x: x * x if x.min().item() > 0 else x,
    "sorts": lambda x: x[through_numpy(np.argsort, x)] * x,
    "counts": lambda x: x * int(x.max().item()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("body", LOST)
def test_a_derivative_that_is_lost_outside_torch_is_reported_at_its_line(body, dtype):
    with pytest.warns(DeclopWarning, match=r"leave torch through Tensor\.\w+\(\)") as caught:
        reverse(op_of(LOST[body]), leaf().to(dtype))
    own = [each for each in caught if each.category is DeclopWarning]  # torch, too, warns about float()
    assert [each.filename.rpartition("tests")[2][1:6] for each in own] == ["eager"]


def test_it_is_reported_when_that_argument_first_needs_a_gradient():
    class Gamma(Op):
        def forward(self, x: Tensor, s: Tensor) -> Tensor:
            return x * math.exp(s.item())

    for _ in range(5):
        grad(Gamma.apply(x := leaf(), torch.zeros(())), x)
    with pytest.warns(DeclopWarning, match="Tensor.item"):
        grad(Gamma.apply(x, s := leaf(0.0)), s)


@pytest.mark.parametrize("x", [leaf().float(), torch.rand(500) + 1], ids=["few", "many"])
@pytest.mark.parametrize("body", HARMLESS)
def test_values_that_leave_torch_and_lose_nothing_are_not_reported(body, x):
    assert_close(reverse(op_of(HARMLESS[body]), x), reverse(HARMLESS[body], x))


def test_later_calls_run_forward_only_twice():
    runs = []
    f = op_of(lambda x: (runs.append(x.sum().item()), x * x)[1])
    for _ in range(4):
        runs.clear()
        reverse(f, leaf())
    assert len(runs) == 2


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_without_recomputation_a_module_trains_as_plain_code(needs_gradient):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    stock, run, x = copy.deepcopy(net), runner(recompute=False), torch.randn(4, 3, requires_grad=needs_gradient)
    for _ in range(4):
        run(x, net).square().sum().backward()
        stock(x).square().sum().backward()
    assert_close(net.state_dict(), stock.state_dict())
    assert_close([p.grad for p in net.parameters()], [p.grad for p in stock.parameters()])


def test_without_recomputation_forward_runs_once_and_has_every_derivative():
    runs = []
    f = op_of(lambda x: (runs.append(0), x.sin())[1], recompute=False)
    reverse(f, leaf())
    assert len(runs) == 1
    assert torch.autograd.gradgradcheck(f, leaf(), check_fwd_over_rev=True, check_batched_grad=True)
    assert_close(reverse(torch.compile(f, backend="aot_eager", fullgraph=True), leaf()), reverse(torch.sin, leaf()))


def test_without_recomputation_writes_kernels_and_opaque_code_behave_as_before():
    class Square(Op, recompute=False):
        def forward(self, x: Mut[Tensor]) -> None:
            x.mul_(x.clone())

    class Kernel(Op, recompute=False):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

        def cpu(self, x):
            return x * x + 100

    Square.apply(y := (x := leaf()) * 1)
    assert grad(y, x).tolist() == [2, 4, 6]
    assert [found.tolist() for found in reverse(Kernel.apply, x)] == [[101, 104, 109], [2, 4, 6]]
    with pytest.raises(MissingRuleError):
        reverse(op_of(lambda x: through_numpy(np.sin, x), recompute=False), x)
    with pytest.raises(DefinitionError, match="recompute= must be True or False"):
        op_of(torch.sin, recompute="no")


def test_the_checks_leave_a_checkpoint_in_step():
    layer = nn.Linear(3, 3).double()
    f, x = op_of(lambda x: layer(x).sin()), leaf()
    with pytest.warns(DeclopWarning, match="not among its arguments"):
        for _ in range(4):
            assert_close(grad(checkpoint(lambda x: f(x) * x, x, use_reentrant=False), x), grad(layer(x).sin() * x, x))
