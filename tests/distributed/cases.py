"""What each rank checks. The oracle is plain torch code on whole tensors."""

import copy
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication, register_sharding
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from declop import (
    ArgumentError,
    ContractError,
    HigherOrderOp,
    MissingRuleError,
    Mut,
    NoGrad,
    Op,
    View,
    WithResiduals,
    as_module,
)

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


class Base(Op, namespace="two_ranks"):
    pass


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and not any(word in func.name() for word in ("wait", "wrap")):
            self.seen.append(func.name())
        return func(*args, **(kwargs or {}))


def spread(whole, mesh, *placements):
    whole = whole.detach().clone()
    if placements == (P,):
        return DTensor.from_local(whole * (0.25, 0.75)[mesh.get_local_rank()], mesh, [P])
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def agree(op, plain, mesh, *arguments, quiet=False):
    """Values and gradients, for arguments given as (whole tensor, placement...). `quiet` forbids communication."""
    wholes = [whole.clone().requires_grad_() for whole, *_ in arguments]
    given = [spread(whole, mesh, *placements).requires_grad_() for whole, *placements in arguments]
    expected = plain(*wholes)
    weights = torch.randn_like(expected)
    with Collectives() if quiet else torch.enable_grad() as mode:
        result = op(*given)
        placed = [R if placement.is_partial() else placement for placement in result.placements]
        grads = torch.autograd.grad(result, given, spread(weights, mesh, *placed))
    assert not quiet or mode.seen == []
    assert result.shape == expected.shape
    assert_close(result.full_tensor(), expected)
    assert_close([grad.full_tensor() for grad in grads], list(torch.autograd.grad(expected, wholes, weights)))
    with torch.no_grad():
        assert_close(op(*given).full_tensor(), expected)
    return result


def everywhere(op, plain, mesh):
    for rows, first, second in itertools.product((4, 5), (S0, S1, R, P), (R, S0)):
        agree(op, plain, mesh, (torch.randn(rows, 6), first), (torch.randn(6), second))


def rms(x, weight, eps=1e-3):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def rms_backward(grad, x, weight, rstd):
    scaled = grad * weight
    return rstd * (scaled - x * rstd**2 * (scaled * x).mean(-1)[:, None]), (grad * x * rstd).sum(0)


class Plain(Base):
    eps: float = 1e-3

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms(x, weight, self.eps)


class Written(Base):
    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
        return WithResiduals(x * rstd * weight, rstd)

    def backward(self, grad, x, weight, residuals):
        return rms_backward(grad, x, weight, residuals)


class Foreign(Base):
    """Nothing in it could run on a DTensor. It clones the weight, since FSDP cannot free what NumPy has seen."""

    def forward(self, x: Tensor, weight: Tensor) -> WithResiduals[Tensor, Tensor]:
        x, weight = x.detach().numpy(), weight.detach().clone().numpy()
        rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3)
        return WithResiduals(torch.from_numpy(x * rstd * weight), torch.from_numpy(rstd))

    def fake(self, x, weight):
        return WithResiduals(x.new_empty(x.shape), x.new_empty(x.shape[0], 1))

    def backward_cpu(self, grad, x, weight, residuals):
        arrays = (tensor.detach().clone().numpy() for tensor in (grad, x, weight, residuals))
        return tuple(map(torch.from_numpy, rms_backward(*arrays)))


class ByRows(Foreign):
    def sharding(self, x, weight):
        return [([S0, S0], [S0, R])]


class Product(Base):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def cpu(self, a, b):
        return torch.from_numpy(a.detach().numpy() @ b.detach().numpy())

    def sharding(self, a, b):
        return [([S0], [S0, R]), ([Shard(-1)], [R, Shard(-1)]), ([P], [S1, S0]), ([P], [P, R])]


def case_no_rule_gives_values_and_gradients(mesh):
    everywhere(Plain(), rms, mesh)
    agree(Plain(eps=2.0), lambda x, w: rms(x, w, 2.0), mesh, (torch.randn(4, 6), S0), (torch.randn(6), R))


