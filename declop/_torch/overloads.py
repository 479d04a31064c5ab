"""The `OpOverload` of an op that is unregistered, and perhaps defined again.

For each name, the dispatcher keeps a borrowed pointer to the first `OpOverload` that it showed to Python, and passes
that one to every dispatch mode ever after. So there is one object for each name, which is never freed. It refuses calls
while the name is free, and becomes the new op once there is one.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import C, T

_retired: dict[str, Any] = {}
_fillers: dict[str, Any] = {}


def is_defined(qualname: str) -> bool:
    name, _, overload = qualname.partition(".")
    try:
        if not C._dispatch_has_kernel(qualname.rstrip(".")):  # It knows the name or not, and that spares an exception.
            return False
        C._dispatch_find_schema_or_throw(name, overload)
    except RuntimeError:
        return False
    return qualname not in _fillers


def find(qualname: str) -> Any:
    namespace, _, rest = qualname.partition("::")
    name, _, variant = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name)
    found = getattr(packet, variant or "default")
    old = _retired.pop(qualname, None)
    if old is None:
        return found
    old.__class__ = type(found)
    vars(old).clear()
    old.__init__(packet, vars(found).get("_cpp_dispatch_handle", found._op), found._op_dk, found._schema, found._tags)
    setattr(packet, variant or "default", old)
    return old


def intercept(overload: Any, function: Callable[..., Any], *first: object) -> None:
    """Let `function` take each call from Python, after `first` and the function that leads into the dispatcher.

    Do this before anything has hashed the overload. A packet loses it again when it gets another overload.
    """
    packet = overload._overloadpacket
    for owner in [overload, packet] if len(packet._overload_names) == 1 else [overload]:
        front = functools.partial(function, *first, owner._op)
        vars(front).update(__module__=packet.__module__, __name__=owner._op.__name__, __doc__=owner._op.__doc__)
        if owner is packet:
            _forget_function(packet)
            _script_functions()[id(front)] = packet._qualified_op_name
        owner._op = front


class _Gone:
    """Takes the place of a function that leads into the dispatcher. It keeps that function's hash for its owner."""

    def __init__(self, qualname: str, function: object) -> None:
        self.qualname, self.hash = qualname, hash(function)

    def __hash__(self) -> int:
        return self.hash

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"The op {self.qualname} was unregistered. Define it, and look it up again.")


class _Retired(T._ops.OpOverload):  # type: ignore[misc]
    """It notices when somebody else defines the name, as with `torch.library`."""

    def _revive(self) -> bool:
        return is_defined(self._name) and find(self._name) is self

    @property
    def _schema(self) -> object:
        self._revive()
        return vars(self)["_schema"]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return (self if self._revive() else self._op)(*args, **kwargs)

    def redispatch(self, /, *args: object, **kwargs: object) -> Any:
        return (self.redispatch if self._revive() else self._op)(*args, **kwargs)


def refresh(qualname: str) -> None:
    """A packet knows only the overloads that there were when it was made."""
    stem, _, variant = qualname.partition(".")
    namespace, _, name = stem.partition("::")
    packet = vars(getattr(torch.ops, namespace)).get(name)
    if packet is not None:
        _drop(packet, variant or "default")
        _forget_function(packet)
        T._ops._refresh_packet(packet)


def _script_functions() -> dict[int, str]:
    """TorchScript lists each packet's function by its address, and never takes one off the list."""
    builtins = sys.modules.get("torch.jit._builtins")
    return builtins._get_builtin_table() if builtins else {}


def _forget_function(packet: Any) -> None:
    _script_functions().pop(id(packet._op), None)


def forget_dispatch(overload: Any) -> None:
    """Tracers dispatch in Python, and remember where each key led."""
    overload._dispatch_cache.clear()


def retire(overload: Any) -> None:
    """Call this once the op's schema has left the dispatcher."""
    qualname, packet = overload._name, overload._overloadpacket
    stem, _, variant = qualname.partition(".")
    namespace, _, name = stem.partition("::")
    T._ops.cached_ops.discard(overload)
    forget_dispatch(overload)
    vars(overload).pop("_handle", None)
    overload._pyobj_dispatcher = None
    overload._op = overload._op_dk = _Gone(qualname, overload._op)
    overload.__class__ = _Retired
    _retired[qualname] = overload
    if _has_overloads(qualname):
        refresh(qualname)
    else:
        _drop(packet, variant or "default")
        _forget_function(packet)
        packet._op = _Gone(stem, packet._op)
        _drop(getattr(torch.ops, namespace), name)
    schemas = sys.modules.get("torch.fx.operator_schemas")
    if schemas is not None:
        schemas._SCHEMA_TO_SIGNATURE_CACHE.pop((stem, variant), None)


def _has_overloads(qualname: str) -> bool:
    """TorchScript's registry cannot forget the second of two overloads with equal arguments.

    Its entry breaks every later look-up unless the name has a schema, so that name gets one which no call fits.
    """
    stem, _, variant = qualname.partition(".")
    try:
        return bool(C._jit_get_schemas_for_operator(stem))
    except RuntimeError:
        namespace, _, name = qualname.partition("::")
        filler = _fillers[qualname] = C._dispatch_library("FRAGMENT", namespace, "", "declop", 0)
        filler.define(f"{name}(*, Stream unregistered_{variant}) -> ()", "", ())
        return True


def make_room(qualname: str) -> None:
    """Call this before the name is defined."""
    if qualname in _fillers:
        _fillers.pop(qualname).reset()


def _drop(owner: Any, name: str) -> None:
    vars(owner).pop(name, None)
    with contextlib.suppress(ValueError):
        owner._dir.remove(name)
