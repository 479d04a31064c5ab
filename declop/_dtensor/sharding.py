"""Calls with DTensor arguments.

A `sharding` rule, written or from `gufunc=`, runs the op on local shards. Without one, `forward` runs on the DTensors
themselves. Where that cannot be right, the arguments are replicated, which is always correct but costs the most.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compile import invalidation
from .._dispatch import aliasing, kernels, mutation
from .._dispatch.operator import Operator
from .._errors import ArgumentError
from .._lower.signature import Flat, map_slots, pick, tensors_in
from .._torch import autograd, distributed, keys
from .._torch.distributed import DTensor, Mesh, is_dtensor
from . import placements, plain_code, shards
from .placements import MeshPlan

_T = TypeVar("_T")
Gradients = Sequence[Tensor | None]
Vjp = Callable[[Sequence[Tensor], Gradients], Gradients]


serves = distributed.is_class


def is_registered(operator: Operator, kind: type) -> bool:
    """Whether torch's `register_sharding` has been used on the op. Then DTensor's own dispatch serves it."""
    return serves(kind) and distributed.has_rule(operator.overload)


def at_dtensor(operator: Operator, owner: Any, flat: Flat) -> Flat:
    with autograd.modes(False, False), keys.without_autocast():
        flat = _distributed(operator, flat)
        definition, tensors = operator.definition, pick(flat, placements.argument_slots(operator))
        if placements.has_rule(operator):
            return shards.run(operator, flat, placements.cheapest(operator, flat))
        is_whole = all(placement.is_replicate() for tensor in tensors for placement in tensor.placements)
        may_repeat = definition.has_body and not (definition.is_random or definition.options.effects)
        # An Opaque residual must hold plain tensors, since backward may need whole ones.
        returns = _forward(operator, flat) if may_repeat and not (is_whole or operator.signature.handles) else None
        return shards.run(operator, flat, placements.whole(tensors)) if returns is None else returns


def at_autograd(operator: Operator, flat: Flat) -> Flat | None:
    """Run the call on local shards above autograd, so that backward runs on them too. None if that is not valid."""
    tensors, definition = tensors_in(flat), operator.definition
    kind = next((type(tensor) for tensor in tensors if is_dtensor(tensor)), None)
    if kind is None or not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return None
    parts = (part for parameter in definition.parameters for part in parameter.kind.walk())
    is_annotated = any(getattr(part, "cls", None) is kind for part in parts)
    if is_registered(operator, kind) or kernels.candidates(operator, kind) or is_annotated:
        return None
    if not all(map(is_dtensor, tensors)):  # so that a plain tensor gets a plain gradient
        return operator.call(_distributed(operator, flat))
    has_kernel = keys.backend_of(tensors) in definition.backward_kernels
    # A written `backward` may mean something else on a shard, as one that clips by the norm does.
    if definition.options.surrogate or (definition.backward and not has_kernel):
        return None
    if placements.has_rule(operator):
        plan = placements.cheapest(operator, flat)
        if _is_transposable(operator, plan):
            return shards.run(operator, flat, plan)
    whole = placements.whole(pick(flat, placements.argument_slots(operator)))
    return shards.run(operator, flat, whole) if definition.is_random or definition.options.effects else None


def _is_transposable(operator: Operator, plan: MeshPlan) -> bool:
    """Whether the gradients of the shards add up to the gradient of the whole."""
    signature = operator.signature
    columns = [column for column in signature.result.columns if column.is_tensor and not column.structural]
    is_fixed = all(column.type == "Tensor" for column in columns)
    for strategy in filter(placements.is_split, plan.strategies):
        results = strategy.results or ()
        results = [p for p, column in zip(results, columns) if column.differentiable] if is_fixed else results
        if not all(p.is_shard() or getattr(p, "reduce_op", "") in ("sum", "avg") for p in results):
            return False
        if any(p.is_partial() and p.reduce_op != "sum" for p in strategy.arguments):
            return False
    return not signature.differentiable_updated


def gradients(vjp: Vjp, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
    """A backward pass on DTensors, or else on whole tensors."""
    mesh = next(tensor.device_mesh for tensor in (*grads, *saved) if is_dtensor(tensor))  # type: ignore[union-attr]
    guarded = saved if torch.is_grad_enabled() else [plain_code.without_pointer(tensor) for tensor in saved]
    found = plain_code.attempt(lambda: vjp(guarded, grads))
    if found is None:
        found = vjp([_whole(tensor) for tensor in saved], [_whole(grad) for grad in grads])
    return [grad if grad is None else _replicated(grad, mesh) for grad in found]


def save(run: Callable[[Flat], _T], slots: Flat) -> _T:
    """Run `save` on these slots: on the DTensors if it can, or else on whole tensors."""
    if not concerns(tensors_in(slots)):
        return run(slots)
    found = plain_code.attempt(lambda: [run(slots)])
    return found[0] if found else run(map_slots(_whole, slots))


def concerns(grads: Gradients) -> bool:
    return any(map(is_dtensor, grads))


def _whole(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    return distributed.moved(tensor, [distributed.api().Replicate()] * tensor.device_mesh.ndim).to_local()


def _replicated(tensor: Tensor, mesh: Mesh) -> DTensor:
    if is_dtensor(tensor):
        return tensor
    return distributed.api().DTensor.from_local(tensor if torch.is_grad_enabled() else tensor.detach(), mesh)


def _distributed(operator: Operator, flat: Flat) -> Flat:
    """The arguments, all as DTensors on one mesh. As for torch's own ops, a scalar may be a plain tensor."""
    named = [(a.parameter.name, tensor) for a in operator.signature.arguments for tensor in a.tensors(flat)]
    first, mesh = next((name, tensor.device_mesh) for name, tensor in named if is_dtensor(tensor))  # type: ignore[attr-defined]
    for name, tensor in named:
        if is_dtensor(tensor) and tensor.device_mesh != mesh:  # type: ignore[attr-defined]
            problem = f"{first} and {name} are DTensors on different meshes"
            raise ArgumentError(f"{operator.title}: {problem}.\nPut them on the same one.")
        if not (is_dtensor(tensor) or tensor.numel() == 1 or distributed.allows_plain()):
            remedy = f"If every rank has the same {name}, pass DTensor.from_local({name}, mesh)."
            raise ArgumentError(f"{operator.title}: {first} is a DTensor, but {name} is a plain tensor.\n{remedy}")
    if not distributed.is_member(mesh):
        remedy = "Call the op on its ranks only."
        raise ArgumentError(f"{operator.title}: this rank is not in the mesh of {first}.\n{remedy}")
    return map_slots(lambda tensor: _replicated(tensor, mesh), flat)


def _forward(operator: Operator, flat: Flat) -> Flat | None:
    """`forward` on the DTensors. It writes to copies, since it may turn out halfway that it needs whole tensors."""
    mutable, mesh = operator.signature.mutable, tensors_in(flat)[0].device_mesh
    invalidation.note_traced(operator)
    if mutable:
        mutation.refuse_overlap(operator, flat, [True] * len(pick(flat, mutable)), "run on DTensors")
    given = map_slots(plain_code.without_pointer, map_slots(torch.clone, flat, mutable))
    returns = plain_code.attempt(lambda: operator.run(operator.definition.forward, given))
    if returns is None:
        return None
    for target, value in zip(pick(flat, mutable), pick(given, mutable)):
        shards.write(target, value)
    returns = aliasing.clone_unless_view(returns, tensors_in(flat), operator.signature.views)
    results = [distributed.rewrapped(_replicated(result, mesh)) for result in shards.results_of(operator, returns)]
    return shards.with_results(operator, returns, results)
