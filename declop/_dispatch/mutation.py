"""Arguments that are written in place.

Where autograd cannot record a write to the argument itself (`_autograd/in_place.py`), the kernel writes to a copy, and
`copy_` brings the new value back. So views, lists and several results all work as they do for any in-place op.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, fill, map_distinct, pick, tensors_in
from .._torch import autograd, keys, memory, tracing, transforms
from . import aliasing, shared_results
from .operator import Operator


def at_in_place(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """Count the write, however the kernel makes it."""
    autograd.bump_versions(pick(flat, operator.signature.mutable))
    with keys.below_in_place():
        return operator.redispatch(key_set & keys.after("ADInplaceOrView"), flat)


def at_lazy_view(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """Conjugate and negative views are resolved for the kernel, and what it writes is written through them."""
    together = _resolved_together(operator, flat)
    resolved = map_distinct(lambda t: together[id(t)] if id(t) in together else t.resolve_conj().resolve_neg(), flat)
    returns = operator.redispatch(key_set - keys.key_set("Conjugate", "Negative"), resolved)
    if operator.signature.views:
        returns = shared_results.through_lazy_views(operator, flat, resolved, returns)
    for view, plain in zip(*(pick(slots, operator.signature.mutable) for slots in (flat, resolved))):
        if view is not plain:
            view.copy_(plain)
            if tracing.has_no_data([view]):
                from .._torch import inductor_writes

                inductor_writes.note_lazy_write(view)
    return returns


def _resolved_together(operator: Operator, flat: Flat) -> dict[int, Tensor]:
    """By `id`, views of one resolved copy for arguments that overlap a written one, so that they see its writes."""
    found: dict[int, Tensor] = {}
    distinct, written = {id(t): t for t in tensors_in(flat)}.values(), pick(flat, operator.signature.updated)
    for storage in set(map(memory.storage_identity, written)) - {None}:
        group = [tensor for tensor in distinct if memory.storage_identity(tensor) == storage]
        is_written = [any(tensor is other for other in written) for tensor in group]
        if not any(t.is_conj() or t.is_neg() for t in group) or aliasing.find_overlap(group, is_written) is None:
            continue
        if len({(t.dtype, t.is_conj(), t.is_neg()) for t in group}) > 1 or tracing.has_no_data(group):
            refuse_overlap(operator, flat, [True] * len(written), "resolve a conjugate or negative view")
        length = group[0].untyped_storage().nbytes() // group[0].itemsize
        whole = group[0].as_strided([length], [1], 0).resolve_conj().resolve_neg()
        found |= {id(t): whole.as_strided(t.shape, t.stride(), t.storage_offset()) for t in group}
    return found


def tracked(operator: Operator, flat: Flat, is_dual: bool) -> list[bool]:
    """For each `Mut` tensor, whether autograd has to know of its new value."""
    signature = operator.signature
    flags = [
        tensor.requires_grad
        or (
            autograd.is_inexact(tensor)
            if slot in signature.differentiable
            else is_dual and autograd.has_tangent(tensor)
        )
        for slot in signature.updated
        for tensor in pick(flat, [slot])
    ]
    if any(flags):
        refuse_overlap(operator, flat, flags, "be differentiated")
    return flags


def refuse_overlap(
    operator: Operator, flat: Flat, copied: Sequence[bool], purpose: str, among: Sequence[Tensor] | None = None
) -> None:
    """A derivative or a graph would not see the kernel's writes through another argument, or one of `among`."""
    signature, tensors = operator.signature, tensors_in(flat)
    if not transforms.active() and len(set(map(memory.storage_identity, tensors))) == len(tensors):
        return
    remaining = iter(copied)
    found = [
        (argument.parameter.name, tensor, slot in signature.updated and next(remaining))
        for argument in signature.arguments
        for slot in argument.slots
        for tensor in pick(flat, [slot])
    ]
    found = [each for each in found if each[2] or among is None or any(each[1] is other for other in among)]
    pair = aliasing.find_overlap([tensor for _, tensor, _ in found], [flag for _, _, flag in found])
    if pair is not None:
        first, second = (found[index][0] for index in sorted(pair))
        if first == second:
            raise ContractError(
                f"{operator.title} cannot {purpose} when two tensors in {first} overlap in memory, "
                "since it writes to them.\nPass each tensor once."
            )
        raise ContractError(
            f"{operator.title} cannot {purpose} when {first} and {second} overlap in memory, "
            "since it writes to one of them.\nPass a clone of the one that it only reads."
        )


def sharing_with_writes(operator: Operator, flat: Flat, saved: Sequence[int]) -> dict[int, Tensor]:
    """By `id`, each `saved` argument that shares its storage, and so its version counter, with a written one."""
    written = pick(flat, operator.signature.mutable)
    storages = {memory.storage_identity(transforms.innermost(tensor)) for tensor in written} - {None}
    read = [slot for slot in saved if slot not in operator.signature.mutable]
    return {id(t): t for t in pick(flat, read) if memory.storage_identity(transforms.innermost(t)) in storages}


def apart_from_writes(operator: Operator, flat: Flat, saved: Sequence[int]) -> Flat:
    """With a clone of each of those."""
    shared, mutable = sharing_with_writes(operator, flat, saved), operator.signature.mutable
    if not shared:
        return flat
    refuse_overlap(operator, flat, [True] * len(pick(flat, mutable)), "be differentiated", list(shared.values()))
    read = [slot for slot in saved if slot not in mutable]
    return map_distinct(lambda tensor: tensor.clone() if id(tensor) in shared else tensor, flat, read)


def with_copies(operator: Operator, flat: Flat, copied: Sequence[bool]) -> Flat:
    if not any(copied):
        return flat
    mutable = operator.signature.updated
    return fill(flat, [t.clone() if flag else t for t, flag in zip(pick(flat, mutable), copied)], mutable)


def with_new_scratch(operator: Operator, flat: Flat) -> Flat:
    """For a run of `forward` under autograd, which may save a workspace, or under `vmap`, which must batch it.

    In `flat`, a workspace may be anything that has its shape, dtype and device.
    """
    signature, flat = operator.signature, list(flat)
    if not signature.scratch:
        return flat
    tensors = pick(flat, signature.with_values)
    batched = [t for t in tensors if any(map(transforms.is_batched, transforms.layers(t)))]

    def new(old: Any) -> Tensor | None:
        if old is None:
            return None
        like = sum((t.new_zeros((), device=old.device) for t in batched), torch.zeros((), device=old.device))
        return like.new_empty(old.shape, dtype=old.dtype)

    for slot in signature.scratch:
        flat[slot] = list(map(new, flat[slot])) if isinstance(flat[slot], list) else new(flat[slot])
    return flat


def write_back(operator: Operator, flat: Flat, new: Flat, copied: Sequence[bool]) -> None:
    mutable = operator.signature.updated
    if operator.definition.options.mutates:
        from . import unknown_writes

        copied = unknown_writes.really_written(operator, flat, new, copied)
    for tensor, value, flag in zip(pick(flat, mutable), pick(new, mutable), copied):
        if flag:
            autograd.refresh_view(tensor)
            if "Functionalize" in transforms.kinds():  # `copy_` would become an op that has no derivative
                tensor.fill_(-0.0).add_(value)
            else:
                tensor.copy_(value)
