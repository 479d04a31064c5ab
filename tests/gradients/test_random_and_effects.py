"""Ops that must not run twice."""

import gc

import pytest
import torch
from torch import Tensor, func
from torch.utils.checkpoint import checkpoint

from declop import ContractError, MissingRuleError, Mut, Op, WithResiduals
from declop._autograd import effects_tape

from .tools import compiled, eager_and_compiled, gradient, numbers, through_numpy


class Base(Op, namespace="gradient_random", random=True):
    pass


class Derived(Base):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rand_like(x)

    def cpu(self, x):
        return x * torch.rand_like(x).flip(-1)


class Written(Base):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        noise = torch.rand_like(x)
        return WithResiduals(through_numpy(lambda x, noise: x * noise, x, noise), noise)

    def fake(self, x):
        return WithResiduals(torch.empty_like(x), torch.empty_like(x))

    def backward(self, grad, residuals):
        return grad * residuals


class InPlace(Base):
    def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
        return x.mul_(torch.rand_like(x))


NOISY = {
    "derived": lambda x: Derived.apply(x),
    "written": lambda x: Written.apply(x),
    "in place": lambda x: InPlace.apply(x * 1),
}
WRAPPERS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
    "compiled": compiled,
    "compiled checkpoint": lambda f: compiled(lambda x: checkpoint(f, x, use_reentrant=False)),
    "vmap": lambda f: func.vmap(f, randomness="different"),
}


@pytest.mark.parametrize(
    ("kind", "wrapper"),
    [(kind, wrapper) for kind in NOISY for wrapper in WRAPPERS if (kind, wrapper) != ("derived", "reentrant")],
)
def test_gradients_belong_to_the_draw(kind, wrapper):
    x = numbers()
    y = WRAPPERS[wrapper](NOISY[kind])(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)


def test_a_reentrant_checkpoint_needs_a_kernel_that_draws_as_forward_does():
    class Alike(Derived):
        def cpu(self, x):
            return torch.rand_like(x).mul_(x)

    x = numbers()
    y = WRAPPERS["reentrant"](Alike.apply)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)
    y = WRAPPERS["reentrant"](Derived.apply)(x)
    with pytest.raises(MissingRuleError, match="use_reentrant=False"):
        y.sum().backward()


def test_a_shift_in_place_is_seen_in_forward_mode():
    class Jitter(Op, random=True):
        def forward(self, x: Mut[Tensor]) -> Mut[Tensor]:
            return x.add_(torch.rand_like(x))

    assert func.jvp(lambda x: Jitter.apply(x * 2), (numbers(False),), (numbers(False),))[1].tolist() == [2, 4, 6]


@pytest.mark.parametrize("kind", NOISY)
def test_transforms_differentiate_the_draw(kind):
    f, x = NOISY[kind], numbers(False)
    y, pull = func.vjp(f, x)
    torch.testing.assert_close(pull(x)[0], y)
    found, y = func.vmap(func.grad_and_value(f), randomness="different")(x)
    torch.testing.assert_close(found * x, y)
    torch.testing.assert_close(*func.jvp(f, (x,), (x,)))


@pytest.mark.parametrize("kind", NOISY)
@pytest.mark.parametrize("is_batched", [True, False])
def test_vmap_obeys_its_randomness_flag(kind, is_batched):
    ones = torch.ones(4, 5)

    def draws(randomness):
        f = func.vmap(lambda x: NOISY[kind](x if is_batched else ones[0]), randomness=randomness)
        return len(f(ones).unique(dim=0))

    assert draws("same") == 1
    with pytest.raises(RuntimeError, match="randomness"):
        draws("error")
    if kind == "in place" and not is_batched:
        with pytest.raises(ContractError, match="not batched"):
            draws("different")
    else:
        assert draws("different") == 4


