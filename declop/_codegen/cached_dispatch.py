"""Deciding whether a call may go straight to its kernel, and remembering that for tensors like these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from .._dispatch import fast_path, kernels
from .._dispatch.forcing import may_be_forced
from .._dispatch.operator import Operator
from .._torch import guards, keys
from . import function_forward
from .source import Module, indented, passing

_REMEMBERED = 8


class Route(NamedTuple):
    """Generated code gets this as a plain tuple, which it unpacks several times faster."""

    guard: Callable[..., bool]
    """Holds for tensors that may take the route."""
    kernel: Callable[..., Any]
    """Takes the op, `needs` if `forward` does, and the arguments."""
    foreign: frozenset[str]
    """Registrations of others that would change the call."""
    requires_grad: bool
    """The call passes autograd, and some tensor requires a gradient; in the entrance, may require one."""
    recorder: Callable[..., Any] | None
    """Runs the kernel and records the gradient. None where that is left to the dispatcher's rule."""
    backend: str
    casts: bool
    """The op's autocast policy applies."""


Unpacked: TypeAlias = tuple[Any, ...]


def _never(*tensors: object) -> bool:
    return False


CLOSED: Unpacked = tuple(Route(_never, _never, frozenset(), False, None, "", False))
FIELDS = ", ".join(f"_d_{field}" for field in Route._fields)


class Routes:
    """The routes of one op. For each number of tensors, the last one used is among the globals of its code."""

    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.module = operator, module
        self.names: dict[int, str] = {}
        self.reset()
        operator.on_change(self.reset)

    @functools.cached_property
    def recorders(self) -> function_forward.Recorders:
        return function_forward.Recorders(self.operator, self.module)

    def announce(self, count: int) -> str:
        """The global for calls that always have this many tensors."""
        name = self.names[count] = f"_d_route_{count}"
        self.module.globals.setdefault(name, CLOSED)
        return name

    def reset(self) -> None:
        self.guarded: dict[int, list[Unpacked]] = {}
        self.following: dict[object, Unpacked] = {}
        """For a guard, the route that was taken when it last failed. A model makes its calls in a fixed order."""
        self.by_keys: dict[tuple[int, bool, bool], Route | None] = {}
        self.module.globals.update(
            dict.fromkeys(self.names.values(), CLOSED), _d_route_by_count={}, _d_route_by_keys={}
        )

    def find(self, failed: object, *tensors: Any) -> Unpacked | None:
        guarded, following, count = self.guarded, self.following, len(tensors)
        route = following.get(failed, CLOSED)
        if not route[0](*tensors):
            for route in guarded.get(count, ()):
                if route[0] is not failed and route[0](*tensors):
                    break
            else:
                distinct = {id(tensor): tensor for tensor in tensors}.values()  # a guard takes no tensor twice
                return self.find(None, *distinct) if len(distinct) < count else self._learn(tensors, guarded)
            if failed not in (None, _never):
                following[failed] = route
        self.module.globals["_d_route_by_count"][count] = route
        if count in self.names:
            self.module.globals[self.names[count]] = route
        if guarded is not self.guarded:  # another thread has changed the op meanwhile
            self.reset()
        return route

    def _learn(self, tensors: tuple[Any, ...], guarded: dict[int, list[Unpacked]]) -> Unpacked | None:
        if not (tensors and all(map(guards.is_plain, tensors))):
            return None
        by_keys, key_set = self.by_keys, keys.of_call(tensors)
        has_autograd = keys.has_autograd(key_set)
        state = has_autograd and any(tensor.requires_grad for tensor in tensors), keys.is_at_the_top()
        key = key_set.raw_repr(), *state
        route = by_keys[key] if key in by_keys else by_keys.setdefault(key, self._plan(key_set, *state))
        known = guarded.get(len(tensors), ())
        if route is not None and max(len(known), len(guarded)) < _REMEMBERED and guards.can_guard(tensors):
            route = route._replace(guard=(guards.tensor_guard if has_autograd else guards.thread_guard)(tensors))
            guarded[len(tensors)] = [*known, tuple(route)]
        return route

    def from_dispatcher(self, key_set: keys.KeySet) -> Unpacked:
        """The route for a call that the dispatcher has brought this far. Its guard means nothing."""
        known = self.module.globals["_d_route_by_keys"]
        is_counted = self.operator.signature.mutable and keys.top(key_set) in keys.BACKENDS  # at a key further up
        plan = None if is_counted else self._plan(key_set, keys.has_autograd(key_set), True)
        route: Unpacked = known.setdefault(key_set.raw_repr(), tuple(plan or CLOSED))
        return route

    def _plan(self, key_set: keys.KeySet, requires_grad: bool, is_at_the_top: bool) -> Route | None:
        operator = self.operator
        direct = fast_path.direct_call(operator, key_set)
        if direct is None:
            return None
        backend, autocast, foreign = direct
        kernel = self._kernel(backend)
        if autocast:
            kernel = _without_autocast(autocast, kernel)
        if not is_at_the_top:
            kernel = _as_kernel(kernel)
        records = self.recorders.get(backend, kernel) if requires_grad else None
        casts = bool(autocast and operator.definition.options.autocast)
        return Route(_never, kernel, foreign, requires_grad, records, backend, casts)

    def _kernel(self, backend: str) -> Callable[..., Any]:
        """One function for all of a backend's kernels, as a route holds it."""
        operator, module = self.operator, self.module
        definition, name = operator.definition, module.name
        found = kernels.candidates(operator, backend)
        if not (may_be_forced(operator) or definition.forward.takes_needs):
            if found and found[0].when is None:
                return found[0].method.function
            if not found and definition.has_body:
                return definition.forward.function
        given = ", ".join(["_d_op", *passing(definition.parameters)])
        needs = "needs=_d_needs" * definition.forward.takes_needs
        lines = []
        if may_be_forced(operator):
            flat = f"{name(operator.signature, 'signature')}.flatten(_d_op, [{', '.join(p.name for p in definition.parameters)}])"
            chosen = f"{name(kernels.choose)}({name(operator, 'operator')}, {backend!r}, {flat})"
            lines.append(f"_d_method = {chosen} or {name(kernels.fallback)}({name(operator)}, {backend!r})")
        else:
            for kernel in found:
                method = kernel.method
                call = f"return {name(method.function)}({given}{f', {needs}' * method.takes_needs})"
                lines += [f"if {name(kernel.when, 'when')}({given}):", f"    {call}"] if kernel.when else [call]
            if definition.has_body and not needs:
                lines.append(f"return {name(definition.forward.function)}({given})")
            lines.append(f"_d_method = {name(kernels.fallback)}({name(operator, 'operator')}, {backend!r})")
        if needs:
            lines += ["if _d_method.takes_needs:", f"    return _d_method.function({given}, {needs})"]
        lines.append(f"return _d_method.function({given})")
        first = ["_d_op", *["_d_needs"] * bool(needs)]
        header = f"def _d_choose_kernel({module.header(definition.parameters, *first)}):"
        chooser: Callable[..., Any] = module.define("_d_choose_kernel", [header, *indented(lines)])
        return chooser


def _as_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: object, **kwargs: object) -> Any:
        with keys.as_kernel():
            return kernel(*args, **kwargs)

    return run


def _without_autocast(device: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    switch = torch.set_autocast_enabled

    def run(*args: object, **kwargs: object) -> Any:
        try:
            switch(device, False)
            return kernel(*args, **kwargs)
        finally:
            switch(device, True)

    return run
