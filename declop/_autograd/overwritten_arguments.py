"""Refusing a second run of `forward` on an argument that the caller has overwritten since, as in `h += op(h)`.

Autograd notices that by the version of the saved tensor, but not if a saved-tensor hook or a checkpoint has packed it.
The same code without an op may never have saved that tensor, so its author has no reason to expect a wrong gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._dispatch.operator import Operator
from .._errors import MissingRuleError
from .._torch import guards, memory, transforms, writes
from . import derived


class _Packed:
    """A tensor as it was when a hook packed it. This does not keep its memory."""

    def __init__(self, tensor: Tensor, is_recomputed: bool) -> None:
        self.was_written, self.version = writes.watch(tensor), memory.version(tensor)
        self.storage, self.is_recomputed = weakref.ref(tensor.untyped_storage()), is_recomputed

    def is_lost(self, unpacked: Tensor) -> bool:
        if not (self.was_written() and _has_version(unpacked)):
            return False
        is_original = self._holds(unpacked)
        if not self.is_recomputed:
            return is_original  # Otherwise the hook has kept a copy.
        # A checkpoint reads a tensor from outside as it is now, for plain code too. It may stop before it writes again.
        return not is_original and memory.version(unpacked) > self.version

    def _holds(self, unpacked: Tensor) -> bool:
        """A tensor that has been through NumPy has another storage in the same memory."""
        storage = self.storage()
        return storage is not None and 0 <= unpacked.data_ptr() - storage.data_ptr() < storage.nbytes()


def _has_version(tensor: Tensor | None) -> bool:
    if tensor is None or not guards.is_plain(tensor) or transforms.innermost(tensor) is not tensor:
        return False
    return memory.storage_identity(tensor) is not None and not (tensor.is_nested or tensor.is_inference())


Watched = Sequence[_Packed | None]


def watch(saved: Iterable[Tensor | None]) -> Watched:
    """Call this as a node saves the arguments."""
    if not writes.has_saved_tensor_hooks():
        return ()
    is_recomputed = not writes.hooks_may_copy()
    return [_Packed(t, is_recomputed) if t is not None and _has_version(t) else None for t in saved]


def unpack(operator: Operator, ctx: Any, watched: Watched) -> Sequence[Any]:
    """`ctx.saved_tensors`, unless one has been overwritten."""
    try:
        saved: Sequence[Any] = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error) or isinstance(error, MissingRuleError):
            raise
        raise _error(operator, "an argument") from error
    for packed, tensor in zip(watched, saved):
        if packed is not None and packed.is_lost(tensor):
            raise _error(operator, f"an argument of shape {tuple(tensor.shape)}")
    return saved


def _error(operator: Operator, argument: str) -> MissingRuleError:
    return operator.missing(
        derived.REVERSE.what,
        f"its derivative runs forward again, but {argument} has been modified by an inplace operation since the call",
        "Write `h = h + op(h)` for `h += op(h)`, pass a clone, or pass recompute=False as a class keyword",
    )
