"""Which rule serves which dispatch key."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch

from .._lower.signature import Flat
from .._rules import autocast, batching, fake, kernels, mutation, recording
from .._rules.operator import Operator
from .._torch import keys
from .._types.kind import Arity

KeyRule: TypeAlias = Callable[[Operator, keys.KeySet, Flat], Flat]

_RULES: dict[str, KeyRule] = {
    keys.DEFAULT: kernels.at_backend,
    "Meta": fake.at_meta,
    "BackendSelect": kernels.select_backend,
    "Conjugate": mutation.at_lazy_view,
    "Negative": mutation.at_lazy_view,
    "ADInplaceOrView": mutation.at_in_place,
    "Autograd": recording.at_autograd,
    "FuncTorchBatched": batching.at_batched,
    "Batched": batching.at_old_batched,
    **dict.fromkeys(keys.AUTOCAST, autocast.at_autocast),
}
_STRIDE_TAGS = ("needs_exact_strides", "needs_fixed_stride_order", "needs_contiguous_strides", "flexible_layout")


def tags_of(operator: Operator) -> frozenset[torch.Tag]:
    tags = {torch.Tag.pt2_compliant_tag, *operator.definition.options.tags}
    if not any(tag.name in _STRIDE_TAGS for tag in tags):
        tags.add(torch.Tag.needs_exact_strides)
    if operator.definition.draws:
        tags.add(torch.Tag.nondeterministic_seeded)
    return frozenset(tags)


def keys_of(operator: Operator) -> list[str]:
    """The keys at which the op needs a rule."""
    columns = [slot.column for slot in operator.signature.slots]
    wanted = [keys.DEFAULT, "Meta", "Autograd", "FuncTorchBatched", "Batched", keys.TRANSFORMS]
    if not any(column.is_tensor and column.arity is Arity.ONE for column in columns):
        wanted.append("BackendSelect")
    if operator.signature.mutable:
        wanted.append("ADInplaceOrView")
    if operator.signature.mutable or any(column.holes for column in columns):  # beyond torch's own fallback
        wanted += ["Conjugate", "Negative"]
    if operator.definition.options.autocast:
        wanted += keys.AUTOCAST
    # A composite alias is served from the keys that it stands for, which are all above.
    targets = [kernel.target for kernel in operator.kernels if isinstance(kernel.target, str)]
    return list(dict.fromkeys(wanted + [target for target in targets if not target.startswith("Composite")]))


def _pass_on(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    return operator.redispatch(key_set & keys.after(keys.top(key_set)), flat)


def _kernel_or(rule: KeyRule, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    """A kernel that is written for a key above the backends takes the place of declop's rule there."""
    if operator.kernels and kernels.candidates(operator, keys.top(key_set)):
        method = kernels.choose_for(operator, keys.top(key_set), flat)
        if method is not None:
            return operator.run(method, flat)
    return rule(operator, key_set, flat)


def rule_at(key: str) -> KeyRule:
    """It must serve any later definition with the same schema too, since a registered rule is never taken back."""
    if key == keys.DEFAULT or (key in keys.BACKENDS and key != "Meta"):
        return kernels.at_backend
    rule = _RULES.get(key) or (recording.at_autograd if key.startswith("Autograd") else _pass_on)
    return functools.partial(_kernel_or, rule)
