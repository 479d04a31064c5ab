"""Reading what `sharding` returns, and choosing the placements for one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._dispatch.operator import Operator
from .._errors import ContractError, place_of
from .._lower.signature import Flat, map_slots, pick
from .._torch import distributed
from .._torch.distributed import DTensor, Mesh, Placement, Placements
from .._types.kind import Arity, describe


class Strategy(NamedTuple):
    """How the op may be split over one dimension of the mesh."""

    results: Sequence[Placement] | None
    """None where all are replicated, however many there are."""
    arguments: Sequence[Placement]


class MeshPlan(NamedTuple):
    """A strategy for each dimension of the mesh."""

    mesh: Mesh
    strategies: Sequence[Strategy]

    def of_argument(self, index: int) -> Placements:
        return tuple(strategy.arguments[index] for strategy in self.strategies)

    def of_gradient(self, index: int) -> Placements:
        """Where the work is split, the gradient of a replicated argument is Partial: each rank has one term of it."""
        api = distributed.api()
        return tuple(
            api.Replicate() if own.is_partial() else api.Partial() if own.is_replicate() and is_split(each) else own
            for own, each in zip(self.of_argument(index), self.strategies)
        )


def is_split(strategy: Strategy) -> bool:
    return not all(placement.is_replicate() for placement in strategy.arguments)


def argument_slots(operator: Operator) -> list[int]:
    """In the order of `forward`'s parameters, which a written schema need not keep."""
    return [slot for argument in operator.signature.arguments for slot in argument.slots]


def whole(tensors: Sequence[DTensor]) -> MeshPlan:
    mesh = tensors[0].device_mesh
    return MeshPlan(mesh, [Strategy(None, [distributed.api().Replicate()] * len(tensors))] * mesh.ndim)


def refuse(operator: Operator, problem: str, remedy: str) -> ContractError:
    return ContractError(f"{operator.title}.sharding ({place_of(operator.definition.sharding)}) {problem}.\n{remedy}.")


def _entries(operator: Operator, given: object) -> Iterator[Placement]:
    if isinstance(given, list | tuple):
        for entry in given:
            yield from _entries(operator, entry)
    elif isinstance(given, distributed.api().Placement):
        yield given
    elif given is not None:
        raise refuse(operator, f"returned {describe(given)} as a placement", "Use Shard(dim), Replicate() or Partial()")


def _read(operator: Operator, flat: Flat, pair: Any) -> Strategy:
    if not (isinstance(pair, list | tuple) and len(pair) == 2):
        remedy = "Return a list of pairs: ([placements of the results], [placements of the arguments])"
        raise refuse(operator, f"returned {describe(pair)} as a strategy", remedy)
    results, arguments = (list(_entries(operator, side)) for side in pair)
    slots = [slot for slot in argument_slots(operator) if operator.signature.slots[slot].column.is_tensor]
    has_lists = any(operator.signature.slots[slot].column.arity is Arity.MANY for slot in slots)
    if len(arguments) == len(slots) and not has_lists:  # it may name an optional tensor that is absent
        arguments = [placement for placement, slot in zip(arguments, slots) if flat[slot] is not None]
    tensors = pick(flat, slots)
    if len(arguments) != len(tensors):
        problem = f"gave {len(arguments)} placements for the arguments, which hold {len(tensors)} tensors"
        raise refuse(operator, problem, "Give one for each tensor, in the order of forward's parameters")
    return Strategy(results, [normalised(placement, tensor.ndim) for placement, tensor in zip(arguments, tensors)])


def normalised(placement: Placement, rank: int) -> Placement:
    is_negative = placement.is_shard() and -rank <= placement.dim < 0
    return distributed.api().Shard(placement.dim + rank) if is_negative else placement


def pieces(mesh: Mesh, placements: Placements) -> dict[int, int]:
    """For each dimension of a tensor that is sharded, into how many pieces."""
    found: dict[int, int] = {}
    for index, placement in enumerate(placements):
        if placement.is_shard():
            found[placement.dim] = found.get(placement.dim, 1) * mesh.size(index)
    return found


def is_even(plan: MeshPlan, tensors: Sequence[DTensor]) -> bool:
    cuts = [pieces(plan.mesh, plan.of_argument(index)) for index in range(len(tensors))]
    return all(tensor.shape[dim] % count == 0 for tensor, cut in zip(tensors, cuts) for dim, count in cut.items())


def _cost(plan: MeshPlan, tensors: Sequence[DTensor]) -> tuple[float, int]:
    """The cost of the communication, and then the number of arguments that move."""
    total, moved = 0.0, 0
    for index, tensor in enumerate(tensors):
        wanted = plan.of_argument(index)
        fits = all(0 <= d < tensor.ndim and tensor.shape[d] >= n for d, n in pieces(plan.mesh, wanted).items())
        if not fits or any(new.is_partial() and new != old for new, old in zip(wanted, tensor.placements)):
            return math.inf, 0
        if wanted != tensor.placements:
            total, moved = total + distributed.move_cost(tensor, wanted), moved + 1
    results = (placement for strategy in plan.strategies for placement in strategy.results or ())
    if any(getattr(placement, "reduce_op", None) == "avg" for placement in results) and not is_even(plan, tensors):
        return math.inf, 0  # the mean of the shards' means is not the mean
    return total, moved


def has_rule(operator: Operator) -> bool:
    return operator.definition.sharding is not None or operator.definition.options.gufunc is not None


def _strategies(operator: Operator, flat: Flat) -> list[Strategy]:
    """Those that `sharding` returns, or else those that follow from `gufunc=`."""
    rule = operator.definition.sharding
    if rule is None:
        from .._gufunc import sharding

        return [Strategy(*pair) for pair in sharding.strategies(operator, flat)]
    args, kwargs = operator.signature.rebuild(map_slots(distributed.spec_of, flat))
    pairs = rule(operator.instance(flat), *args, **kwargs)
    if pairs is None:
        raise refuse(operator, "returned None", "Return a list of pairs: (results' placements, arguments' placements)")
    return [_read(operator, flat, pair) for pair in pairs]


def cheapest(operator: Operator, flat: Flat) -> MeshPlan:
    """Among what the op's rule accepts. To replicate everything is always right, so it need not be listed."""
    tensors = pick(flat, argument_slots(operator))
    last_resort = whole(tensors)
    strategies = [*_strategies(operator, flat), last_resort.strategies[0]]
    mesh = last_resort.mesh
    plans = [MeshPlan(mesh, chosen) for chosen in itertools.product(strategies, repeat=mesh.ndim)]
    in_place = (plan for plan in plans if all(plan.of_argument(i) == t.placements for i, t in enumerate(tensors)))
    for plan in in_place:
        if _cost(plan, tensors) == (0, 0):
            return plan
    cost, position = min((_cost(plan, tensors), position) for position, plan in enumerate(plans))
    return plans[position] if cost[0] < math.inf else last_resort