@eager_and_compiled
def test_vmap_accepts_a_call_that_draws_nothing(run):
    class Dropout(Op, random=True):
        def forward(self, x: Tensor, p: float) -> Tensor:
            return torch.nn.functional.dropout(x, p)

    assert run(func.vmap(lambda x: Dropout.apply(x, 0.0)))(numbers(False)).tolist() == [1, 2, 3]
    with pytest.raises(Exception, match="Dropout draws random numbers"):
        run(func.vmap(lambda x: Dropout.apply(x, 0.5)))(numbers(False))


def test_a_generator_argument_is_replayed_and_reaches_no_backward_kernel():
    class Seeded(Op):
        def forward(self, x: Tensor, generator: torch.Generator) -> Tensor:
            return x + torch.rand(x.shape, generator=generator)

        def backward_cpu(self, grad):
            return grad

    generator = torch.Generator()
    found, y = func.vmap(func.grad_and_value(lambda x: Seeded.apply(x, generator)), randomness="same")(torch.ones(3))
    assert (found.tolist(), len(y.unique())) == ([1, 1, 1], 1)


@eager_and_compiled
def test_an_undeclared_draw_raises(run):
    class Undeclared(Op):
        def forward(self, x: Tensor) -> Tensor:
            return x * torch.rand_like(x)

    y = run(lambda x: Undeclared.apply(x))(numbers())
    with pytest.raises(MissingRuleError, match="Pass random=True"):
        y.sum().backward()
    with pytest.raises(ContractError, match="Pass random=True"):
        func.vmap(Undeclared.apply)(numbers(False))


def logging(log, body):
    class Logs(Op, effects=True):
        def forward(self, x: Tensor) -> Tensor:
            log.append(x.numpy().tolist())
            return body(x)

        def fake(self, x):
            return torch.empty_like(x)

    return lambda x: Logs.apply(x)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_effects_happen_once_and_in_order(backend):
    log = []
    f = logging(log, lambda x: x * x * len(log))

    def twice(x):
        return f(f(x + 0) + 1) + 0

    y = (compiled(twice, backend=backend) if backend else twice)(x := numbers())
    y.sum().backward()
    assert log == [[1, 2, 3], [2, 5, 10]]
    torch.testing.assert_close(x.grad, 8 * x * (x * x + 1))
    del y
    gc.collect()
    assert not effects_tape._tapes


@eager_and_compiled
def test_an_opaque_op_with_effects_runs_once_and_then_raises(run):
    log = []
    y = run(logging(log, lambda x: torch.from_numpy(x.numpy() * 2)))(numbers())
    with pytest.raises(MissingRuleError, match="Write a `backward`"):
        y.sum().backward()
    assert (y.tolist(), len(log)) == ([2, 4, 6], 1)


@eager_and_compiled
def test_effects_beside_a_write(run):
    log = []

    class Logs(Op, effects=True):
        def forward(self, x: Mut[Tensor], w: Tensor) -> None:
            log.append(w.sum().item())
            x.mul_(w)

    def f(w):
        x = numbers(False)
        Logs.apply(x, w)
        return x

    assert (gradient(run(f), numbers()).tolist(), log) == ([1, 2, 3], [6])


def test_an_op_with_no_gradient_to_give_keeps_its_kernel():
    log = []

    class Note(Op, effects=True):
        def forward(self, x: Tensor) -> None:
            log.append("forward")

        def cpu(self, x):
            log.append(x.item())

    func.vmap(Note.apply, out_dims=None)(numbers())
    assert log == [1, 2, 3]


@pytest.mark.parametrize("keyword", ["random", "effects"])
def test_export_keeps_the_op_where_a_parameter_feeds_it(keyword):
    class Once(Op, **{keyword: True}):
        def forward(self, x: Tensor) -> Tensor:
            return x * x

    class Model(torch.nn.Linear):
        def forward(self, x):
            return Once.apply(super().forward(x))

    program = torch.export.export(Model(3, 3), (torch.ones(3),))
    for graph in (program, program.run_decompositions({})):
        assert "once.default" in graph.graph_module.code
