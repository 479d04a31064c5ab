"""Remembering where calls with certain tensors go, so that the next one needs only a guard.

`fast_path` and `kernels` decide. This module turns their answer into a `CachedDispatch`, and keeps the one that was
used last among the globals of the generated code, where it is quickest to reach.

The guard is Dynamo's `TensorGuards`, which compares the type, dtype, rank and dispatch keys of the tensors. It
overlooks some dispatch modes, so a call tests for those before it asks the guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from .._dispatch import current_device, declarations, fast_path, first_calls, forcing
from .._dispatch.operator import Operator
from .._torch import guards, keys, transforms
from . import choose_kernel
from .source import Module

_REMEMBERED = 256
"""So many forms of call get a guard. Any others are looked up by their dispatch keys each time."""


class CachedDispatch(NamedTuple):
    """Generated code gets this as a plain tuple, which it unpacks several times faster."""

    guard: Callable[..., bool]
    """Holds for tensors that may be dispatched this way."""
    kernel: Callable[..., Any]
    """Takes the op, `needs` if `forward` does, and the arguments."""
    unless_registered: frozenset[str]
    requires_grad: bool
    """The call passes autograd, and some tensor requires a gradient; in the dispatcher's kernel, may require one."""
    node: Callable[..., Any] | None
    """Runs the kernel and records the gradient. None where that is left to the general rules."""
    backend: str
    casts: bool
    """The op's autocast policy applies."""


Unpacked: TypeAlias = tuple[Any, ...]


def _form(tensors: tuple[Any, ...]) -> Hashable:
    return (len(tensors), tensors[0].dtype, tensors[0].ndim) if tensors and guards.is_plain(tensors[0]) else None


MISS: Unpacked = tuple(CachedDispatch(guards.never, guards.never, frozenset(), False, None, "", False))
FIELDS = ", ".join(f"_d_{field}" for field in CachedDispatch._fields)


def add_cache(operator: Operator, module: Module) -> DispatchCache:
    if "_d_cache" not in module.globals:
        module.globals |= {**guards.NAMES, "_d_cache": DispatchCache(operator, module)}
    cache: DispatchCache = module.globals["_d_cache"]
    return cache


