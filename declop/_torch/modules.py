"""Where an `nn.Module` keeps its parameters, buffers, children and hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
MEMBERS = (PARAMETERS, BUFFERS, CHILDREN)
CALLS = ("_call_impl", "forward")
"""The methods that call a module, with its hooks and without."""
CONTAINERS = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))
"""The dicts and sets that every module has. Those that are not `MEMBERS` are mostly for hooks."""
BOOKKEEPING = CONTAINERS | {"_flat_weights", "_flat_weight_refs"}
"""Those, and the lists in which a recurrent layer repeats its parameters."""


@contextlib.contextmanager
def without_cached_parametrizations() -> Iterator[bool]:
    """Set `parametrize.cached()` aside. It would hand a weight with no history to code outside an op, or a weight with
    another history to a second run inside it. Yields whether it was on."""
    state: Any = parametrize
    before = state._cache_enabled, state._cache
    if before[0]:
        state._cache_enabled, state._cache = 0, {}
    try:
        yield bool(before[0])
    finally:
        if before[0]:
            state._cache_enabled, state._cache = before


def eager_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without the compiled code that `torch.compile` has bound to that very module."""
    attributes = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    if "dynamo_ctx" in attributes and "_orig_mod" in attributes[CHILDREN]:
        attributes.pop("_forward", None)
        attributes.update(forward=attributes[CHILDREN]["_orig_mod"], dynamo_ctx=None)
    return attributes


def is_recomputed(module: nn.Module, name: str) -> bool:
    """Whether a hook of `torch.nn.utils` computes this attribute before each call, as pruning does a weight."""
    return not vars(module)[PARAMETERS].keys().isdisjoint((f"{name}_orig", f"{name}_v"))


def own_state(module: nn.Module) -> dict[str, object]:
    """A module's attributes and the names of its members, without what torch computes again for each call."""
    attributes = vars(module)
    members = {name: True for key in MEMBERS for name, member in attributes[key].items() if member is not None}
    names = attributes.keys() - BOOKKEEPING
    return members | {name: attributes[name] for name in sorted(names) if not is_recomputed(module, name)}
