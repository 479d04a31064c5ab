"""Which rule serves which dispatch key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from .._lower.signature import Flat
from .._read.definition import Kernel
from .._rules import autocast, batching, kernels, mutation
from .._rules.compiling import fake
from .._rules.derivatives import recording
from .._rules.operator import Operator
from .._torch import keys, library
from .._types.kind import Arity

KeyRule: TypeAlias = Callable[[Operator, keys.KeySet, Flat], Flat]

# Behind lambdas, so that the module of a rule loads when a call first reaches its key.
_RULES: dict[str, KeyRule] = {
    keys.DEFAULT: lambda *call: kernels.at_backend(*call),
    "Meta": lambda *call: fake.at_meta(*call),
    "BackendSelect": lambda *call: kernels.select_backend(*call),
    "ADInplaceOrView": lambda *call: mutation.at_in_place(*call),
    "Autograd": lambda *call: recording.at_autograd(*call),
    "FuncTorchBatched": lambda *call: batching.at_batched(*call),
    "Batched": lambda *call: batching.at_old_batched(*call),
    **dict.fromkeys(("Conjugate", "Negative"), lambda *call: mutation.at_lazy_view(*call)),
    **dict.fromkeys(keys.AUTOCAST, lambda *call: autocast.at_autocast(*call)),
}
_NESTED = ("NestedTensorCPU", "NestedTensorCUDA")
"""The alias for every backend leaves these out."""
_STRIDE_TAGS = ("needs_exact_strides", "needs_fixed_stride_order", "needs_contiguous_strides", "flexible_layout")


def declared_tags(operator: Operator) -> set[torch.Tag]:
    """Those that follow from what the class says."""
    tags = set(operator.definition.options.tags)
    if operator.definition.draws:
        tags.add(torch.Tag.nondeterministic_seeded)
    if operator.definition.options.effects:  # a CUDA graph replays no Python
        tags.add(torch.Tag.cudagraph_unsafe)
    return tags


def tags_of(operator: Operator) -> frozenset[torch.Tag]:
    return _with_defaults(frozenset(declared_tags(operator)))


@functools.cache
def _with_defaults(declared: frozenset[torch.Tag]) -> frozenset[torch.Tag]:
    tags = declared | {torch.Tag.pt2_compliant_tag}
    return tags if any(tag.name in _STRIDE_TAGS for tag in declared) else tags | {torch.Tag.needs_exact_strides}


def keys_of(operator: Operator) -> list[str]:
    """The keys at which the op needs a rule."""
    columns = [slot.column for slot in operator.signature.slots]
    wanted = [keys.DEFAULT, *_NESTED, "Meta", "Autograd", "FuncTorchBatched", "Batched", keys.TRANSFORMS]
    if not any(column.is_tensor and column.arity is Arity.ONE for column in columns):
        wanted.append("BackendSelect")
    if operator.signature.mutable:
        wanted.append("ADInplaceOrView")
    if operator.signature.mutable or any(column.holes for column in columns):  # beyond torch's own fallback
        wanted += ["Conjugate", "Negative"]
    if operator.definition.options.autocast:
        wanted += keys.AUTOCAST
    return wanted


def targets_of(written: Iterable[Kernel]) -> list[str]:
    """A kernel for an alias is served from the keys that the alias stands for, at which every op has a rule."""
    return [k.target for k in written if isinstance(k.target, str) and k.target not in library.ALIASES]


def is_backend(key: str) -> bool:
    return key == keys.DEFAULT or (key in keys.BACKENDS and key != "Meta")


def rule_at(key: str) -> KeyRule | None:
    """What declop does at a key where no kernel is written."""
    if is_backend(key):
        return kernels.at_backend
    return _RULES.get("Autograd" if key.startswith("Autograd") else key)
