"""Generated functions, as autograd and Dynamo see them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from . import C, autograd, keys

NAMES: dict[str, object] = {
    "_d_transforms_active": C._are_functorch_transforms_active,
    # torch's own function is quicker, and is enough where there can be no MPS tensors.
    "_d_any_autocast": keys.is_autocasting if torch.backends.mps.is_built() else C._is_any_autocast_enabled,
}


SAVING = "_d_ctx.to_save = {}"
"""As source: `save_for_backward`, for a tuple."""
NOT_FILLING = "_d_ctx.materialize_grads = False"


def bare(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], prepare: Callable[[Any], None]
) -> Callable[..., Any]:
    """Like `autograd.node`, but the engine calls `backward` directly, and the node has a slot called `state`."""
    apply: Any = autograd.node(name, prepare, forward=forward, backward=backward)
    function = apply.__self__
    node = function._backward_cls
    body = {word: value for word, value in vars(node).items() if word not in ("__dict__", "__weakref__")}
    function._backward_cls = type(node.__name__, node.__bases__, {**body, "__slots__": ("state",), "apply": backward})
    # torch looks these up on each call, by names that Python's cache of attributes never holds.
    for word in ("setup_context", "clear_saved_tensors_on_access", "boxed_grads_call"):
        if hasattr(function, word):
            setattr(function, word, inspect.getattr_static(function, word))
    made: Callable[..., Any] = apply
    return made
