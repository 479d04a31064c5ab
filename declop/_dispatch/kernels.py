"""Which kernel runs.

`ranked` is the rule: the kernels to try for a call, in order. The general rules and the checker try them with
`accepting`, generated code prints them as a chain of `if`s, and a compiler asks whether the first is `certain`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch

from .._errors import ArgumentError, DeclopError, place_of
from .._lower.signature import Flat, tensors_in
from .._read.definition import Function, Kernel, Method
from .._torch import keys, library
from . import current_device, declarations, first_calls, forcing
from .forcing import BY_PRIORITY, KernelRequest
from .operator import Operator, cached_per_operator
from .unsupported import Unsupported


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
    definition = operator.definition
    if key == "Meta" and (definition.fake or definition.has_body or definition.options.gufunc):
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


def ranked(operator: Operator, key: str | type, flat: Flat | None = None) -> Sequence[Kernel]:
    """The written kernels to try. On a backend, the `fallback` runs if none of them accepts the call.

    A tuning is asked only if the call is given.
    """
    request = forcing.request_for(operator)
    if request == BY_PRIORITY:
        return candidates(operator, key)
    is_tuned = request.chooser is not None and flat is not None and is_device(key)
    return ranked_for(operator, key, request, request.chooser(*flat) if is_tuned else None)  # type: ignore[misc]


@cached_per_operator
def ranked_for(
    operator: Operator, key: str | type, request: KernelRequest, tuned: str | None = None
) -> Sequence[Kernel]:
    """`tuned` is the name that the tuning has for the call."""
    found = candidates(operator, key)
    if request.forced is not None:
        if not is_forced_at(operator, key, request.forced):
            return found
        return [attrs.evolve(kernel, when=None) for kernel in found if kernel.method.name == request.forced][:1]
    if key == "Meta":
        return found
    first: list[Kernel] = []
    is_strict = request.strict and is_device(key)
    for name in request.preferred if is_strict else [*request.preferred, tuned]:
        if name == "forward" and operator.definition.has_body:
            return first
        first += [kernel for kernel in found if kernel.method.name == name and kernel not in first]
    return first if is_strict else first + [kernel for kernel in found if kernel not in first]


def is_device(key: str | type) -> bool:
    """Whether real data is computed at this key."""
    return key in keys.BACKENDS and key != "Meta"


def forbids_fallback(key: str | type, request: KernelRequest) -> bool:
    """Whether it is an error if none of the ranked kernels accepts a call."""
    return request.strict and is_device(key) and "forward" not in request.preferred


def is_forced_at(operator: Operator, key: str | type, name: str) -> bool:
    """A forced kernel sets aside the others at its key, and those on the way there, but none below."""
    forcing.check_name(operator, name)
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
            f"{operator.title}.{name} is forced by {forcing.forced_by(operator)}, but is no kernel for "
            f"{keys.method_name(str(key))}. Force another, or move the arguments."
        )
    return is_backend


def fallback(operator: Operator, backend: str, flat: Flat | None = None) -> Method:
    """`forward`, for a call that no other kernel accepts."""
    if operator.definition.has_body:
        return operator.definition.forward
    device, found = keys.method_name(backend), candidates(operator, backend)
    if operator.forward_op is not None:
        why = "none of its kernels takes this call" + _reasons(operator, found, backend, flat)
        raise operator.missing(f"cannot run on {device}", why, "Write backward, or a kernel for such calls")
    reason = "it has no kernel for that device, and forward has no body"
    if found:
        reason = "none of its kernels takes this call, and forward has no body" + _reasons(
            operator, found, backend, flat
        )
    raise operator.missing(f"cannot run on {device}", reason, f"Add a method `{device}`, or write forward")


def _reasons(operator: Operator, kernels: Iterable[Kernel], backend: str | type, flat: Flat | None) -> str:
    reasons: dict[str, str | None] = {}
    for kernel in kernels if flat is not None else ():
        if kernel in candidates(operator, backend):
            reasons[kernel.method.name] = refusal(operator, kernel, flat or [])
        else:
            target = getattr(kernel.target, "__name__", kernel.target)
            reasons.setdefault(kernel.method.name, f"it is for {target}, and this call is on {backend}")
    return "".join(f"\n  not {name}: {reason}" for name, reason in reasons.items())


def refusal(operator: Operator, kernel: Kernel, flat: Flat) -> str | None:
    """Why a kernel does not take a call, or None if it does. The `when` is asked last, so it may rely on the rest."""
    if kernel.refusal is not None:
        return kernel.refusal(flat, kernel.when)
    arguments = operator.signature.arguments
    dtypes = ((each.parameter.name, tensor.dtype) for each in arguments for tensor in each.tensors(flat))
    if reason := declarations.unmet(kernel.declared, dtypes):
        return reason
    if kernel.when is None:
        return None
    args, kwargs = operator.signature.rebuild(flat)
    answer = current_device.call(flat, kernel.when, operator.instance(flat), *args, **kwargs)
    return read_answer(operator, kernel.when, answer)


def read_answer(operator: Operator, when: Function, answer: object) -> str | None:
    """The refusal that a `when` means by its answer, if any."""
    if isinstance(answer, Unsupported):
        return str(answer.reason)
    name = getattr(when, "__name__", when)
    if not answer:
        return f"its `when`, {name}, is false"
    if isinstance(answer, str):
        first_calls.of(operator).warn(
            "when returns a string",
            place_of(when),
            f"{operator.title}: the `when` {name} returned the string {answer!r}. A string is true, so the kernel runs."
            f"\nTo decline the call, return declop.Unsupported({answer!r}). To accept it, return True.",
        )
    return None


def accepting(operator: Operator, kernels: Iterable[Kernel], flat: Flat) -> Iterator[Kernel]:
    """Those of the kernels whose declarations and `when` hold. Each is asked only as the iterator reaches it."""
    return (kernel for kernel in kernels if refusal(operator, kernel, flat) is None)


def choose(operator: Operator, key: str | type, flat: Flat) -> Method | None:
    """The written kernel that runs, if one does."""
    if not is_device(key):
        forcing.keep_graph_while(operator, lambda: [kernel.method for kernel in ranked(operator, key)], key)
    tried = ranked(operator, key, flat)
    for kernel in accepting(operator, tried, flat):
        return kernel.method
    if error := why_none_may_run(operator, key, flat):
        raise error
    return None


def why_none_may_run(operator: Operator, key: str | type, flat: Flat) -> DeclopError | None:
    """For a call that none of the ranked kernels accepts: the error, if the caller has ruled out all the others."""
    request = forcing.request_for(operator)
    if request.forced is not None:
        for kernel in ranked(operator, key):
            if kernel.method.name == request.forced:
                return ArgumentError(
                    f"{operator.title}.{request.forced} is forced by {forcing.forced_by(operator)}, but "
                    f"{refusal(operator, kernel, flat)}. Force another."
                )
    if not forbids_fallback(key, request):
        return None
    named = [kernel for kernel in operator.kernels if kernel.method.name in request.preferred]
    return operator.missing(
        "cannot run as preferred",
        f"{forcing.preferred_by()} is strict, and no kernel that it names takes this call"
        + _reasons(operator, named, key, flat),
        'Add a name to fall back on, such as "forward", or drop strict',
    )


def takes_every_call(kernel: Kernel) -> bool:
    return kernel.when is None and declarations.always_hold(kernel.declared)


def certain(operator: Operator, backend: str) -> Method | None:
    """The method that runs for every call on a backend. None if that depends on the call, or is not declop's."""
    forcing.keep_graph_while(operator, lambda: _certain(operator, backend), ("certain", backend))
    return _certain(operator, backend)