class DispatchCache:
    def __init__(self, operator: Operator, module: Module) -> None:
        self.operator, self.module = operator, module
        self.names: dict[int, str] = {}
        self.nodes: dict[object, Callable[..., Any] | None] = {}
        self.reset()
        operator.on_change(self.reset)
        operator.on_change(self.nodes.clear)
        first_calls.of(operator).listeners.append(self.reset)

    def last_used(self, count: int) -> str:
        """The name of the global for calls that always have this many tensors."""
        name = self.names[count] = f"_d_last_{count}"
        self.module.globals.setdefault(name, MISS)
        return name

    def reset(self) -> None:
        self.guarded: dict[Hashable, list[Unpacked]] = {}
        """By `_form`, which tells most calls apart."""
        self.following: dict[object, Unpacked] = {}
        """For a guard, the entry that was used when it last failed. A model makes its calls in a fixed order."""
        self.by_keys: dict[Hashable, CachedDispatch | None] = {}
        self.module.globals.update(dict.fromkeys(self.names.values(), MISS), _d_last_by_count={}, _d_by_keys={})

    def find(self, failed: object, *tensors: Any) -> Unpacked | None:
        """For a call on which the guard of the last one has failed. None if it needs the dispatcher."""
        guarded, following, count = self.guarded, self.following, len(tensors)
        entry = following.get(failed, MISS)
        if not entry[0](*tensors):
            if transforms.active():
                return None
            for entry in guarded.get(_form(tensors), ()):
                if entry[0] is not failed and entry[0](*tensors):
                    break
            else:
                distinct = {id(tensor): tensor for tensor in tensors}.values()  # a guard takes no tensor twice
                return self._find_with_repeats(distinct) if len(distinct) < count else self._learn(tensors)
            if failed not in (None, guards.never):
                following[failed] = entry
        self.module.globals["_d_last_by_count"][count] = entry
        if count in self.names:
            self.module.globals[self.names[count]] = entry
        if guarded is not self.guarded:  # another thread has changed the op meanwhile
            self.reset()
        return entry

    def _find_with_repeats(self, distinct: Iterable[Any]) -> Unpacked | None:
        """A generated node that runs `forward` again would give it two tensors, for which `x is y` is false."""
        entry = self.find(None, *distinct)
        return (
            entry if entry is None or self.operator.definition.backward else CachedDispatch(*entry)._replace(node=None)
        )

    def _learn(self, tensors: tuple[Any, ...]) -> Unpacked | None:
        if not (tensors and all(map(guards.is_plain, tensors))):
            return None
        if any(tensor.requires_grad for tensor in tensors):
            first_calls.of(self.operator).meet_tensors(tensors)
        guarded, by_keys, key_set = self.guarded, self.by_keys, keys.of_call(tensors)
        has_autograd = keys.has_autograd(key_set)
        state = has_autograd and any(tensor.requires_grad for tensor in tensors), keys.is_at_the_top()
        asks_dtypes = any(declarations.limits_dtypes(kernel.declared) for kernel in self.operator.kernels)
        dtypes = frozenset(tensor.dtype for tensor in tensors) if asks_dtypes else None
        key = key_set.raw_repr(), *state, dtypes
        entry = by_keys[key] if key in by_keys else by_keys.setdefault(key, self._make(key_set, *state, dtypes))
        known = guarded.get(_form(tensors), ())
        if entry is not None and max(len(known), len(guarded)) < _REMEMBERED and guards.can_guard(tensors):
            entry = entry._replace(guard=(guards.tensor_guard if has_autograd else guards.thread_guard)(tensors))
            guarded[_form(tensors)] = [*known, tuple(entry)]
        return entry

    def from_dispatcher(self, key_set: keys.KeySet) -> Unpacked:
        """The entry for a call that the dispatcher has brought this far. Its guard means nothing."""
        known = self.module.globals["_d_by_keys"]
        has_bumped_versions = self.operator.signature.mutable and keys.top(key_set) in keys.BACKENDS
        made = None if has_bumped_versions else self._make(key_set, keys.has_autograd(key_set), True)
        entry: Unpacked = known.setdefault(key_set.raw_repr(), tuple(made or MISS))
        return entry

    def node(self, backend: str, kernel: Callable[..., Any], with_residuals: bool = False) -> Callable[..., Any] | None:
        operator, definition = self.operator, self.operator.definition
        if first_calls.of(operator).is_due() or first_calls.compares_reruns(operator):
            return None
        if not (definition.options.recompute or definition.has_written_derivative):
            return None
        if not (definition.backward_kernels and forcing.may_be_forced(operator)):
            return self._node(backend, kernel, with_residuals)
        key = backend, kernel, with_residuals
        if key not in self.nodes:
            # Whether the backward kernels are set aside is decided by each call, and each answer has its own node.
            make: Any = functools.partial(self._node, backend, kernel, with_residuals)
            is_possible = _can_print_either_rule(operator, backend)
            self.nodes[key] = choose_kernel.following_blocks(self.module, "*_d_inputs", make) if is_possible else None
        return self.nodes[key]

    def _node(self, backend: str, kernel: Callable[..., Any], with_residuals: bool) -> Callable[..., Any] | None:
        from .._autograd.plan import choose_rule
        from .function_forward import generate_node

        key = backend, kernel, with_residuals, choose_rule(self.operator, backend)
        if key not in self.nodes:
            self.nodes[key] = generate_node(self.operator, self.module, *key[:3])
        return self.nodes[key]

    def _make(
        self, key_set: keys.KeySet, requires_grad: bool, is_at_the_top: bool, dtypes: choose_kernel.KnownDtypes = None
    ) -> CachedDispatch | None:
        direct = fast_path.direct_call(self.operator, key_set)
        if direct is None:
            return None
        casts = bool(direct.autocast and self.operator.definition.options.autocast)
        kernel = choose_kernel.generate(self.operator, self.module, direct.backend, None if casts else dtypes)
        if self.operator.definition.options.gufunc is not None:
            from .._gufunc import shapes

            kernel = shapes.checking(self.operator, kernel)
        if current_device.matters_for(direct.backend):
            kernel = current_device.following_arguments(kernel)
        if direct.autocast:
            kernel = _without_autocast(direct.autocast, kernel)
        if not is_at_the_top:
            kernel = _as_kernel(kernel)
        node = self.node(direct.backend, kernel) if requires_grad else None
        return CachedDispatch(
            guards.never, kernel, direct.unless_registered, requires_grad, node, direct.backend, casts
        )


def _can_print_either_rule(operator: Operator, backend: str) -> bool:
    from .._autograd.plan import plan_for, why_not_rerun
    from .node_inputs import can_generate_nodes
    from .node_variables import can_print

    if not can_generate_nodes(operator) or backend.startswith("NestedTensor"):
        return False
    definition = operator.definition
    rules = [definition.backward_kernels.get(backend) or definition.backward]
    if definition.backward or not why_not_rerun(operator):
        rules.append(definition.backward)
    return all(can_print(plan_for(operator, rule)) for rule in rules)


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
