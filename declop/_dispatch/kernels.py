"""Which kernel runs.

`ranked` is the rule: the kernels to try for a call, in order. The general rules and the checker try them with
`accepting`, generated code prints them as a chain of `if`s, and a compiler asks whether the first is `certain`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch

from .._errors import ArgumentError
from .._lower.signature import Flat, tensors_in
from .._read.definition import Kernel, Method
from .._torch import keys, library
from .forcing import check_name, forced_by, forced_name
from .operator import Operator, cached_per_operator


@cached_per_operator
def candidates(operator: Operator, key: str | type) -> Sequence[Kernel]:
    """The written kernels that could serve a dispatch key, a Tensor subclass or a mode, the preferred one first."""
    distances = {kernel: _distance(operator, kernel.target, key) for kernel in operator.kernels}
    found = [kernel for kernel, distance in distances.items() if distance is not None]
    # As in the dispatcher, a kernel for the key itself comes before one for an alias.
    return sorted(found, key=lambda kernel: (distances[kernel], -kernel.priority))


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
    backends = [backend for backend in keys.BACKENDS if keys.autograd_key(backend) == key]
    is_served = any(keys.covers(target, backend) for target in others for backend in backends)
    return bool(backends) and not (is_served or operator.definition.has_written_derivative)


def ranked(operator: Operator, key: str | type) -> Sequence[Kernel]:
    """The written kernels to try. On a backend, the `fallback` runs if none of them accepts the call."""
    name = forced_name(operator)
    return candidates(operator, key) if name is None else _ranked_when_forced(operator, key, name)


@cached_per_operator
def _ranked_when_forced(operator: Operator, key: str | type, name: str) -> Sequence[Kernel]:
    found = candidates(operator, key)
    if not is_forced_at(operator, key, name):
        return found
    return [attrs.evolve(kernel, when=None) for kernel in found if kernel.method.name == name][:1]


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


def fallback(operator: Operator, backend: str) -> Method:
    """`forward`, for a call that no other kernel accepts."""
    if operator.definition.has_body:
        return operator.definition.forward
    device, declined = keys.method_name(backend), [kernel.method.name for kernel in candidates(operator, backend)]
    reason = f"the `when` of {' and of '.join(declined)} is false" if declined else "it has no kernel for that device"
    raise operator.missing(
        f"cannot run on {device}", f"{reason}, and forward has no body", f"Add a method `{device}`, or write forward"
    )


def accepting(operator: Operator, kernels: Iterable[Kernel], flat: Flat) -> Iterator[Kernel]:
    """Those of the kernels whose `when` holds for a call. Each `when` is asked only as the iterator reaches it."""
    for kernel in kernels:
        if kernel.when is not None:
            args, kwargs = operator.signature.rebuild(flat)
            if not kernel.when(operator.instance(flat), *args, **kwargs):
                continue
        yield kernel


def choose(operator: Operator, key: str | type, flat: Flat) -> Method | None:
    """The written kernel that runs, if one does."""
    for kernel in accepting(operator, ranked(operator, key), flat):
        return kernel.method
    return None


def certain(operator: Operator, backend: str) -> Method | None:
    """The method that runs for every call on a backend. None if that depends on a `when`, or is not declop's."""
    if operator.is_foreign(backend, *keys.COMPOSITES) or operator.definition.identity.existing:
        return None
    for kernel in ranked(operator, backend):
        return kernel.method if kernel.when is None else None
    return operator.definition.forward if operator.definition.has_body else None


def replaces_autograd(operator: Operator, backend: str) -> bool:
    """Whether a kernel, the class's own or somebody else's, takes the place of declop's autograd kernel."""
    key = keys.autograd_key(backend)
    return operator.is_foreign("Autograd", key) or bool(operator.kernels and candidates(operator, key))


def backend_for(operator: Operator, flat: Flat) -> str:
    """The backend that a call ends at. One with no tensor goes by its `device` argument, as torch's factories do."""
    tensors = tensors_in(flat)
    if tensors:
        return keys.backend_of(tensors)
    named = {slot.name: value for slot, value in zip(operator.signature.slots, flat) if isinstance(value, torch.device)}
    return keys.of_device(named.get("device") or next(iter(named.values()), None) or torch.get_default_device())
