"""Deciding whether a call may go straight to its kernel, and remembering that for tensors like these."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._read.definition import Method
from .._rules import kernels
from .._rules.forcing import may_be_forced
from .._rules.operator import Operator
from .._torch import guards, keys, library

ENABLED = os.environ.get("DECLOP_DIRECT", "1") != "0"

_REMEMBERED = 8


class Route(NamedTuple):
    """Generated code unpacks this by position."""

    guard: Callable[..., bool]
    """Holds for tensors that may take the route."""
    method: Method | None
    """The kernel. None where it is chosen anew for each call."""
    kernel: Callable[..., Any]
    """Takes the op and the arguments."""
    foreign: tuple[str, ...]
    """Registrations of others that would change the call."""
    requires_grad: bool
    backend: str


def _never(*tensors: object) -> bool:
    return False


CLOSED = Route(_never, None, _never, (), False, "")


class Routes:
    """The routes of one op. The one used last is a global of the generated code."""

    def __init__(self, operator: Operator, namespace: dict[str, Any]) -> None:
        self.operator, self.namespace = operator, namespace
        self.reset()
        operator.listeners.append(self.reset)

    def reset(self) -> None:
        self.guarded: dict[int, list[Route]] = {}
        self.by_keys: dict[tuple[int, bool], Route | None] = {}
        self.namespace["_d_route"] = CLOSED

    def find(self, *tensors: Any) -> Route | None:
        guarded, by_keys = self.guarded, self.by_keys
        known = guarded.get(len(tensors), ())
        for route in known:
            if route.guard(*tensors):
                return self._keep(route, guarded)
        if not (tensors and all(map(guards.is_plain, tensors))):
            return None
        key_set = keys.of_call(tensors)
        key = key_set.raw_repr(), any(tensor.requires_grad for tensor in tensors)
        found = by_keys[key] if key in by_keys else by_keys.setdefault(key, self._plan(key_set, key[1]))
        # A guard fails on a tensor that is passed twice, and cannot describe every layout.
        guardable = len(set(map(id, tensors))) == len(tensors) and all(map(_is_dense, tensors))
        if found is None or not guardable or len(known) >= _REMEMBERED or len(guarded) > _REMEMBERED:
            return found
        route = found._replace(guard=guards.tensor_guard(tensors))
        guarded[len(tensors)] = [*known, route]
        return self._keep(route, guarded)

    def _keep(self, route: Route, guarded: object) -> Route:
        self.namespace["_d_route"] = route
        if guarded is not self.guarded:  # another thread has changed the op meanwhile
            self.namespace["_d_route"] = CLOSED
        return route

    def _plan(self, key_set: keys.KeySet, requires_grad: bool) -> Route | None:
        operator, definition = self.operator, self.operator.definition
        backend, autocast = keys.plain_backend(key_set), keys.autocast_device(key_set)
        if backend is None or not operator.is_current or (autocast and definition.options.autocast):
            return None
        above = keys.on_the_way(key_set, backend)
        if any(kernels.candidates(operator, key) for key in above):
            return None
        foreign = tuple(library.foreign_name(operator.qualname, key) for key in [*above, backend, *keys.COMPOSITES])
        found = kernels.candidates(operator, backend)
        is_fixed = not may_be_forced(operator) and (found[0].when is None if found else definition.has_body)
        method = (found[0].method if found else definition.forward) if is_fixed else None
        if method is None or definition.forward.takes_needs:
            return None
        kernel = method.function
        if autocast:
            kernel = functools.partial(_without_autocast, autocast, kernel)
        return Route(_never, method, kernel, foreign, requires_grad, backend)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _without_autocast(device: str, kernel: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    torch.set_autocast_enabled(device, False)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device, True)
