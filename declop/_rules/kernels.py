"""Choosing a kernel, and running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import ArgumentError
from .._lower.signature import Flat, tensors_in
from .._read.definition import Kernel, Method
from .._torch import autograd, keys, library
from . import aliasing, debug
from .compiling import strides
from .forcing import check_name, forced_by, forced_name
from .operator import Operator


def candidates(operator: Operator, key: str | type) -> Sequence[Kernel]:
    """The kernels that could serve a dispatch key, a Tensor subclass or a mode, in the order of trying."""
    cache = operator.cache
    found: list[Kernel] | None = cache.get(key)
    if found is None:
        distances = {kernel: _distance(operator, kernel.target, key) for kernel in operator.kernels}
        found = [kernel for kernel, distance in distances.items() if distance is not None]
        # As in the dispatcher, a kernel for the key itself comes before one for an alias.
        found.sort(key=lambda kernel: (distances[kernel], -kernel.priority))
        cache[key] = found
    return found


def _distance(operator: Operator, target: str | type, key: str | type) -> int | None:
    if isinstance(target, type):
        return key.__mro__.index(target) if isinstance(key, type) and target in key.__mro__ else None
    if target == key:
        return 0
    if isinstance(key, type) or target not in library.ALIASES or not keys.covers(target, key):
        return None
    if key == "Meta" and (operator.definition.fake or operator.definition.has_body):
        return None
    if "Implicit" in target and key not in keys.BACKENDS and not _may_decompose(operator, key):
        return None
    return 1 + library.ALIASES.index(target)


def _may_decompose(operator: Operator, key: str) -> bool:
    """An implicit composite stands in for autograd only where that bypasses no other kernel, and no written rule."""
    others = [k.target for k in operator.kernels if isinstance(k.target, str) and "Implicit" not in k.target]
    backends = [backend for backend in keys.BACKENDS if library.autograd_key(backend) == key]
    is_served = any(keys.covers(target, backend) for target in others for backend in backends)
    return bool(backends) and not (is_served or operator.definition.has_written_derivative)


def choose(
    operator: Operator, key: str | type, op: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> Method | None:
    """The written kernel that serves this call, if one does."""
    found, name = candidates(operator, key), forced_name(operator)
    if name is not None and is_forced_at(operator, key, name):
        return next((kernel.method for kernel in found if kernel.method.name == name), None)
    for kernel in found:
        if kernel.when is None or kernel.when(op, *args, **kwargs):
            return kernel.method
    return None


def is_forced_at(operator: Operator, key: str | type, name: str) -> bool:
    """A forced kernel sets aside the others at its key, and those on the way there, but none below."""
    check_name(operator, name)
    if any(kernel.method.name == name for kernel in candidates(operator, key)):
        return True
    if key == "Meta":
        return False
    if name == "forward":
        return True
    targets = [kernel.target for kernel in operator.kernels if kernel.method.name == name]
    is_backend = any(target in keys.BACKENDS or str(target).startswith("Composite") for target in targets)
    if is_backend and key in keys.BACKENDS:
        raise ArgumentError(
            f"{operator.title}.{name} is forced by {forced_by(operator)}, but is no kernel for "
            f"{keys.method_name(str(key))}. Force another, or move the arguments."
        )
    return is_backend


def replaces_autograd(operator: Operator, backend: str) -> bool:
    """Whether a kernel, the class's own or somebody else's, takes the place of declop's rule for autograd."""
    key = library.autograd_key(backend)
    return operator.is_foreign("Autograd", key) or bool(operator.kernels and candidates(operator, key))


def in_the_way(operator: Operator, above: Sequence[str], backend: str) -> frozenset[str] | None:
    """For going past the keys `above` straight to a backend's kernel: the names that `library.FOREIGN` must not hold.

    None if a written kernel or one in C++ is in the way. Asking for those is slow, so callers do it once.
    """
    passed = [*above, backend, *keys.COMPOSITES]
    if any(candidates(operator, key) for key in above) or keys.registered_natively(operator.qualname) & set(passed):
        return None
    return frozenset(library.foreign_name(operator.qualname, key) for key in passed)


def choose_for(operator: Operator, key: str | type, flat: Flat) -> Method | None:
    if any(kernel.when for kernel in candidates(operator, key)):
        return choose(operator, key, operator.instance(flat), *operator.signature.rebuild(flat))
    return choose(operator, key, None, (), {})


def fallback(operator: Operator, key: str) -> Method:
    """`forward`, for a backend that no other kernel serves."""
    if operator.definition.has_body:
        return operator.definition.forward
    device, declined = keys.method_name(key), [kernel.method.name for kernel in candidates(operator, key)]
    reason = f"the `when` of {' and of '.join(declined)} is false" if declined else "it has no kernel for that device"
    raise operator.missing(
        f"cannot run on {device}", f"{reason}, and forward has no body", f"Add a method `{device}`, or write forward"
    )


def run_backend(operator: Operator, key: str, flat: Flat, method: Method | None = None) -> Flat:
    """Run the kernel for a backend, so that neither autograd nor autocast acts inside it."""
    with keys.as_kernel(), autograd.modes(False, False), keys.without_autocast():
        returns = debug.run_kernel(operator, method or choose_for(operator, key, flat) or fallback(operator, key), flat)
        returns = aliasing.unshared(returns, tensors_in(flat))
        if operator.audit is not None:
            operator.audit(operator, flat, returns)
        return strides.as_traced(operator, flat, returns) if operator.traced_strides else returns


def at_backend(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    key = library.backend_in(key_set)
    return run_backend(operator, key if key in keys.BACKENDS else keys.of_device(torch.get_default_device()), flat)


def backend_for(operator: Operator, flat: Flat) -> str:
    """A call with no tensor dispatches on its device."""
    tensors = tensors_in(flat)
    if tensors:
        return keys.backend_of(tensors)
    named = {slot.name: value for slot, value in zip(operator.signature.slots, flat) if isinstance(value, torch.device)}
    return keys.of_device(named.get("device") or next(iter(named.values()), None) or torch.get_default_device())


def select_backend(operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    if tensors_in(flat):
        return operator.redispatch(key_set & keys.after("BackendSelect"), flat)
    return operator.redispatch(keys.key_set(backend_for(operator, flat)), flat)
