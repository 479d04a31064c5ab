"""The dispatch keys and tags that an op is registered with, and the rule that serves each key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch

from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._read.definition import Kernel
from .._torch import keys, library
from .._types.kind import Arity

KeyRule: TypeAlias = Callable[[Operator, keys.KeySet, Flat], Flat]

_OTHER_KEYS = ("Meta", "BackendSelect", "ADInplaceOrView", "Conjugate", "Negative", "FuncTorchBatched", "Batched")
_NESTED = ("NestedTensorCPU", "NestedTensorCUDA")
"""The alias for every backend leaves these out."""
_STRIDE_TAGS = ("needs_exact_strides", "needs_fixed_stride_order", "needs_contiguous_strides", "flexible_layout")


def declared_tags(operator: Operator) -> set[torch.Tag]:
    """Those that follow from what the class says."""
    tags = set(operator.definition.options.tags)
    if operator.definition.is_random:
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
    # torch's own fallback cannot take writes or a list with None in it, and makes two tensors of one that comes twice.
    # It would also leave the argument of a view op unresolved.
    is_special = operator.signature.mutable or operator.signature.views
    if is_special or sum(1 + (c.arity is Arity.MANY) for c in columns if c.is_tensor) > 1:
        wanted += ["Conjugate", "Negative"]
    if operator.definition.options.autocast:
        wanted += keys.AUTOCAST
    return wanted


def targets_of(written: Iterable[Kernel]) -> list[str]:
    """A kernel for an alias is served from the keys that the alias stands for, at which every op has a rule."""
    return [k.target for k in written if isinstance(k.target, str) and k.target not in library.ALIASES]


def is_backend(key: str) -> bool:
    return key == keys.DEFAULT or (key in keys.BACKENDS and key != "Meta")


def has_rule(key: str) -> bool:
    return is_backend(key) or key.startswith("Autograd") or key in keys.AUTOCAST or key in _OTHER_KEYS


@functools.cache
def rule_at(key: str) -> KeyRule:
    """What declop does at a key where no kernel is written. A rule's module loads when a call first reaches its key."""
    if is_backend(key) or key == "BackendSelect":
        from .._dispatch import backend_kernel

        return backend_kernel.at_backend if is_backend(key) else backend_kernel.at_backend_select
    if key.startswith("Autograd"):
        from .._autograd import autograd_kernel

        return autograd_kernel.at_autograd
    if key == "Meta":
        from .._compile import fake

        return fake.at_meta
    if key in ("ADInplaceOrView", "Conjugate", "Negative"):
        from .._dispatch import mutation

        return mutation.at_in_place if key == "ADInplaceOrView" else mutation.at_lazy_view
    if key in ("FuncTorchBatched", "Batched"):
        from .._transforms import vmap

        return vmap.at_batched if key == "FuncTorchBatched" else vmap.at_legacy_batched
    from .._dispatch import autocast

    return autocast.at_autocast


@functools.cache
def mode_rules() -> Callable[[Operator, type], Sequence[Callable[..., Flat | None]]]:
    """What declop does at the Python key, for a dispatch mode or a Tensor subclass."""
    from .._modes.mode_rules import rules_for

    return rules_for
