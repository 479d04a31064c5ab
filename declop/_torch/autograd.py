"""Autograd's modes, nodes and dual tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import C, T

set_grad_enabled: Callable[[bool], None] = C._set_grad_enabled
is_forward_enabled: Callable[[], bool] = C._is_fwd_grad_enabled
set_forward_enabled: Callable[[bool], None] = C._set_fwd_grad_enabled
bump_versions: Callable[[Sequence[Tensor]], None] = C._increment_version

_raw_apply = vars(C._FunctionBase)["apply"]


class modes:
    """Set reverse and forward mode for a block."""

    __slots__ = ("before", "wanted")

    def __init__(self, reverse: bool, forward: bool) -> None:
        self.wanted = reverse, forward

    def __enter__(self) -> None:
        self.before = torch.is_grad_enabled(), is_forward_enabled()
        set_grad_enabled(self.wanted[0])
        set_forward_enabled(self.wanted[1])

    def __exit__(self, *error: object) -> None:
        set_grad_enabled(self.before[0])
        set_forward_enabled(self.before[1])


def node(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd Function, which acts on one level and knows nothing of `torch.func`."""
    body = {key: staticmethod(value) for key, value in methods.items()}
    body["_compiled_autograd_key"] = vars(torch.autograd.Function)["_compiled_autograd_key"]
    function = type(name, (T.autograd.function._SingleLevelFunction,), body)
    apply: Callable[..., Any] = _raw_apply.__get__(None, function)
    return apply


@contextlib.contextmanager
def nodes_allowed() -> Iterator[None]:
    """Let a node be applied while a `torch.func` transform is active."""
    before = C._functorch.get_single_level_autograd_function_allowed()
    C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        yield
    finally:
        C._functorch.set_single_level_autograd_function_allowed(before)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """The primal and the tangent. Unlike torch's public function, this sees the tangent in compiled code too."""
    if tensor.layout is not torch.strided or tensor.is_nested or not is_inexact(tensor) or tensor.is_inference():
        return tensor, None
    primal, tangent = T._unpack_dual(tensor, 0)
    return (tensor, None) if tangent is None else (primal, tangent)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex
