"""`Opaque` residuals: objects that a kernel keeps for `backward`, such as a factorisation.

An op can return only tensors, so each object travels as a *handle*: a small CPU tensor that holds its number. The
handle's storage owns the object. So whatever saves, recomputes or frees tensors does the same to the object, be it
autograd, a checkpoint or a compiled graph. A view of a handle keeps the object alive too, but a copy does not.
"""

from __future__ import annotations

import itertools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd, tracing, transforms
from .kind import Arity, Column, Mismatch
from .leaves import Leaf

_PROCESS = int.from_bytes(os.urandom(7), "little")
"""In each handle beside the number, so that a stored one never leads to an object of another process."""


class Unreadable(Exception):
    """A handle does not lead to one object here. Its arguments are the reason and the remedy."""


class _Owner(bytearray):
    """The bytes of one or more handles. A tensor that is made from them refers to this until its storage is freed."""

    kept: object
    checks: tuple[Callable[[], None], ...] = ()
    """Each raises if the object is no longer as the kernel left it."""


_live: weakref.WeakValueDictionary[tuple[int, ...], _Owner] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _owning(entries: Sequence[int], kept: object) -> tuple[Tensor, _Owner]:
    memory = _Owner(struct.pack(f"{len(entries)}q", *entries))
    memory.kept = kept
    return torch.frombuffer(memory, dtype=torch.int64), memory


def handle_for(value: object) -> Tensor:
    if tracing.is_faking():
        return torch.empty(2, dtype=torch.int64, device="cpu")
    key = _PROCESS, next(_numbers)
    handle, _live[key] = _owning(key, value)
    return handle


def _entries(handles: Tensor) -> list[int]:
    with autograd.unseen_by_modes(), transforms.cleared():
        return transforms.innermost(handles).flatten().tolist()


def owners(handles: Tensor) -> list[_Owner | None]:
    """What keeps the objects of a handle, or of a batch of handles, alive."""
    entries = [] if tracing.has_no_data([handles]) else _entries(handles)
    return [_live.get(key) for key in zip(entries[::2], entries[1::2])]


def stack(handles: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, with a result that owns all their objects. The kernel of `declop::stack_handles`."""
    entries = [entry for handle in handles for entry in _entries(handle)]
    if not entries:
        return torch.stack(list(handles))
    return _owning(entries, list(map(owners, handles)))[0].view(len(handles), *handles[0].shape).detach()


class KeptObject(Leaf):
    def __init__(self, path: str, arity: Arity) -> None:
        super().__init__(path, "an object", Column("", "Tensor", arity, is_handle=True))

    def accepts(self, value: Any, strictly: bool) -> bool:
        return not strictly

    def lower(self, value: Any) -> Any:
        return handle_for(value)

    def restore(self, slot: Any) -> Any:
        if not isinstance(slot, Tensor):
            raise Mismatch(f"{self.path} has no object")
        remedy = "Read it in a backward kernel such as backward_cpu, which runs on one real call at a time"
        if tracing.has_no_data([slot]):
            raise Unreadable(f"{self.path} is Opaque, and does not exist yet while the call is traced", remedy)
        if transforms.is_legacy_batched(slot) or any(map(transforms.is_batched, transforms.layers(slot))):
            raise Unreadable(f"{self.path} is Opaque, and under vmap each sample has its own", remedy)
        memory = _live.get(tuple(_entries(slot)))
        if memory is None:
            reason = f"{self.path} is Opaque, and was freed when the tensor that stands for it was replaced by a copy"
            raise Unreadable(reason, "Keep this call out of saved-tensor hooks that copy, or out of torch.compile")
        for check in memory.checks:
            check()
        return memory.kept
