"""Every op that is registered, and what happens when one is defined again."""

from __future__ import annotations

import threading

from .._errors import DefinitionError
from .._read.definition import Kernel
from .._read.methods import check_ties
from .._rules import deferred
from .._rules.companion import companion_of
from .._rules.operator import Operator
from .._torch import library, tracing
from .entry import Entry

_entries: dict[str, Entry] = {}
lock = threading.RLock()


def current(qualname: str) -> Operator | None:
    entry = _entries.get(qualname)
    return entry.operator if entry else None


def operators() -> list[Operator]:
    """Every op that has a class of its own, in the order of definition."""
    return [entry.operator for entry in list(_entries.values()) if hasattr(entry.operator.cls, "_declop")]


def register(operator: Operator) -> None:
    """All or nothing: after an error, whatever was registered before still is."""
    operator.companion = companion_of(operator)
    group = [member for member in (operator.companion, operator) if member is not None]
    origin = operator.cls.__module__, operator.cls.__qualname__
    with lock:
        deferred.missing_rule()  # a graph from a compiler's cache may call it
        for member in group:
            _check_free(member, origin)
        old = current(operator.qualname)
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


def _check_free(operator: Operator, origin: tuple[str, str]) -> None:
    entry = _entries.get(operator.qualname)
    if entry is not None and entry.origin != origin:
        first = f"{'.'.join(entry.origin)} ({entry.operator.definition.place})"
    elif entry is None and library.is_defined(operator.qualname):
        first = "torch.library or C++; to attach to that op, pass existing="
    else:
        return
    raise DefinitionError(
        f"The op {operator.qualname} is defined twice.\n"
        f"  first: {first}\n"
        f"  again: {'.'.join(origin)} ({operator.definition.place})\n"
        "Give one of them another name=, namespace= or overload=."
    )


def _install(operator: Operator, origin: tuple[str, str]) -> None:
    entry = _entries.get(operator.qualname)
    if entry is not None and entry.form == Entry.form_of(operator):
        entry.swap(operator)
    else:
        _remove(operator.qualname)
        _entries[operator.qualname] = Entry(operator, origin)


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


def set_kernels(operator: Operator, kernels: tuple[Kernel, ...]) -> None:
    check_ties(operator.title, kernels)
    with lock:
        operator.kernels = kernels
        if operator.is_current:
            _entries[operator.qualname].cover()
        operator.changed()
