"""A backward pass whose trace might differ from eager mode runs as an opaque node, and plain torch code does not."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import types

import numpy as np
import pytest
import torch
from torch import Tensor

from declop import ContractError, MissingRuleError, Op

from .support import compiled, targets

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@dataclasses.dataclass
class Settings:
    alpha: float = 2.0


SETTINGS, ARRAY, VARIABLE = Settings(), np.full(3, 2, "f"), contextvars.ContextVar("scale", default=2.0)


def forked(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return x * torch.rand(x.shape)


def with_fallback(x):
    try:
        return x * torch.linalg.cholesky(-torch.eye(3)).sum()
    except torch.linalg.LinAlgError:
        return x * 3


def with_bare_except(x):
    try:
        return x * (3 if x.sum() > 0 else 4)
    except:  # noqa: E722
        return x * 0


def suppressing(x):
    with contextlib.suppress(Exception):
        return x * (3 if x.sum() > 0 else 4)
    return x * 0


def with_cleanup(x):
    try:
        with torch.autocast("cpu", enabled=False):
            return x * 3
    finally:
        del x


@functools.cache
def table(size):
    return torch.arange(size)


OPAQUE = {
    "seeded generator": lambda x: x * torch.rand(x.shape, generator=torch.Generator().manual_seed(1)),
    "fork_rng": forked,
    "new NumPy generator": lambda x: x * np.random.default_rng(1).random(),
    "except": with_fallback,
    "bare except": with_bare_except,
    "suppress": suppressing,
    "exact type": lambda x: x * (3 if type(x) is Tensor else 4),
    "class of a size": lambda x: x * (3 if isinstance(x.shape[0], int) else 4),
    "computed name": lambda x: x * getattr(SETTINGS, "alpha" + x.device.type[:0]),
    "asdict": lambda x: torch.add(x, x, **dataclasses.asdict(SETTINGS)),
    "vars": lambda x: torch.add(x, x, **vars(SETTINGS)),
    "context variable": lambda x: x * VARIABLE.get(),
    "NumPy array": lambda x: x * torch.tensor(ARRAY),
}
FAILING = {
    "NumPy on a size": lambda x: x * float(np.sqrt(x.shape[0])),
    "sparse": lambda x: x.to_sparse().to_dense() * 3,
}
TRACED = {
    "plain": lambda x: x * SETTINGS.alpha,
    "with and finally": with_cleanup,
    "class of a tensor": lambda x: x * (3 if isinstance(x, Tensor) else 4),
    "attribute of a type": lambda x: x * type(SETTINGS).alpha,
    "literal name": lambda x: x * getattr(SETTINGS, "beta", 3),
    "cached table": lambda x: x * table(3),
}


def gradient(function):
    x = torch.ones(3, requires_grad=True)
    return torch.autograd.grad(function(x), x, torch.ones(3))[0]


def is_opaque(graphs):
    return any("opaque_backward" in name or "derived_backward" in name for graph in graphs for name in targets(graph))


def with_backward(rule):
    class Written(Op, surrogate=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return rule(grad)

    return lambda x: Written.apply(x)


def with_forward(rule):
    class Derived(Op):
        def forward(self, x: Tensor) -> Tensor:
            return rule(x)

        def fake(self, x):
            return torch.empty_like(x)

    return lambda x: Derived.apply(x)


@pytest.mark.parametrize(
    ("make", "name"),
    [(with_backward, name) for name in OPAQUE | FAILING | TRACED]
    + [(with_forward, name) for name in ("seeded generator", "except", "class of a size", "NumPy on a size", *TRACED)],
)
def test_the_gradient_is_eager_modes_and_only_plain_code_is_traced(make, name):
    rule, graphs = (OPAQUE | FAILING | TRACED)[name], []
    function = compiled(make(rule), graphs, dynamic="size" in name)
    for _ in range(2):
        torch.testing.assert_close(gradient(function), rule(torch.ones(3)).float())
    if name != "sparse":  # Whether torch can trace that depends on its version.
        assert is_opaque(graphs) == (name not in TRACED)


@pytest.mark.parametrize("start", [None, torch.zeros(3)], ids=["none", "zeros"])
def test_a_backward_keeps_state_from_call_to_call(start):
    state, log = types.SimpleNamespace(residual=start), []

    def with_error_feedback(grad):
        log.append("called")
        total = grad * 0.4 + (0 if state.residual is None else state.residual)
        state.residual = total - total.round()
        return total.round()

    function = compiled(with_backward(with_error_feedback))
    assert [gradient(function)[0].item() for _ in range(4)] == [0, 1, 0, 1]
    assert len(log) == 4


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("ending", ["plain", "store", "branch on data"])
def test_an_effect_in_a_backward_happens_once(ending, inductor):
    seen, stored, graphs = [], [], []

    class Log(Op, effects=True):
        def forward(self, x: Tensor) -> Tensor:
            seen.append(x.tolist())
            return x * 2

        def fake(self, x):
            return torch.empty_like(x)

    def rule(grad):
        grad = Log.apply(Log.apply(grad))
        if ending == "store":
            stored.append(None)
        return -grad if ending == "branch on data" and grad.sum() < 0 else grad

    function = with_backward(rule)
    with torch._inductor.config.patch(fallback_by_default=True):
        found = gradient(torch.compile(function, fullgraph=True) if inductor else compiled(function, graphs))
    assert found.tolist() == [4, 4, 4] and seen == [[1, 1, 1], [2, 2, 2]]
    assert inductor or is_opaque(graphs) == (ending != "plain")


def test_errors_of_a_backward_still_surface():
    with pytest.raises(ZeroDivisionError):
        gradient(compiled(with_backward(lambda grad: grad * (1 // 0))))
    with pytest.raises(Exception, match=ContractError.__name__):
        compiled(with_backward(lambda grad: grad[:2]))(torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("name", ["seeded generator", "vars"])
def test_where_no_opaque_node_can_serve_only_a_certain_fault_is_an_error(name):
    rule = OPAQUE[name]

    class Saving(Op, surrogate=True):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def save(self, x):
            return {"x": x}

        def backward(self, grad, saved):
            return rule(grad * saved["x"])

    function = compiled(lambda x: Saving.apply(x))
    if name == "vars":
        assert gradient(function).tolist() == [3, 3, 3]
    else:
        with pytest.raises(MissingRuleError, match="generator"):
            gradient(function)


def test_a_callback_of_the_garbage_collector_is_not_taken_for_the_method():
    phases, graphs = [], []

    def rule(grad):
        return grad * len([[] for _ in range(5000)])

    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        assert gradient(compiled(with_backward(rule), graphs)).tolist() == [5000] * 3
    finally:
        gc.callbacks.pop()
    assert phases and not is_opaque(graphs)


def test_a_seed_that_changes_between_calls():
    def noise(x, seed):
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))

    class Reseeded(Op):
        def forward(self, x: Tensor, seed: int) -> Tensor:
            return x * noise(x, seed)

        def backward(self, grad, seed):
            return grad * noise(grad, seed)

    x, compiled = torch.ones(3, requires_grad=True), torch.compile(Reseeded(), backend="aot_eager", fullgraph=True)
    for seed in (2, 3, 4):
        torch.testing.assert_close(torch.autograd.grad(compiled(x, seed).sum(), x)[0], noise(x, seed))


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="torch tests no guard before a compiled backward pass")
def test_a_variable_that_is_rebound_between_forward_and_backward():
    factor = 2.0

    class Late(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad * factor

    x = torch.ones((), requires_grad=True)
    result = torch.compile(Late(), backend="aot_eager", fullgraph=True)(x)
    factor = 9.0
    assert torch.autograd.grad(result, x)[0] == 9


@pytest.mark.parametrize("method", ["backward", "backward_cpu"])
def test_equal_backward_passes_that_run_eagerly_each_draw(method):
    def forward(self, x: Tensor) -> Tensor:
        return x.round()

    def backward(self, grad):
        return torch.from_numpy(grad.numpy()) * torch.rand(grad.shape)

    body = {"forward": forward, method: backward, "__qualname__": "<locals>.Noisy"}
    op, x = type(Op)("Noisy", (Op,), body), torch.ones(3, requires_grad=True)
    result = compiled(lambda x: op.apply(x) + op.apply(x))(x)
    torch.manual_seed(0)
    (found,) = torch.autograd.grad(result.sum(), x)
    torch.manual_seed(0)
    torch.testing.assert_close(found, torch.rand(3) + torch.rand(3))
