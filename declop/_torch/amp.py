"""Recognising the wrappers that `torch.amp.custom_fwd` and `custom_bwd` make."""

from __future__ import annotations

from types import FunctionType

_WRAPPERS = {"decorate_fwd": "custom_fwd", "decorate_bwd": "custom_bwd"}

SET_BY_CUSTOM_FWD = ("_dtype", "_fwd_used_autocast")
"""The attributes that it gives to the first argument, which it takes for a `ctx`."""


def decorator_of(function: FunctionType) -> str | None:
    name = _WRAPPERS.get(function.__code__.co_name)
    return name if name and function.__globals__.get("__name__") == "torch.amp.autocast_mode" else None
