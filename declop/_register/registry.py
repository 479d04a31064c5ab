"""Every op that is registered, and what happens when one is defined again."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence

from .._errors import DefinitionError
from .._read.definition import Function, Kernel
from .._read.marks import KernelMark
from .._rules.compiling import caches, fake
from .._rules.derivatives import companion, deferred
from .._rules.operator import Operator
from .._torch import library, tracing
from . import existing, plugins, table
from .entry import Entry

_entries: dict[str, Entry | existing.Attachment] = {}
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child has no other thread that could release it
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def current(qualname: str) -> Operator | None:
    entry = _entries.get(qualname)
    return entry.operator if entry else None


def entry_of(operator: Operator) -> Entry | existing.Attachment:
    return _entries[operator.qualname]


def operators() -> list[Operator]:
    """Every op that has a class of its own, in the order of definition."""
    return [entry.operator for entry in list(_entries.values()) if hasattr(entry.operator.cls, "_declop")]


def register(operator: Operator) -> None:
    """All or nothing: after an error, whatever was registered before still is."""
    if operator.definition.identity.existing:
        existing.guard_forward(operator)
    operator.companion = companion.companion_of(operator) if operator.definition.backward_kernels else None
    group = [member for member in (operator.companion, operator) if member is not None]
    origin = operator.cls.__module__, operator.cls.__qualname__
    with lock:
        deferred.missing_rule()  # a graph from a compiler's cache may call it
        fake.prepare(operator)
        for member in group:
            _check_free(member, origin)
        old = current(operator.qualname)
        dropped = plugins.carry(old, operator) if old else []
        operator.was_forced = old is not None and old.was_forced
        operator.kernels = plugins.kernels_of(operator)
        before = {member.qualname: current(member.qualname) for member in group}
        try:
            for member in group:
                _install(member, origin)
        except BaseException as error:
            for qualname, earlier in before.items():
                _install(earlier, origin) if earlier else _remove(qualname)
            if not isinstance(error, RuntimeError | ValueError):
                raise
            raise DefinitionError(
                f"{operator.title} ({operator.definition.place}): torch refuses {operator.signature.schema}.\n{error}"
            ) from error
        if old is not None:
            _succeed(old, operator)
    for plugin in dropped:
        warnings.warn_explicit(
            f"{operator.title} has changed, so the kernel {plugin.qualname} ({plugin.kernel.method.place}) no longer "
            f"serves it. To add it again, reload {plugin.module}.",
            UserWarning,
            *operator.definition.place,
        )


def _check_free(operator: Operator, origin: tuple[str, str]) -> None:
    entry, attaches = _entries.get(operator.qualname), operator.definition.identity.existing
    if entry is None:
        if attaches or not library.is_defined(operator.qualname):
            return
        first = "torch.library or C++; to attach to that op, pass existing="
    elif entry.origin != origin or (attaches and isinstance(entry, Entry)):
        first = f"{'.'.join(entry.origin)} ({entry.operator.definition.place})"
    else:
        return
    problem, remedy = "is defined twice", "Give one of them another name=, namespace= or overload=."
    if attaches:
        problem, remedy = "has a class already", "Add kernels to the first with @declop.kernel(..., of=...)."
    raise DefinitionError(
        f"The op {operator.qualname} {problem}.\n"
        f"  first: {first}\n"
        f"  again: {'.'.join(origin)} ({operator.definition.place})\n{remedy}"
    )


def _install(operator: Operator, origin: tuple[str, str]) -> None:
    entry = _entries.get(operator.qualname)
    if entry is None or not entry.swap(operator):
        _remove(operator.qualname)
        kind = existing.Attachment if operator.definition.identity.existing else Entry
        _entries[operator.qualname] = kind(operator, origin)
    caches.know(operator)


def _remove(qualname: str) -> None:
    entry = _entries.pop(qualname, None)
    if entry is not None:
        entry.library.destroy()


def _succeed(old: Operator, new: Operator) -> None:
    if old.companion is not None and new.companion is None:
        _remove(old.companion.qualname)
    name = f"{old.title} ({old.definition.place})"
    if "<locals>" in old.cls.__qualname__:
        reason = (
            f"{name} was made inside a function, and a later run of that function has replaced {old.qualname}.\n"
            "The two may have closed over different values. Give each its own name=."
        )
    elif old.signature.schema != new.signature.schema:
        reason = f"{name} was redefined with another schema: {new.signature.schema}.\nUse the new class."
    else:
        reason = None
    _retire(old, reason)


def _retire(operator: Operator, reason: str | None) -> None:
    operator.is_current, operator.retired = False, reason
    operator.changed()
    if operator.was_traced:  # compiled code would mix the new kernels with the old rules
        tracing.reset_dynamo()


def unregister(operator: Operator) -> None:
    with lock:
        if current(operator.qualname) is not operator:
            return
        for member in filter(None, (operator.companion, operator)):
            _remove(member.qualname)
        _retire(operator, f"{operator.title} ({operator.qualname}) was unregistered. Run its class statement again.")


def allow_forcing(operator: Operator) -> None:
    """From now on, each call looks for a forced kernel."""
    with lock:
        if not operator.was_forced:
            operator.was_forced = True
            entry_of(operator).cover()
            operator.changed()


def add_kernel(operator: Operator, function: Function, mark: KernelMark) -> None:
    plugin = plugins.read(operator, function, mark)
    with lock:
        others = [other for other in plugins.of(operator.cls) if not plugin.replaces(other)]
        _set_plugins({operator.cls: [*others, plugin]})


def remove_kernel(function: Function) -> bool:
    """Whether the function was a plug-in of any op."""
    with lock:
        changes = {}
        for cls in {cls for operator in operators() for cls in operator.cls.__mro__ if plugins.of(cls)}:
            others = [plugin for plugin in plugins.of(cls) if plugin.kernel.method.function != function]
            if len(others) < len(plugins.of(cls)):
                changes[cls] = others
        _set_plugins(changes)
    return bool(changes)


def _set_plugins(changes: Mapping[type, Sequence[plugins.Plugin]]) -> None:
    before = {cls: plugins.of(cls) for cls in changes}
    affected = {heir: heir.kernels for cls in changes for heir in plugins.heirs(cls) if heir.is_current}
    try:
        for cls, given in changes.items():
            plugins.store(cls, given)
        _set_kernels([(operator, plugins.kernels_of(operator)) for operator in affected])
    except BaseException:
        for cls, earlier in before.items():
            plugins.store(cls, earlier)
        _set_kernels(affected.items())
        raise


def _set_kernels(changes: Iterable[tuple[Operator, tuple[Kernel, ...]]]) -> None:
    for operator, kernels in changes:
        targets = [kernel.target for kernel in set(kernels) ^ set(operator.kernels)]
        if not targets:
            continue
        operator.kernels = kernels
        operator.changed()
        entry_of(operator).cover()
        # A graph picks among the backends' kernels as it runs. All else was decided when it was traced.
        is_live = all(isinstance(target, str) and table.is_backend(target) for target in targets)
        if operator.was_traced and not is_live:
            tracing.reset_dynamo()
