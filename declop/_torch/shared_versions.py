"""Making autograd take a write to one tensor for a write to another.

A write to a DTensor does not count as one to its shard, so a node that has saved the shard would not notice it. torch
has no function that shares a version counter. But `detach` gives its result the counter of its argument, whatever
tensor a dispatch mode makes that result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import tracing


class _ReplacingArgument(tracing.DispatchMode):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensor = tensor

    def __torch_dispatch__(self, func: Any, types: object, args: object = (), kwargs: object = None) -> Any:
        return func(self.tensor)


class DeclopSharedVersion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, others: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        with _ReplacingArgument(tensor):
            return torch.ops.aten.detach.default(others[0])  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def with_version_of(other: Tensor, tensor: Tensor) -> Tensor:
    """An alias of `tensor` that has its history, and the version counter of `other`."""
    if other.is_inference() or tensor.is_inference():
        return tensor
    alias: Tensor = DeclopSharedVersion.apply(tensor, [other])  # type: ignore[no-untyped-call]
    return alias