def case_no_rule_does_not_gather_plain_code(mesh):
    for op in (Plain(), Written()):
        assert agree(op, rms, mesh, (torch.randn(4, 6), S0), (torch.randn(6), R), quiet=True).placements == (S0,)


def case_written_backward_with_residuals(mesh):
    everywhere(Written(), rms, mesh)


def case_opaque_kernels_are_replicated(mesh):
    everywhere(Foreign(), rms, mesh)
    with Collectives() as mode:
        result = Foreign.apply(spread(torch.randn(4, 6), mesh, S0), spread(torch.randn(6), mesh, R))
    assert result.placements == (R,) and len(mode.seen) == 1


def case_sharding_avoids_the_gather(mesh):
    for rows in (4, 5):
        result = agree(ByRows(), rms, mesh, (torch.randn(rows, 6), S0), (torch.randn(6), R), quiet=True)
        assert result.placements == (S0,)
    everywhere(ByRows(), rms, mesh)


def case_sharding_picks_among_strategies(mesh):
    for first, second, out in [(S0, R, S0), (R, S1, S1), (S1, S0, P), (P, R, P), (R, R, R)]:
        arguments = (torch.randn(4, 6), first), (torch.randn(6, 8), second)
        assert agree(Product(), torch.matmul, mesh, *arguments, quiet=True).placements == (out,)
    for rows, first, second in itertools.product((1, 5), (S0, S1, R, P), (S0, S1, R, P)):
        agree(Product(), torch.matmul, mesh, (torch.randn(rows, 3), first), (torch.randn(3, 7), second))


def case_two_dimensional_mesh(mesh):
    for shape in ((2, 1), (1, 2)):
        grid = init_device_mesh("cpu", shape)
        arguments = (torch.randn(5, 6), S0, S1), (torch.randn(6, 4), R, S0)
        assert agree(Product(), torch.matmul, grid, *arguments, quiet=True).placements == (S0, P)
        agree(Foreign(), rms, grid, (torch.randn(5, 6), S0, S1), (torch.randn(6), R, S0))


def case_reductions_across_shards(mesh):
    class Reduce(Base):
        how: str

        def forward(self, x: Tensor) -> Tensor:
            return {"avg": x.mean, "max": x.amax, "sum": x.sum}[self.how](0)

        def sharding(self, x):
            return [([Partial(self.how)], [S0])]

    for rows, (how, plain) in itertools.product(
        (4, 5), {"avg": torch.mean, "max": torch.amax, "sum": torch.sum}.items()
    ):
        agree(Reduce(how=how), lambda x, plain=plain: plain(x, 0), mesh, (torch.randn(rows, 3), S0))


def case_code_that_would_misread_a_shard(mesh):
    class Misread(Base):
        how: str

        def forward(self, x: Tensor) -> Tensor:
            out = x.clone()
            if self.how == "item":
                return x * x.argmax().item() + float(x.gt(0).sum())
            if self.how == "setitem":
                out[3] = 0
            if self.how == "view":
                out.narrow(0, 1, 2).mul_(3)
            if self.how == "plain":
                return torch.zeros(x.shape).add_(x) * torch.arange(3)
            return out.cumprod(0) + torch.arange(3)

    for how in ("item", "setitem", "view", "plain", "factory"):
        op = Misread(how=how)
        agree(op, op.forward, mesh, (torch.randn(4, 3), S0))