def _certain(operator: Operator, backend: str) -> Method | None:
    if operator.is_foreign(backend, *keys.COMPOSITES) or operator.definition.identity.existing:
        return None
    request = forcing.request_for(operator)
    if request.chooser is not None and candidates(operator, backend):
        return None
    return certain_among(operator, backend, request, ranked(operator, backend))


def certain_among(operator: Operator, backend: str, request: KernelRequest, order: Sequence[Kernel]) -> Method | None:
    for kernel in order:
        if not declarations.missing_modules(kernel.declared) or request.forced:
            return kernel.method if takes_every_call(kernel) else None
    return (
        operator.definition.forward if operator.definition.has_body and not forbids_fallback(backend, request) else None
    )


def sets_backward_kernels_aside(operator: Operator, backend: str) -> bool:
    """Whether `backward` or `forward` is asked for in their place. The forward pass must know what to save."""
    forcing.keep_graph_while(operator, lambda: _sets_aside(operator, backend), ("backward", backend))
    return _sets_aside(operator, backend)


def _sets_aside(operator: Operator, backend: str) -> bool:
    backward_op = operator.backward_op
    if backward_op is None or not forcing.may_be_forced(operator):
        return False
    request = forcing.request_for(backward_op)
    if request.forced is not None:  # It is an error if that is a kernel of another device.
        return request.forced == "backward" or not is_forced_at(backward_op, backend, request.forced)
    if forcing.request_for(operator).forced == "forward":
        return True
    own = {kernel.method.name for kernel in candidates(backward_op, backend)}
    first = next((name for name in request.preferred if name in own or name in ("backward", "forward")), None)
    return first in ("backward", "forward")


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
