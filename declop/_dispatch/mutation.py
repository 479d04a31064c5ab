"""Arguments that are written in place.

Where autograd cannot record a write to the argument itself (`_autograd/in_place.py`), the kernel writes to a copy, and
`copy_` brings the new value back. So views, lists and several results all work as they do for any in-place op.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._errors import ContractError
from .._lower.signature import Flat, fill, map_distinct, pick, tensors_in
from .._torch import autograd, keys, memory, tracing, transforms
from . import aliasing
from .operator import Operator


def at_in_place(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """Count the write, however the kernel makes it."""
    autograd.bump_versions(pick(flat, operator.signature.mutable))
    with keys.below_in_place():
        return operator.redispatch(key_set & keys.after("ADInplaceOrView"), flat)


def at_lazy_view(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """Conjugate and negative views are resolved for the kernel, and what it writes is written through them."""
    resolved = map_distinct(lambda tensor: tensor.resolve_conj().resolve_neg(), flat)
    returns = operator.redispatch(key_set - keys.key_set("Conjugate", "Negative"), resolved)
    for view, plain in zip(*(pick(slots, operator.signature.mutable) for slots in (flat, resolved))):
        if view is not plain:
            view.copy_(plain)
    return returns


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
        for slot in signature.mutable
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
        (argument.parameter.name, tensor, slot in signature.mutable and next(remaining))
        for argument in signature.arguments
        for slot in argument.slots
        for tensor in pick(flat, [slot])
    ]
    found = [each for each in found if each[2] or among is None or any(each[1] is other for other in among)]
    pair = aliasing.find_overlap([tensor for _, tensor, _ in found], [flag for _, _, flag in found])
    if pair is not None:
        first, second = (found[index][0] for index in sorted(pair))
        raise ContractError(
            f"{operator.title} cannot {purpose} when {first} and {second} overlap in memory, "
            "since it writes to one of them.\nPass a clone of the one that it only reads."
        )


def apart_from_writes(operator: Operator, flat: Flat, saved: Sequence[int]) -> Flat:
    """Clone each `saved` argument that shares its storage, and so its version counter, with a written one."""
    written = pick(flat, operator.signature.mutable)
    storages = {memory.storage_identity(transforms.innermost(tensor)) for tensor in written} - {None}
    read = [slot for slot in saved if slot not in operator.signature.mutable]
    shared = {id(t): t for t in pick(flat, read) if memory.storage_identity(transforms.innermost(t)) in storages}
    if not shared:
        return flat
    refuse_overlap(operator, flat, [True] * len(written), "be differentiated", list(shared.values()))
    return map_distinct(lambda tensor: tensor.clone() if id(tensor) in shared else tensor, flat, read)


def with_copies(operator: Operator, flat: Flat, copied: Sequence[bool]) -> Flat:
    if not any(copied):
        return flat
    mutable = operator.signature.mutable
    return fill(flat, [t.clone() if flag else t for t, flag in zip(pick(flat, mutable), copied)], mutable)


def write_back(operator: Operator, flat: Flat, new: Flat, copied: Sequence[bool]) -> None:
    mutable, definition = operator.signature.mutable, operator.definition
    for tensor, value, flag in zip(pick(flat, mutable), pick(new, mutable), copied):
        if flag and not (definition.options.mutates and _was_only_read(operator, flat, tensor, value)):
            autograd.refresh_view(tensor)
            if "Functionalize" in transforms.kinds():  # `copy_` would become an op that has no derivative
                tensor.fill_(-0.0).add_(value)
            else:
                tensor.copy_(value)


def _was_only_read(operator: Operator, flat: Flat, tensor: Tensor, value: Tensor) -> bool:
    """With `mutates="unknown"`, a parameter is passed like any other argument, and autograd forbids writing to it."""
    is_parameter = tensor.is_leaf and tensor.requires_grad
    if tracing.has_no_data([tensor]):
        return is_parameter
    if not (is_parameter or operator.definition.has_written_derivative):
        return False
    from . import unknown_writes

    return not unknown_writes.has_changed(operator, flat, tensor, value)