def case_written_backward_means_the_whole(mesh):
    class Clip(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x.clone()

        def backward(self, grad):
            return grad / grad.square().sum().item()

        def sharding(self, x):
            return [([S0], [S0])]

    agree(Clip(), Clip(), mesh, (torch.randn(4, 3), S0))


def case_save_means_the_whole(mesh):
    class Scale(Base):
        def forward(self, x: Tensor, by: NoGrad[Tensor]) -> Tensor:
            return x * by.sum()

        def save(self, by):
            return by.sum().item()

        def backward(self, grad, saved):
            return grad * saved

    by = torch.randn(4)
    agree(lambda x: Scale.apply(x, spread(by, mesh, S0)), lambda x: x * by.sum(), mesh, (torch.randn(4, 3), S0))


def case_second_derivatives(mesh):
    for op in (Plain(), Written()):
        x, weight = torch.randn(4, 6, requires_grad=True), torch.randn(6)
        found = []
        for f, a, b in ((rms, x, weight), (op, spread(x, mesh, S0).requires_grad_(), spread(weight, mesh, R))):
            (first,) = torch.autograd.grad(f(a, b).sin().sum(), a, create_graph=True)
            found += torch.autograd.grad(first.square().sum(), a)
        assert_close(found[1].full_tensor(), found[0], atol=1e-4, rtol=1e-4)


def case_writes_reach_the_shard(mesh):
    class Accumulate(Base):
        def forward(self, x: Mut[Tensor], y: Tensor) -> Mut[Tensor]:
            return x.mul_(y).sin_()

    class AccumulateForeign(Base):
        def forward(self, x: Mut[Tensor], y: Tensor) -> Mut[Tensor]:
            x.mul_(y)
            np.sin(x.detach().numpy(), out=x.detach().numpy())
            return x

    class AccumulateRows(AccumulateForeign):
        def sharding(self, x, y):
            return [([], [S0, S0])]

    for op, placement in itertools.product((Accumulate, AccumulateForeign, AccumulateRows), (S0, S1, R, P)):
        x, y = torch.randn(5, 4), torch.randn(5, 4)
        target = spread(x, mesh, placement)
        shard, version = target.to_local().data_ptr(), target._version
        assert op.apply(target, spread(y, mesh, S0)) is target
        assert (target.placements, target.to_local().data_ptr()) == ((placement,), shard)
        assert target._version > version
        assert_close(target.full_tensor(), (x * y).sin())
    for placement in (S0, S1, R, P):
        arguments = (torch.randn(5, 4), placement), (torch.randn(5, 4), S0)
        agree(lambda x, y: Accumulate.apply(x.clone(), y), lambda x, y: (x * y).sin(), mesh, *arguments)


@dataclasses.dataclass
class Shift:
    by: Tensor | None
    scale: float


class Pieces(NamedTuple):
    parts: list[Tensor]
    label: str


def case_rich_types(mesh):
    class Rich(Base):
        def forward(self, xs: list[Tensor], *, shift: Shift) -> Pieces:
            return Pieces([x * shift.scale + (0 if shift.by is None else shift.by) for x in xs], "done")

    class RichByRows(Rich):
        def sharding(self, xs, *, shift):
            return [([S0] * len(xs), [[S0] * len(xs), None if shift.by is None else R])]

    def plain(a, b, by):
        return a * 2 + by + (b * 2 + by) ** 2

    for op in (Rich(), RichByRows()):

        def call(a, b, by, op=op):
            pieces = op([a, b], shift=Shift(by, 2))
            assert pieces.label == "done"
            return pieces.parts[0] + pieces.parts[1] ** 2

        agree(call, plain, mesh, (torch.randn(5, 4), S0), (torch.randn(5, 4), S1), (torch.randn(4), S0))
        unused = (torch.randn(4, 4), S0)
        agree(lambda x, op=op: op([x, x], shift=Shift(None, 3)).parts[1], lambda x: 3 * x, mesh, unused)


def case_replicas_share_one_draw(mesh):
    class Drop(Base, random=True):
        def forward(self, x: Tensor) -> tuple[Tensor, NoGrad[Tensor]]:
            mask = torch.rand(x.shape) < 0.5
            return x * mask, mask

    class DropWritten(Drop):
        def backward(self, grad, result):
            return grad * result[1]

    class DropRows(Drop):
        def sharding(self, x):
            return [([S0, S0], [S0])]

    torch.manual_seed(dist.get_rank())
    for op, placement in itertools.product((Drop, DropWritten, DropRows), (S0, R)):
        x = spread(torch.ones(8, 8), mesh, placement).requires_grad_()
        result, mask = op.apply(x)
        result.sum().backward()
        both = [torch.empty(8, 8), torch.empty(8, 8)]
        dist.all_gather(both, result.full_tensor().detach())
        assert 0 < both[0].sum() < 64
        for other in (both[1], mask.full_tensor().float(), x.grad.full_tensor()):
            assert_close(other, both[0])


def case_effects_happen_once(mesh):
    log = []

    class Log(Base, effects=True):
        def forward(self, x: Tensor) -> None:
            log.append("begun")
            log.append(x.sum().item())

    Log.apply(spread(torch.arange(4.0), mesh, S0))
    assert log == ["begun", 6.0]


def case_plain_arguments(mesh):
    x, weight = spread(torch.randn(4, 6), mesh, S0), torch.randn(6)
    with pytest.raises(ArgumentError, match="x is a DTensor, but weight is a plain tensor"):
        Plain.apply(x, weight)
    with implicit_replication():
        assert_close(Foreign.apply(x, weight).full_tensor(), rms(x.full_tensor(), weight))
    scale = torch.tensor(2.0, requires_grad=True)
    Plain.apply(x, scale).sum().backward()
    assert type(scale.grad) is Tensor
    assert_close(scale.grad, rms(x.full_tensor(), 1).sum())


def case_faulty_rules(mesh):
    for pairs, message in [
        (None, "returned None"),
        ([S0], "as a strategy"),
        ([([S0], [S0, S0])], "2 placements for the arguments, which hold 1"),
        ([([S0, S0], [S0])], "2 placements for the results, which hold 1"),
        ([([Shard(3)], [S0])], r"for a result of shape"),
        ([([0], [0])], "as a placement"),
    ]:

        class Faulty(Base):
            def forward(self, x: Tensor) -> Tensor:
                return x * 2

            def sharding(self, x, pairs=pairs):
                return pairs

        with pytest.raises(ContractError, match=rf"Faulty\.sharding \(cases\.py:\d+\).*{message}"):
            Faulty.apply(spread(torch.ones(4, 4), mesh, S0))


def case_a_rule_follows_fields_and_redefinition(mesh):
    x = torch.randn(4, 4)
    for free in (1, 0):

        class Softmax(Base):
            dim: int = 0

            def forward(self, x: Tensor) -> Tensor:
                return x.softmax(self.dim)

            def sharding(self, x, free=free):
                return [([Shard(1 - self.dim)], [Shard(1 - self.dim)])] * free

        for dim in (0, 1):
            result = Softmax(dim=dim)(spread(x, mesh, Shard(1 - dim)))
            assert result.placements == (Shard(1 - dim) if free else R,)
            assert_close(result.full_tensor(), x.softmax(dim))


def case_register_sharding_comes_first(mesh):
    class Registered(Base):
        def forward(self, x: Tensor) -> Tensor:
            return x * 2

    register_sharding(torch.ops.two_ranks.registered.default)(lambda x: [([S1], [S1])])
    assert agree(Registered(), lambda x: x * 2, mesh, (torch.randn(4, 4), S0)).placements == (S1,)


def case_compiled(mesh):
    four = Plain(), Written(), Foreign(), ByRows()

    def model(x, weight, ops=four):
        return sum(op(x * n, weight) for n, op in enumerate(ops, 1))

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    agree(compiled, lambda x, w: model(x, w, [rms] * 4), mesh, (torch.randn(5, 6), S0), (torch.randn(6), R))


def case_compiled_writes(mesh):
    class Double(Base):
        def forward(self, x: Mut[Tensor]) -> None:
            x.mul_(2)

    class DoubleForeign(Base):
        def forward(self, x: Mut[Tensor]) -> None:
            x.numpy()[:] *= 2

    def function(x):
        Double.apply(x)
        DoubleForeign.apply(x)
        return x + 1

    x = torch.randn(5, 3)
    target = spread(x, mesh, S0)
    result = torch.compile(function, backend="aot_eager", fullgraph=True)(target)
    assert_close((target.full_tensor(), result.full_tensor()), (4 * x, 4 * x + 1))


def case_higher_order_op(mesh):
    class Twice(HigherOrderOp, namespace="two_ranks"):
        def forward(self, fn, x: Tensor) -> Tensor:
            return fn(fn(x))

    def function(x, weight):
        return Twice.apply(lambda t: Plain.apply(t, weight), x)

    agree(function, lambda x, w: rms(rms(x, w), w), mesh, (torch.randn(4, 6), S0), (torch.randn(6), R), quiet=True)


def case_compiled_by_inductor(mesh):
    compiled = torch.compile(lambda x, weight: ByRows.apply(x, weight), fullgraph=True)
    assert agree(compiled, rms, mesh, (torch.randn(4, 6), S0), (torch.randn(6), R)).placements == (S0,)


def case_process_group_argument(mesh):
    class AllReduce(Base):
        def forward(self, x: Tensor, group: ProcessGroup) -> Tensor:
            total = x.clone()
            dist.all_reduce(total, group=group)
            return total

        def fake(self, x, group):
            return torch.empty_like(x)

        def backward(self, grad, group):
            return self(grad, group)

    alone, _ = dist.new_subgroups(1)
    compiled = torch.compile(lambda x, group: AllReduce.apply(x, group), backend="aot_eager", fullgraph=True)
    for call, (group, size) in itertools.product((AllReduce.apply, compiled), ((dist.group.WORLD, 2), (alone, 1))):
        x = torch.arange(3.0, requires_grad=True)
        total = call(x, group)
        total.sum().backward()
        assert_close((total, x.grad), (x * size, torch.full((3,), float(size))))


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.linear, self.weight = norm, nn.Linear(6, 6), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return self.norm(self.linear(x), self.weight)


def trains_like_one_process(wrap):
    model = nn.Sequential(Block(Plain()), Block(Written()), Block(Foreign()))
    reference = copy.deepcopy(model)
    for block in reference:
        block.norm = rms
    trains_like(reference, model, wrap)


def trains_like(reference, model, wrap):
    wrapped = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (wrapped, reference)]
    for _ in range(3):
        batch = torch.randn(8, 6)
        for each, optimizer, x in zip((wrapped, reference), optimizers, (batch.chunk(2)[dist.get_rank()], batch)):
            optimizer.zero_grad()
            each(x).sin().mean().backward()
            optimizer.step()
    found = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    assert_close(found, list(reference.parameters()))


