"""Noticing that a tensor has been written to, even through NumPy or a raw pointer, which its version does not count."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch import tracing
from .tensors import is_dense, numbers, position, same_values


def _form(tensor: Tensor) -> object:
    return (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()) if is_dense(tensor) else None


class TensorSnapshot:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.form, self.version = _form(tensor), tracing.version_of(tensor)
        with torch.no_grad():
            self.values = tensor.detach().clone()

    def change(self) -> str | None:
        """How the tensor has changed, as a phrase such as "writes to x in place". None if it has not."""
        name, tensor = self.name, self.tensor
        if _form(tensor) != self.form:
            return f"changes the shape, strides and offset of {name} from {self.form} to {_form(tensor)}"
        counted = tracing.version_of(tensor) != self.version
        if same_values(tensor, self.values):
            return f"writes to {name} in place, though here that leaves its values as they were" if counted else None
        before, after = numbers(self.values), numbers(tensor)
        changed = (before != after) & ~(before.isnan() & after.isnan())
        worst = int(torch.where(changed, (after - before).double().abs().nan_to_num(torch.inf), -1).argmax())
        unseen = "" if counted else ", unseen by torch (NumPy, .data or a raw pointer)"
        values = f"from {before.flatten()[worst].item():.6g} to {after.flatten()[worst].item():.6g}"
        count = f"{int(changed.sum())} of {changed.numel()} elements change"
        return f"writes to {name}{unseen}: {count}, the most at {position(worst, before.shape)}, {values}"
