import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from declop import Mut, Op, WithResiduals

from .support import compiled, exported


class Random(Op, namespace="stack_random", random=True):
    pass


class Noise(Random):
    def forward(self, x: Tensor) -> Tensor:
        return torch.rand_like(x)


class Draw(Random):
    def forward(self, n: int) -> Tensor:
        return torch.rand(n)


class Scale(Random):
    """Its result is its own gradient, where x is 1."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rand_like(x)


class WrittenScale(Random):
    def forward(self, x: Tensor) -> WithResiduals[Tensor, Tensor]:
        factor = torch.rand_like(x)
        return WithResiduals(x * factor, factor)

    def backward(self, grad, residuals):
        return grad * residuals


class InlinedScale(WrittenScale, inline=True):
    pass


class Dense(Random):
    def forward(self, x: Tensor) -> Tensor:
        return torch.rand_like(x)

    def cpu(self, x):
        assert x.is_contiguous()
        return torch.rand_like(x)


class Fill(Random):
    def forward(self, x: Mut[Tensor]) -> None:
        x.uniform_()


def filled(x):
    y = x.detach().clone()
    Fill.apply(y)
    return y


DRAWS = {
    "tensor": lambda x: Noise.apply(x.detach()),
    "no tensor": lambda x: Draw.apply(16),
    "in place": filled,
    "derived": lambda x: Scale.apply(x),
    "written": lambda x: WrittenScale.apply(x),
    "inlined": lambda x: InlinedScale.apply(x),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_equal_calls_draw_as_they_do_eagerly(draw):
    def twice(x):
        return (draw(x) - draw(x)) * x

    x, function = torch.ones(16, requires_grad=True), compiled(twice)
    torch.manual_seed(1)
    got = [function(x), function(x)]
    torch.manual_seed(1)
    torch.testing.assert_close(got, [twice(x), twice(x)])
    assert got[0].all() and not torch.equal(*got)


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DRAWS)
def test_checkpointing_replays_the_draw(name, run):
    draw, x = DRAWS[name], torch.ones(16, requires_grad=True)
    y = run(lambda x: checkpoint(lambda x: draw(x) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y * (2 if name in ("derived", "written", "inlined") else 1))


@pytest.mark.parametrize("name", ["tensor", "no tensor", "in place"])
def test_a_memory_budget_does_not_make_the_backward_pass_draw_again(name):
    x, draw = torch.ones(16, requires_grad=True), DRAWS[name]
    with torch._functorch.config.patch(activation_memory_budget=0.01):
        y = compiled(lambda x: draw(x) * x)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


def test_an_exported_program_draws_on_every_run():
    x = torch.ones(16)
    program = exported(lambda x: Noise.apply(x) - Noise.apply(x) + filled(x), x).run_decompositions().module()
    torch.manual_seed(1)
    got = program(x)
    torch.manual_seed(1)
    torch.testing.assert_close(got, torch.rand(16) - torch.rand(16) + torch.rand(16))


def test_vmap_obeys_its_randomness():
    x = torch.ones(3, 8)
    same, different = (torch.vmap(Scale.apply, randomness=flag)(x) for flag in ("same", "different"))
    assert torch.equal(same[0], same[1]) and not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(Scale.apply)(x)


def test_inductor_keeps_draws_apart_and_replays_them():
    def region(x):
        return WrittenScale.apply(x) * filled(x) * Dense.apply((x.detach().view(2, 8) + 1).T.contiguous()).view(16)

    def step(x):
        apart = [Draw.apply(16) - Draw.apply(16), filled(x) - filled(x), Noise.apply(torch.ones(16))]
        return checkpoint(region, x, use_reentrant=False), apart

    x, function = torch.ones(16, requires_grad=True), torch.compile(step, fullgraph=True)
    y, apart = function(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)
    assert all(first.all() and not torch.equal(first, second) for first, second in zip(apart, function(x)[1]))
