"""The functions that the dispatcher calls. Each looks up the op's current definition, and runs a rule of it.

Defining an op registers all of them, but most programs reach few. So each imports its rule when it is first called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._compile import invalidation
from .._dispatch import aliasing, kernels, observers
from .._dispatch.operator import Operator
from .._dispatch.registry import Registration
from .._lower.signature import Flat, tensors_in
from .._torch import keys, library, patches, tables, thread_state, tracing
from . import table


def describe_for_caches(key: object, graph: object) -> object:
    from .._compile import caches

    return caches.describe(key, graph)


def _note_traced(operator: Operator, key: str, flat: Flat) -> None:
    from .._compile import caches

    caches.note(operator, key, flat)


def _check_core_dimensions(operator: Operator, flat: Flat) -> None:
    from .._gufunc import shapes

    shapes.check(operator, flat)


_RUNNING = "declop.running_kernels"
"""The op and the key of each. A backward pass that one of them starts must see it, on whatever thread it runs."""


def _run_written_kernel(operator: Operator, key: str, flat: Flat) -> Flat | None:
    """Run the kernel that is written for a key above the backends, if one takes this call.

    Where such a kernel calls its own op, that call goes on as if the kernel were not there.
    """
    if not kernels.candidates(operator, key):
        return None
    mark = operator.qualname, key
    running = thread_state.stashed(_RUNNING) or ()
    method = None if mark in running else kernels.choose(operator, key, flat)
    if method is None:
        return None
    thread_state.stash(_RUNNING, (*running, mark))
    try:
        if key in keys.AUTOCAST:
            with keys.without(key):
                returns = operator.run(method, flat)
        else:
            returns = operator.run(method, flat)
    finally:
        thread_state.stash(_RUNNING, running or None)
    return returns if "Batched" in key or "FuncTorch" in key else aliasing.clone_if_aliased(returns, tensors_in(flat))


def previous_rule(qualname: str, key: str) -> table.KeyRule:
    """What serves a key now, for when declop has taken its place."""
    served = tables.resolved(qualname).get(key)
    if served is None or served.falls_through:
        return lambda operator, key_set, flat: operator.redispatch(key_set & keys.after(key), flat)
    handler = library.current_handler(qualname, key)
    return lambda operator, key_set, flat: operator.call_handler(handler, key_set, flat)


def _at_transforms(torch_kernel: library.Handler, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    from .._transforms import dynamic_layer

    return dynamic_layer.at_transforms(torch_kernel, operator, key_set, flat)


def _run_rule(key: str, operator: Operator, key_set: keys.KeySet, flat: Flat) -> Flat:
    return table.rule_at(key)(operator, key_set, flat)


def rule_at(qualname: str, key: str) -> table.KeyRule:
    """Call this before the key is registered. The rule serves any later definition with the same schema too."""
    if key == keys.TRANSFORMS:
        return functools.partial(_at_transforms, library.current_handler(qualname, key))
    return functools.partial(_run_rule, key) if table.has_rule(key) else previous_rule(qualname, key)


def at_key(registration: Registration, key: str, rule: table.KeyRule) -> library.Handler:
    return functools.partial(_at_key, registration, key, rule)


@tracing.skip_dynamo
def _at_key(
    registration: Registration, key: str, rule: table.KeyRule, key_set: keys.KeySet, /, *args: object, **kwargs: object
) -> Any:
    operator = registration.operator
    flat = operator.signature.bind(args, kwargs)
    returns = None
    if operator.definition.options.gufunc is not None:
        _check_core_dimensions(operator, flat)
    if tracing.is_faking():  # A kernel above the fake may take the call.
        _note_traced(operator, key, flat)
    if observers.active and (key.startswith("Autograd") or table.is_backend(key)):
        rule = observers.show(operator, flat, rule, at_autograd=key.startswith("Autograd"))
    if operator.kernels and not table.is_backend(key):
        here = keys.autograd_key(library.backend_in(key_set)) if key == "Autograd" else key
        returns = _run_written_kernel(operator, here, flat)
    return operator.signature.to_dispatcher(rule(operator, key_set, flat) if returns is None else returns, flat)


def _run_fake(operator: Operator, flat: Flat) -> Flat:
    return table.rule_at("Meta")(operator, None, flat)


def for_fake_tensors(registration: Registration, rule: Callable[[Operator, Flat], Flat] = _run_fake) -> library.Handler:
    @tracing.skip_dynamo
    def handler(*args: object, **kwargs: object) -> Any:
        operator = registration.operator
        invalidation.note_traced(operator)
        flat = operator.signature.bind(args, kwargs)
        returns = _run_written_kernel(operator, "Meta", flat) if operator.kernels else None
        return operator.signature.to_dispatcher(rule(operator, flat) if returns is None else returns, flat)

    return handler


def in_python(operator: Operator, kind: type) -> library.Handler | None:
    """For a dispatch mode, or a Tensor subclass."""
    rules = table.mode_rules()(operator, kind)
    if not rules:
        return None
    patches.extend_cache_keys(describe_for_caches)  # in case another finder imported the caches

    @tracing.skip_dynamo
    def handler(owner: Any, func: object, types: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        flat = operator.signature.bind(args, kwargs or {})
        if operator.definition.options.gufunc is not None:
            _check_core_dimensions(operator, flat)
        for rule in rules:
            returns = rule(operator, owner, flat)
            if returns is not None:
                return operator.signature.to_dispatcher(returns, flat)
        return owner.__torch_dispatch__(func, types, args, kwargs)

    return handler
