"""Running an op on each rank's own shards. Every step is one that autograd can follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Size, Tensor

from .._dispatch import mutation
from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._lower.signature import Flat, fill, pick
from .._torch import distributed, memory, shared_versions, tracing
from .._torch.distributed import DTensor, Placements
from . import gathered_views, placements
from .placements import MeshPlan


def _data_returns(operator: Operator) -> list[int]:
    """The returns that hold data. The one that encodes non-tensor values stays a plain tensor."""
    return [index for index, column in enumerate(operator.signature.returns) if not column.structural]


def results_of(operator: Operator, returns: Flat) -> list[Tensor]:
    return pick(returns, _data_returns(operator))


def with_results(operator: Operator, returns: Flat, results: Sequence[Tensor]) -> Flat:
    return fill(returns, results, _data_returns(operator))


def run(operator: Operator, flat: Flat, plan: MeshPlan) -> Flat:
    signature, slots = operator.signature, placements.argument_slots(operator)
    tensors = pick(flat, slots)
    is_written = [slot in signature.mutable for slot in slots for _ in pick(flat, [slot])]
    shapes = None if placements.is_even(plan, tensors) else _global_shapes(operator, flat)
    if shapes == []:
        plan, shapes = placements.whole(tensors), None
    # Replicas of a random op would draw different numbers. Along these mesh dimensions, all get the first rank's.
    replicated = [dim for dim, each in enumerate(plan.strategies) if not placements.is_split(each)]
    synced = replicated if operator.definition.is_random else []
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    moves = [tensor.placements != plan.of_argument(index) for index, tensor in enumerate(tensors)]
    copied = [written and (is_tracked or bool(synced) or moving) for written, moving in zip(is_written, moves)]
    if any(copied):
        mutation.refuse_overlap(operator, flat, [c for c, w in zip(copied, is_written) if w], "be redistributed")

    def counting_writes(other: Tensor, tensor: Tensor) -> Tensor:
        """The op's node may save shards. Compiled code has no writes left to count."""
        is_needed = is_tracked and not tracing.has_no_data(memory.parts(tensor))
        return shared_versions.with_version_of(other, tensor) if is_needed else tensor

    shards = []
    for index, tensor in enumerate(tensors):
        moved = distributed.moved(tensor, plan.of_argument(index))
        shard = moved.to_local(grad_placements=_summed(plan.of_gradient(index), synced))
        shards.append(shard.clone() if copied[index] else counting_writes(tensor, shard))
    returns = operator.call(local := fill(flat, shards, slots))
    if operator.definition.sharding is None and any(map(placements.is_split, plan.strategies)):
        from .._gufunc import sharding

        sharding.check_shards(operator, local, returns)

    for index, (tensor, shard) in enumerate(zip(tensors, shards)):
        if copied[index]:
            write(tensor, _assemble(shard, plan, plan.of_argument(index), tensor.shape, synced))
    results = results_of(operator, returns)
    placed = _result_placements(operator, flat, plan, results)
    wholes = [_assemble(each, plan, placed[i], shapes[i] if shapes else None, synced) for i, each in enumerate(results)]
    assembled = with_results(operator, returns, list(map(counting_writes, results, wholes)))
    if not signature.views or placements.has_rule(operator):
        return assembled
    gathered = list(itertools.compress(zip(tensors, shards), moves))
    return gathered_views.of_arguments(operator, flat, gathered, returns, assembled)


def write(target: DTensor, value: DTensor) -> None:
    """Give a DTensor a new value, and leave its placements as they are."""
    if not any(placement.is_partial() for placement in target.placements):
        target.copy_(distributed.moved(value, target.placements))
        return
    # Nothing can be redistributed to Partial. One term of a sum holds the value; every term of a mean or a maximum.
    whole = [distributed.api().Replicate() if each.is_partial() else each for each in target.placements]
    summed = [dim for dim, each in enumerate(target.placements) if getattr(each, "reduce_op", "") == "sum"]
    value = distributed.moved(value, whole)
    if torch.is_grad_enabled() and (value.requires_grad or target.requires_grad):
        target.copy_(value)
    else:
        distributed.shard_of(target).copy_(_from_first(distributed.shard_of(value), target.device_mesh, summed))


def _summed(given: Placements, dims: Sequence[int]) -> Placements:
    return tuple(distributed.api().Partial() if dim in dims else own for dim, own in enumerate(given))


def _from_first(shard: Tensor, mesh: distributed.Mesh, dims: Sequence[int]) -> Tensor:
    """The shard on the first rank of these mesh dimensions, and zeros elsewhere, so that a sum broadcasts it."""
    if not dims:
        return shard
    is_first = not any(mesh.get_coordinate()[dim] for dim in dims)
    return torch.where(shard.new_full((), is_first, dtype=torch.bool), shard, shard.new_zeros(()))


def _assemble(shard: Tensor, plan: MeshPlan, placed: Placements, shape: Size | None, synced: list[int]) -> DTensor:
    layout = {} if shape is None else {"shape": shape, "stride": _strides_like(shard, shape)}
    term = _from_first(shard.to(torch.uint8) if synced and shard.dtype is torch.bool else shard, plan.mesh, synced)
    if term.requires_grad:
        # DTensor hands each rank the whole gradient of a mean over ranks, of which each has only a share.
        count = math.prod(plan.mesh.size(dim) for dim, p in enumerate(placed) if getattr(p, "reduce_op", "") == "avg")
        term = term if count == 1 else term.detach() + (term - term.detach()) / count
    tensor = distributed.api().DTensor.from_local(term, plan.mesh, _summed(placed, synced), **layout)
    return tensor.redistribute(placements=placed).to(shard.dtype) if synced else tensor


def _strides_like(shard: Tensor, shape: Size) -> tuple[int, ...]:
    """Dense strides for the whole, in the order of the shard's."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if shard.is_contiguous() else shard.dim_order()):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _global_shapes(operator: Operator, flat: Flat) -> list[Size] | None:
    """Shards of unequal size do not show the size of the whole, so the fake must. Empty where there is no fake."""
    slots = placements.argument_slots(operator)
    try:
        with distributed.untraced_fakes(pick(flat, slots)) as fakes:
            return [result.shape for result in results_of(operator, operator.call(fill(flat, fakes, slots)))] or None
    except MissingRuleError:
        return []


def _result_placements(operator: Operator, flat: Flat, plan: MeshPlan, results: Sequence[Tensor]) -> list[Placements]:
    signature, columns = operator.signature, []
    for strategy in plan.strategies:
        given = [distributed.api().Replicate()] * len(results) if strategy.results is None else strategy.results
        if operator.definition.sharding is None:  # they are all alike, and an optional result may be absent
            given = given[: len(results)]
        if len(given) != len(results):
            residuals = ", and then the residuals" if signature.residuals else ""
            mutated = "; a returned Mut argument takes none" if signature.result.aliases else ""
            problem = f"gave {len(given)} placements for the results, which hold {len(results)} tensors"
            raise placements.refuse(operator, problem, f"Give one for each tensor of the result{residuals}{mutated}")
        columns.append([placements.normalised(placement, result.ndim) for placement, result in zip(given, results)])
        for placement, result in zip(columns[-1], results):
            if placement.is_shard() and not 0 <= placement.dim < result.ndim:
                problem = f"gave {placement!r} for a result of shape {tuple(result.shape)}"
                raise placements.refuse(operator, problem, "Correct the dimension")
    return list(zip(*columns))