def case_ddp_trains(mesh):
    trains_like_one_process(nn.parallel.DistributedDataParallel)


def case_fsdp2_trains(mesh):
    def wrap(model):
        for block in model:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_like_one_process(wrap)


def case_fsdp2_shards_the_parameters_of_as_module(mesh):
    def wrap(model):
        fully_shard(model[1], mesh=mesh)  # One layer is a unit of its own, and the root holds the other.
        return fully_shard(model, mesh=mesh)

    reference = nn.Sequential(nn.Linear(6, 6), nn.RMSNorm(6, 1e-3), nn.Linear(6, 6), nn.RMSNorm(6, 1e-3))
    model = copy.deepcopy(reference)
    for index, op in ((1, Written()), (3, Foreign())):
        model[index] = as_module(op, weight=model[index].weight)
    trains_like(reference, model, wrap)
    assert model[1].weight.to_local().shape == model[3].weight.to_local().shape == (3,)


class Broadcasting(Base, gufunc="(n),(n)->(n)"):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = (tensor.detach().numpy() for tensor in (x, weight))
        return torch.from_numpy(np.cumsum(x * weight, -1))

    def backward_cpu(self, grad, x, weight):
        summed = torch.from_numpy(np.cumsum(grad.numpy()[..., ::-1], -1)[..., ::-1].copy())
        return summed * weight, summed * x


