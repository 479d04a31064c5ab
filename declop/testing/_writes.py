"""Watching one run of a kernel for writes to anything but its `Mut` arguments and its own results."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from .._compare.named import Inputs
from .._compare.snapshots import TensorSnapshot
from .._compare.tensors import bytes_of, extent, is_dense, show
from .._dispatch import aliasing
from .._torch import memory
from ._guard import MemoryGuard

_FENCE = 0x3D
"""It differs from the guard's byte, so that a stray copy from one fence to the other shows."""
_OUT_OF_BOUNDS = "an index runs out of bounds, as when the last block of a loop is not masked"


class WriteWatch:
    """Make it for copies of the inputs, run the kernel on them under the guard, and then ask `stray_write`."""

    def __init__(self, inputs: Inputs, mutable: Iterable[str], guard: MemoryGuard) -> None:
        self.inputs, self.guard = inputs, guard
        written = [inputs[name] for name in mutable]
        self._snapshots = [TensorSnapshot(name, t) for name, t in inputs.items() if not _shares(t, written)]
        self._fences = _fence(inputs)

    def stray_write(self) -> tuple[str, str] | None:
        """What was written that should not have been, and the likely cause."""
        for snapshot in self._snapshots:
            if change := snapshot.change():
                cause = f"an in-place op on {snapshot.name}, or on a view of it, or on what .contiguous() or .to() gave"
                return f"it {change}", f"{cause}. Work on a copy, or mark it Mut[...]"
        for name, (start, count) in self._fences.items():
            tensor = self.inputs[name]
            if tensor.numel() == count and (changed := int((bytes_of(tensor)[start:] != _FENCE).sum())):
                return f"it writes {changed} bytes past the end of {name}", _OUT_OF_BOUNDS
        if overrun := self.guard.overrun():
            return (
                f"it writes {overrun[1]} bytes past the end of a {show(overrun[0])} that it allocates",
                _OUT_OF_BOUNDS,
            )
        return None


def _shares(tensor: Tensor, written: list[Tensor]) -> bool:
    dense = [other for other in written if is_dense(other)] if is_dense(tensor) else []
    return any(tensor is other for other in written) or any(aliasing.overlap(tensor, other) for other in dense)


def _fence(inputs: Inputs) -> dict[str, tuple[int, int]]:
    """Mark the spare bytes after the contiguous arguments. A stray write to another layout is for `layouts` to find."""
    dense = {name: tensor for name, tensor in inputs.items() if is_dense(tensor)}
    fences = {}
    for name, tensor in dense.items():
        sharing = [t for t in dense.values() if memory.storage_identity(t) == memory.storage_identity(tensor)]
        if all(other.is_contiguous() for other in sharing):
            fences[name] = max(map(extent, sharing)), tensor.numel()
            bytes_of(tensor)[fences[name][0] :] = _FENCE
    return fences
