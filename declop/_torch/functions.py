"""Generated functions, as autograd and Dynamo see them."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from . import C, autograd

NAMES: dict[str, object] = {
    "_d_transforms_active": C._are_functorch_transforms_active,
    "_d_any_autocast": C._is_any_autocast_enabled,
}


def bare(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], prepare: Callable[[Any], None]
) -> Callable[..., Any]:
    """Like `autograd.node`, but the engine calls `backward` directly."""
    apply: Any = autograd.node(name, prepare, forward=forward, backward=backward)
    apply.__self__._backward_cls.apply = backward
    made: Callable[..., Any] = apply
    return made


def set_code(function: types.FunctionType, code: types.CodeType) -> None:
    """Dynamo remembers the parameters of a function for good, so it is made to forget them."""
    function.__code__ = code
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)
