"""Autograd Functions, without the Python layers that torch puts around them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import C, T

_raw_apply = vars(C._FunctionBase)["apply"]

NAMES: dict[str, object] = {
    "_d_transforms_active": C._are_functorch_transforms_active,
    "_d_any_autocast": C._is_any_autocast_enabled,
}


def bare(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a Function whose node calls `backward` directly."""
    body = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    body["_compiled_autograd_key"] = vars(torch.autograd.Function)["_compiled_autograd_key"]
    function: Any = type(name, (T.autograd.function._SingleLevelFunction,), body)
    function._backward_cls.apply = backward
    apply: Callable[..., Any] = _raw_apply.__get__(None, function)
    return apply
