"""The `sharding` rule that a signature gives: the op may be split along any leading dimension."""

from __future__ import annotations

from .._dispatch.operator import Operator
from .._lower.signature import Flat, pick
from .._torch import distributed
from .._torch.distributed import Placement
from . import shapes, signature


def strategies(operator: Operator, flat: Flat) -> list[tuple[list[Placement], list[Placement]]]:
    """Pairs of placements, for the returns and for the arguments. An argument that is broadcast is replicated."""
    if operator.signature.handles:  # an Opaque residual cannot be split
        return []
    core, leading, api = signature.of(operator), shapes.check(operator, flat).leading, distributed.api()
    operands = {operand.position: operand for operand in core.arguments}
    own = [
        shapes.split(tensor.shape, operands[slot])[0] if slot in operands else ()  # a workspace is replicated
        for argument in operator.signature.arguments
        for slot in argument.slots
        for tensor in pick(flat, [slot])
    ]

    def placement(sizes: shapes.Shape, dim: int) -> Placement:
        dim -= len(leading) - len(sizes)
        return api.Replicate() if dim < 0 or shapes.holds(sizes[dim] == 1) else api.Shard(dim)

    return [
        ([api.Shard(dim) for _ in core.results + core.residuals], [placement(sizes, dim) for sizes in own])
        for dim, size in enumerate(leading)
        if not shapes.holds(size == 1)
    ]


def check_shards(operator: Operator, flat: Flat, returns: Flat) -> None:
    """That the returns of a call on local shards have the leading dimensions along which they are put together."""
    core = signature.of(operator)
    shapes.check_results(core, shapes.check(operator, flat), core.results + core.residuals, returns)
