"""Dispatch keys: their names, and the sets that tensors and threads carry."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from . import C

KeySet: TypeAlias = Any

DEFAULT = "CompositeExplicitAutograd"
COMPOSITES = (DEFAULT, "CompositeExplicitAutogradNonFunctional")
TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


@functools.cache
def parse(name: str) -> Any:
    """The dispatch key with this name, or None."""
    return C.DispatchKey.__members__.get(name) or C._parse_dispatch_key(name)


@functools.cache
def key_set(*names: str) -> KeySet:
    return functools.reduce(lambda left, right: left | right, (C.DispatchKeySet(parse(name)) for name in names))


_MEMBERS = list(C.DispatchKey.__members__)
DEVICES: tuple[str, ...] = tuple(
    _MEMBERS[_MEMBERS.index("StartOfDenseBackends") + 1 : _MEMBERS.index("EndOfDenseBackends")]
)
_LAYOUTS = {"": "", "sparse_": "Sparse", "sparse_csr_": "SparseCsr", "quantized_": "Quantized"}
_LAYOUTS["nested_tensor_"] = "NestedTensor"

METHOD_KEYS: dict[str, str] = {
    prefix + device.lower(): layout + device
    for prefix, layout in _LAYOUTS.items()
    for device in DEVICES
    if device != "Meta" and layout + device in C.DispatchKey.__members__
} | {"mkldnn_cpu": "MkldnnCPU"}
"""The name of each kernel method, and its dispatch key."""

BACKENDS = frozenset(METHOD_KEYS.values()) | {layout + "Meta" for layout in _LAYOUTS.values()}
AUTOCAST: dict[str, str] = {
    name: name.removeprefix("Autocast").lower() for name in _MEMBERS if name.startswith("Autocast")
}

_AUTOGRAD = key_set("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_IN_PLACE = parse("ADInplaceOrView")
_AUTOGRAD_FUNCTIONALITY = parse("AutogradFunctionality")
_AUTOGRAD_LEVELS = (_AUTOGRAD_FUNCTIONALITY, parse("AutogradOther"), parse("AutogradNestedTensor"))
_FUNCTIONALIZE = parse("Functionalize")
_CONJUGATE = parse("Conjugate")
_AUTOCAST_MPS = parse("AutocastMPS")
_PASS_THROUGH = _AUTOGRAD | key_set("BackendSelect", *AUTOCAST)
_NOTHING = contextlib.nullcontext()

from_raw = C.DispatchKeySet.from_raw_repr
of_tensor = C._dispatch_keys
included = C._dispatch_tls_local_include_set
excluded = C._dispatch_tls_local_exclude_set
_is_excluded = C._dispatch_tls_is_dispatch_key_excluded


def method_key(name: str) -> str | None:
    """The key that a method with this name serves. An out-of-tree device goes by the name that it was given."""
    if name in METHOD_KEYS:
        return METHOD_KEYS[name]
    custom = C._get_privateuse1_backend_name()
    return METHOD_KEYS.get(name.removesuffix(custom) + "privateuse1") if name.endswith(custom) else None


def method_name(key: str) -> str:
    name = next((name for name, served in METHOD_KEYS.items() if served == key), key)
    return name.replace("privateuse1", C._get_privateuse1_backend_name())


def of_device(device: torch.device) -> str:
    return str(C._dispatch_key_for_device(device.type))


def covers(target: str, key: str) -> bool:
    """Whether a kernel registered for `target`, which may be an alias, serves `key`."""
    return target == key or (parse(key) is not None and C._dispatch_is_included_in_alias(parse(key), parse(target)))


def is_alias(key: str) -> bool:
    return bool(C._dispatch_is_alias_key(parse(key)))


@functools.cache
def _top(raw: int) -> str:
    return str(C._dispatch_key_name(C.DispatchKeySet.from_raw_repr(raw).highestPriorityTypeId()))


def top(keys: KeySet) -> str:
    return _top(keys.raw_repr())


@functools.cache
def after(key: str) -> KeySet:
    """The keys that the dispatcher visits later than this one."""
    return C._after_autograd_keyset if key.startswith("Autograd") else C._dispatch_keyset_full_after(parse(key))


@functools.cache
def _plain_backend(raw: int) -> str | None:
    name = top(C.DispatchKeySet.from_raw_repr(raw) - _PASS_THROUGH)
    return name if name in BACKENDS and not name.endswith("Meta") else None


def plain_backend(keys: KeySet) -> str | None:
    """The backend that these keys lead to, if nothing but autograd and autocast lies on the way."""
    return _plain_backend(keys.raw_repr())


def autograd_key(backend: str) -> str:
    if "Nested" in backend:
        return "AutogradNestedTensor"
    return "Autograd" + (backend if backend in DEVICES else "Other")


def on_the_way(keys: KeySet, backend: str) -> list[str]:
    """The keys and aliases that a call with these plain keys passes before its backend."""
    own = autograd_key(backend)
    names = [name for name in (*AUTOCAST, own, "ADInplaceOrView", "BackendSelect") if keys.has(parse(name))]
    return [*names, "Autograd"] if own in names else names


def has_autograd(keys: KeySet) -> bool:
    return any(map(keys.has, _AUTOGRAD_LEVELS))


def without_autograd(keys: KeySet) -> KeySet:
    return keys - _AUTOGRAD


def is_at_the_top() -> bool:
    """False inside a kernel or a mode, where the dispatcher has turned off keys that a kernel would turn on again."""
    return not _is_excluded(_CONJUGATE) and (torch.is_inference_mode_enabled() or with_autograd() is _NOTHING)


def of_call(tensors: Iterable[torch.Tensor]) -> KeySet:
    """The keys that the dispatcher would compute for a call with these tensors, on this thread."""
    keys = included()
    for tensor in tensors:
        keys = keys | of_tensor(tensor)
    return keys - excluded()


def backend_of(tensors: Iterable[torch.Tensor]) -> str:
    """The backend that a call with these tensors ends at, whatever wraps or imitates them."""
    found = "CPU"
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_quantized:
            return top(of_tensor(tensor) & after("BackendSelect"))
        if not tensor.is_cpu:
            found = of_device(tensor.device)
    return found


def autocast_device(keys: KeySet) -> str | None:
    """The device type whose autocast acts on a call with these keys."""
    for name, device in AUTOCAST.items():
        if keys.has(parse(name)):
            return str(C._get_privateuse1_backend_name()) if device == "privateuse1" else device
    return None


@functools.cache
def _with_autograd(include: int, exclude: int, also: tuple[str, ...], is_inference: bool) -> tuple[KeySet, KeySet]:
    remaining = from_raw(exclude) if is_inference else from_raw(exclude) - _AUTOGRAD
    return from_raw(include).remove(parse("FuncTorchVmapMode")), remaining - key_set(*also) if also else remaining


def with_autograd(*also: str) -> contextlib.AbstractContextManager[object]:
    """Undo the exclusions that the dispatcher made on the way down, so that code runs as it would at the top."""
    if not (also or _is_excluded(_IN_PLACE) or _is_excluded(_AUTOGRAD_FUNCTIONALITY)):
        return _NOTHING
    sets = _with_autograd(included().raw_repr(), excluded().raw_repr(), also, torch.is_inference_mode_enabled())
    guard: contextlib.AbstractContextManager[object] = C._ForceDispatchKeyGuard(*sets)
    return guard


LAZY_VIEWS = ("Conjugate", "Negative", "ZeroTensor")
OF_TRANSFORMS = (
    *(TRANSFORMS, "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper"),
    *("FuncTorchBatched", "FuncTorchVmapMode", "Batched", "VmapMode"),
)


def as_kernel() -> contextlib.AbstractContextManager[object]:
    """Under a dispatch mode, torch turns off every key above the mode's. So `x.conj() * y` would lose its conjugation,
    and `torch.func` would fail."""
    state = C._are_functorch_transforms_active(), torch.is_inference_mode_enabled()
    sets = _as_kernel(included().raw_repr(), excluded().raw_repr(), *state)
    guard: contextlib.AbstractContextManager[object] = C._ForceDispatchKeyGuard(*sets)
    return guard


@functools.cache
def _as_kernel(include: int, exclude: int, is_transformed: bool, is_inference: bool) -> tuple[KeySet, KeySet]:
    also: tuple[str, ...] = LAZY_VIEWS
    if not is_transformed:
        also += OF_TRANSFORMS if from_raw(include).has(_FUNCTIONALIZE) else (*OF_TRANSFORMS, "Functionalize")
    return _with_autograd(include, exclude, also, is_inference)


def without(key: str) -> contextlib.AbstractContextManager[object]:
    guard: contextlib.AbstractContextManager[object] = C._ExcludeDispatchKeyGuard(key_set(key))
    return guard


def is_autocasting() -> bool:
    """On any device. torch's own test leaves MPS out."""
    return bool(C._is_any_autocast_enabled()) or not _is_excluded(_AUTOCAST_MPS)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return C._DisableAutocast() if is_autocasting() else _NOTHING


below_autograd = C._AutoDispatchBelowAutograd
below_in_place = C._AutoDispatchBelowADInplaceOrView
