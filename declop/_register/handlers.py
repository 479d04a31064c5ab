"""The functions that the dispatcher calls. Each looks up the op's current definition, and runs a rule of it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .._lower.signature import Flat, tensors_in
from .._rules import aliasing, kernels, python, transforms
from .._rules.compiling import fake
from .._rules.operator import Operator
from .._torch import keys, library, tables, tracing
from . import table


class Holder(Protocol):
    operator: Operator


class _Running(threading.local):
    def __init__(self) -> None:
        self.kernels: set[tuple[str, str]] = set()


_running = _Running()


def written_at(operator: Operator, key: str, flat: Flat) -> Flat | None:
    """Run the kernel that is written for a key above the backends, if one takes this call.

    Where such a kernel calls its own op, that call goes on as if the kernel were not there.
    """
    mark = operator.qualname, key
    if not kernels.candidates(operator, key) or mark in _running.kernels:
        return None
    method = kernels.choose_for(operator, key, flat)
    if method is None:
        return None
    _running.kernels.add(mark)
    try:
        if key in keys.AUTOCAST:
            with keys.without(key):
                returns = operator.run(method, flat)
        else:
            returns = operator.run(method, flat)
    finally:
        _running.kernels.remove(mark)
    return returns if "Batched" in key or "FuncTorch" in key else aliasing.unshared(returns, tensors_in(flat))


def _pass_on(key: str, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    return operator.redispatch(key_set & keys.after(key), flat)


def _through(handler: library.Handler, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    args, kwargs = operator.signature.unbind(flat)
    return operator.signature.from_dispatcher(handler(key_set, *args, **kwargs))


def as_it_is(qualname: str, key: str) -> table.KeyRule:
    """What serves a key now, for when declop has taken its place."""
    served = tables.resolved(qualname).get(key)
    if served is None or served.falls_through:
        return functools.partial(_pass_on, key)
    return functools.partial(_through, library.current_handler(qualname, key))


def rule_at(qualname: str, key: str) -> table.KeyRule:
    """Call this before the key is registered. The rule serves any later definition with the same schema too."""
    if key == keys.TRANSFORMS:
        torchs_own = library.current_handler(qualname, key)
        return lambda *call: transforms.at_transforms(torchs_own, *call)
    return table.rule_at(key) or as_it_is(qualname, key)


def at_key(holder: Holder, key: str, rule: table.KeyRule) -> library.Handler:
    return functools.partial(_at_key, holder, key, rule)


@tracing.never_captured
def _at_key(
    holder: Holder, key: str, rule: table.KeyRule, key_set: keys.KeySet, /, *args: object, **kwargs: object
) -> Any:
    operator = holder.operator
    flat = operator.signature.bind(args, kwargs)
    returns = None
    if operator.kernels and not table.is_backend(key):
        here = library.autograd_key(library.backend_in(key_set)) if key == "Autograd" else key
        returns = written_at(operator, here, flat)
    return operator.signature.to_dispatcher(rule(operator, key_set, flat) if returns is None else returns, flat)


def with_entrance(holder: Holder, key: str, handler: library.Handler) -> library.Handler:
    """The first key of a plain call tries the kernel that is generated for the op."""
    if key != "Autograd" and not table.is_backend(key):
        return handler
    return functools.partial(_with_entrance, holder, handler, key == "Autograd")


@tracing.never_captured
def _with_entrance(holder: Holder, handler: library.Handler, is_first: bool, /, *args: Any, **kwargs: object) -> Any:
    # In inference mode a call passes no autograd key, and so it enters at its backend.
    enters = is_first or (torch.is_inference_mode_enabled() and keys.is_at_the_top())
    result = holder.operator.entrance(*args, **kwargs) if enters else NotImplemented
    return handler(*args, **kwargs) if result is NotImplemented else result


@tracing.never_captured
def with_bypass(holder: Holder, dispatch: library.Handler, /, *args: object, **kwargs: object) -> Any:
    """What a call to `torch.ops` runs in place of `dispatch`."""
    try:
        result = holder.operator.bypass(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        result = NotImplemented  # The arguments do not fit the parameters, and torch has its own error for that.
    return dispatch(*args, **kwargs) if result is NotImplemented else result


def for_tracers(holder: Holder, rule: Callable[[Operator, Flat], Flat] = fake.fake) -> library.Handler:
    @tracing.never_captured
    def handler(*args: object, **kwargs: object) -> Any:
        operator = holder.operator
        operator.was_traced = True
        flat = operator.signature.bind(args, kwargs)
        returns = written_at(operator, "Meta", flat) if operator.kernels else None
        return operator.signature.to_dispatcher(rule(operator, flat) if returns is None else returns, flat)

    return handler


def in_python(operator: Operator, kind: type) -> library.Handler | None:
    """For a dispatch mode, or a Tensor subclass."""
    rules = python.rules_for(operator, kind)
    if not rules:
        return None

    @tracing.never_captured
    def handler(owner: Any, func: object, types: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        flat = operator.signature.bind(args, kwargs or {})
        for rule in rules:
            returns = rule(operator, owner, flat)
            if returns is not None:
                return operator.signature.to_dispatcher(returns, flat)
        return owner.__torch_dispatch__(func, types, args, kwargs)

    return handler