def case_gufunc(mesh):
    def plain(x, weight):
        return (x * weight).cumsum(-1)

    op = Broadcasting()
    for rows in (4, 5):
        assert agree(op, plain, mesh, (torch.randn(rows, 6), S0), (torch.randn(6), R), quiet=True).placements == (S0,)
    assert agree(op, plain, mesh, (torch.randn(4, 6), S0), (torch.randn(3, 1, 6), R), quiet=True).placements == (S1,)
    assert agree(op, plain, mesh, (torch.randn(4, 6), S0), (torch.randn(3, 4, 6), S1), quiet=True).placements == (S1,)
    agree(op, plain, mesh, (torch.randn(4, 6), S1), (torch.randn(6), S0))
    agree(op, plain, mesh, (torch.randn(4, 6), P), (torch.randn(1, 6), R))
    with pytest.raises(ArgumentError, match="n is 6 in x, but is 3 here"):  # as it is in each shard of x
        op(spread(torch.randn(4, 6), mesh, S1), spread(torch.randn(3), mesh, R))


class Tail(Base):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x[..., 1:]


class ShardedTail(Tail, gufunc="(n)->(m)"):
    pass


def case_views(mesh):
    for op, placement in itertools.product((Tail(), ShardedTail()), (R, S0)):
        whole = torch.randn(4, 3)
        agree(op, lambda x: x[:, 1:], mesh, (whole, placement))
        x = spread(whole, mesh, placement)
        op(x).mul_(2)
        assert_close(x.full_tensor(), whole * torch.tensor([1, 2, 2]))
        with pytest.raises(RuntimeError, match="is a view and"):
            op(x.requires_grad_() * 1).mul_(2)


