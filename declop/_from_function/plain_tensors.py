"""Running a `backward` that `torch.func` or `create_graph=True` cannot follow, such as one that calls NumPy.

Inside a transform every tensor is a wrapper with no memory of its own. torch takes the wrappers off for the `forward`
of a Function, so the code runs as one. Under `vmap` it runs once for each sample. It has no derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._dispatch import random_state
from .._errors import ContractError, MissingRuleError
from .._torch import transforms
from .running import Method


class _OnPlainTensors(torch.autograd.Function):
    @staticmethod
    def forward(title: str, function: Method, *tensors: Tensor) -> tuple[Any, ...]:
        return tuple(value.detach() if isinstance(value, Tensor) else value for value in function(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.title = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise MissingRuleError(
            f"{ctx.title}.backward is code that autograd or torch.func cannot follow, so it gives no higher "
            "derivative and no tangent.\nWrite it in plain torch code; for tangents, write jvp."
        )

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], title: str, function: Method, *tensors: Tensor) -> Any:
        pairs, state = list(zip(tensors, in_dims[2:])), random_state.current(tensors)
        if info.batch_size == 0:  # A sample of zeros shows the shapes.
            found = call(title, function, [x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs])
            return tuple(None if value is None else value[None][:0] for value in found), 0
        samples = [
            call(title, function, [x if dim is None else x.select(dim, index) for x, dim in pairs])
            for index in range(info.batch_size)
        ]
        if info.randomness != "different" and state != random_state.current(tensors):
            raise ContractError(
                f"vmap: {title}.backward draws random numbers, and runs once for each sample.\n"
                "Pass randomness='different' to vmap."
            )
        stacked = tuple(map(_stack, zip(*samples)))
        return stacked, tuple(None if value is None else 0 for value in stacked)


_apply: Method = _OnPlainTensors.apply


def _stack(grads: Sequence[Tensor | None]) -> Tensor | None:
    some = next((grad for grad in grads if grad is not None), None)
    return None if some is None else torch.stack([torch.zeros_like(some) if grad is None else grad for grad in grads])


def _for_each_legacy_sample(title: str, function: Method, tensors: Sequence[Tensor]) -> Sequence[Any]:
    """`is_grads_batched` uses an older vmap, whose wrappers torch leaves on for a Function."""
    level = transforms.LegacyVmapLevel()
    pairs = list(map(level.unbatch, tensors))
    size = max(len(x) for x, dim in pairs if dim is not None)
    samples = [_apply(title, function, *(x if dim is None else x[index] for x, dim in pairs)) for index in range(size)]
    return [None if grad is None else level.batch(grad) for grad in map(_stack, zip(*samples))]


def call(title: str, function: Method, tensors: Sequence[Tensor]) -> Sequence[Any]:
    if any(map(transforms.is_legacy_batched, tensors)):
        return _for_each_legacy_sample(title, function, tensors)
    found: Sequence[Any] = _apply(title, function, *tensors)
    return found
