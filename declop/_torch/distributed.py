"""DTensor. Its package is slow to import, so nothing here loads it: whoever has a DTensor already has."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import C, T, tracing

DTensor: TypeAlias = Any
Mesh: TypeAlias = Any
Placement: TypeAlias = Any
Placements: TypeAlias = tuple[Placement, ...]
"""One for each dimension of the mesh."""

_API = "torch.distributed.tensor._api"


def api() -> Any:
    """The package with DTensor and the placements."""
    return sys.modules["torch.distributed.tensor"]


def is_class(kind: type) -> bool:
    """Only DTensor itself: a subclass has a `__torch_dispatch__` that ends in a call with plain DTensors."""
    return kind.__name__ == "DTensor" and kind is getattr(sys.modules.get(_API), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return is_class(type(value))


def spec_of(tensor: DTensor) -> Any:
    """What `register_sharding` passes in a tensor's place."""
    return tensor._spec


def has_rule(overload: object) -> bool:
    """Whether somebody has registered the op with DTensor directly."""
    dispatcher = api().DTensor._op_dispatcher
    propagator = dispatcher.sharding_propagator
    tables = propagator.op_strategy_funcs, propagator.op_single_dim_strategy_funcs, propagator.op_to_rules
    return any(overload in table for table in (*tables, dispatcher._custom_op_handlers))


def is_member(mesh: Mesh) -> bool:
    return bool(mesh._is_current_rank_part_of_mesh())


def move_cost(tensor: DTensor, placements: Placements) -> float:
    """DTensor's own estimate of a redistribution."""
    spec = tensor._spec
    meta = spec.tensor_meta
    # Costs over symbolic sizes could not be compared without guards.
    meta = meta._replace(shape=torch.Size(tracing.hint(size) or 1024 for size in meta.shape))
    before, after = (type(spec)(spec.mesh, given, tensor_meta=meta) for given in (spec.placements, placements))
    return float(api()._collective_utils.redistribute_cost(before, after))


def rewrapped(tensor: DTensor) -> DTensor:
    """Another DTensor around the same shard, with no history."""
    return type(tensor)(tensor._local_tensor, tensor._spec, requires_grad=False)


def moved(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """Without grad mode, torch 2.11 cannot redistribute a tensor that needs a gradient."""
    if tensor.placements == tuple(placements):
        return tensor
    return (tensor if torch.is_grad_enabled() else rewrapped(tensor)).redistribute(placements=placements)


def shard_of(tensor: DTensor) -> Tensor:
    shard: Tensor = tensor._local_tensor
    return shard


allows_plain = C._get_dtensor_allow_implicit_replication


@contextlib.contextmanager
def plain_as_replicated() -> Iterator[None]:
    """Unlike torch's `implicit_replication`, this can be nested."""
    before = allows_plain()
    C._set_dtensor_allow_implicit_replication(True)
    try:
        yield
    finally:
        C._set_dtensor_allow_implicit_replication(before)


@contextlib.contextmanager
def untraced_fakes(tensors: Sequence[DTensor]) -> Iterator[list[Tensor]]:
    """Fake tensors with the global shapes. Nothing that the block does with them enters a graph."""
    mode = T._guards.detect_fake_mode([shard_of(tensor) for tensor in tensors]) or T._subclasses.FakeTensorMode()
    with T.utils._python_dispatch._disable_current_modes(), mode:
        yield list(map(tracing.empty_like, tensors))