class Logged(Base, effects=True):
    def forward(self, x: Tensor) -> View[Tensor]:
        return x


class LoggedTail(Tail, effects=True):
    def fake(self, x):
        return x[..., 1:]


class NumPyTail(Tail):
    def forward(self, x: Tensor) -> View[Tensor]:
        return torch.from_numpy(x.numpy()[..., 1:])

    def backward(self, grad):
        return torch.cat([torch.zeros_like(grad[..., :1]), grad], -1)


def case_views_of_gathered_arguments(mesh):
    class WithFake(NumPyTail):
        def fake(self, x):
            return x[..., 1:]

    for (op, start), placement in itertools.product([(Logged(), 0), (LoggedTail(), 1), (WithFake(), 1)], (R, S0)):
        whole = torch.randn(4, 3)
        agree(op, lambda x: x[:, start:], mesh, (whole, placement))  # noqa: B023
        op(x := spread(whole, mesh, placement)).mul_(2)
        whole[:, start:] *= 2
        assert_close(x.full_tensor(), whole)
        with pytest.raises(RuntimeError, match="is a view and"):
            op(x.requires_grad_() * 1).mul_(2)
    with pytest.raises(MissingRuleError, match=r"(?s)cannot return this View of a DTensor.*Write a `fake`"):
        NumPyTail.apply(spread(whole, mesh, S0))


class Exp(Base, gufunc="()->()"):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    def backward_cpu(self, grad, result):
        return grad * result


class ExpOfSaved(Exp):
    def backward_cpu(self, grad, x):
        return grad * x.exp()


def case_later_writes_to_saved_shards(mesh):
    for op, is_result_written in itertools.product((Exp, ExpOfSaved), (True, False)):
        x = spread(torch.zeros(4), mesh, S0).requires_grad_()
        result = op.apply(argument := x * 1)
        (result if is_result_written else argument).add_(1)
        if is_result_written == (op is Exp):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                result.sum().backward()
        else:
            assert_close(torch.autograd.grad(result.sum(), x)[0].full_tensor(), torch.ones(4))
