"""Registering an op, and what happens when one is defined again, removed or given more kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from .._compile import invalidation
from .._dispatch import forcing, kernel_options, registry
from .._dispatch.operator import Operator
from .._errors import DefinitionError
from .._read import backward_kernels
from .._read.definition import BackwardKernel, Function, Kernel, Source
from .._read.marks import KernelMark
from .._read.statement import is_same_module
from .._torch import library, out_variants, patches
from . import handlers, helper_ops, plugins, table
from .entry import Entry


def register(operator: Operator) -> None:
    """All or nothing: after an error, whatever was registered before still is."""
    if operator.definition.identity.existing:
        from . import existing

        existing.guard_forward(operator)
    _check_tags(operator)
    origin = operator.cls.__module__, operator.cls.__qualname__
    with registry.lock:
        helper_ops.define()
        patches.extend_cache_keys(handlers.describe_for_caches)
        old = registry.current(operator.qualname)
        _check_free(operator, origin)
        dropped = plugins.hand_over(old, operator) if old else []
        _store_kernels(operator, plugins.kernels_of(operator))
        group = [member for member in (operator.backward_op, operator) if member is not None]
        before = {member.qualname: registry.current(member.qualname) for member in group}
        try:
            for member in group:
                _install(member, origin)
        except BaseException as error:
            for qualname, earlier in before.items():
                _install(earlier, origin) if earlier else _remove(qualname)
            if not isinstance(error, RuntimeError | ValueError):
                raise
            problem = f"torch refuses {operator.signature.schema}.\n{error}"
            raise DefinitionError(f"{operator.title} ({operator.definition.place}): {problem}") from error
        if old is not None:
            _supersede(old, operator)
    for plugin in dropped:
        kernel = f"the kernel {plugin.qualname} ({plugin.kernel.method.place})"
        problem = f"{operator.title} has changed, so {kernel} no longer serves it"
        message = f"{problem}. To add it again, reload {plugin.module}."
        warnings.warn_explicit(message, UserWarning, *operator.definition.place)


def _check_tags(operator: Operator) -> None:
    try:
        out_variants.check_tags(operator.signature.schema, operator.definition.options.tags)
    except ValueError as error:
        raise DefinitionError(
            f"{operator.title} ({operator.definition.place}): {error}\n"
            "Remove the tag, or write such a schema= by hand. "
            "To let compilers reuse buffers, an op needs no tag: give its kernel the parameter `*, out`."
        ) from None


def _check_free(operator: Operator, origin: tuple[str, str]) -> None:
    entry, attaches = registry.registrations.get(operator.qualname), operator.definition.identity.existing
    if entry is None:
        if attaches or not library.is_defined(operator.qualname):
            return
        first = "torch.library or C++; to attach to that op, pass existing="
    elif not _is_same_origin(entry.origin, origin) or (attaches and isinstance(entry, Entry)):
        first = f"{'.'.join(entry.origin)} ({entry.operator.definition.place})"
    else:
        return
    problem, remedy = "is defined twice", "Give one of them another name=, namespace= or overload=."
    if attaches:
        problem, remedy = "has a class already", "Add kernels to the first with @declop.kernel(..., of=...)."
    again = f"{'.'.join(origin)} ({operator.definition.place})"
    raise DefinitionError(f"The op {operator.qualname} {problem}.\n  first: {first}\n  again: {again}\n{remedy}")


def _is_same_origin(one: tuple[str, str], other: tuple[str, str]) -> bool:
    return one[1] == other[1] and is_same_module(one[0], other[0])


def _install(operator: Operator, origin: tuple[str, str]) -> None:
    entry = registry.registrations.get(operator.qualname)
    if entry is None or not entry.swap(operator):
        _remove(operator.qualname)
        make: Callable[[Operator, tuple[str, str]], registry.Registration] = Entry
        if operator.definition.identity.existing:
            from .existing import Attachment

            make = Attachment
        registry.registrations[operator.qualname] = make(operator, origin)


def _remove(qualname: str) -> None:
    entry = registry.registrations.pop(qualname, None)
    if entry is not None:
        entry.library.destroy()


def _supersede(old: Operator, new: Operator) -> None:
    if old.backward_op is not None and new.backward_op is None:
        _remove(old.backward_op.qualname)
    name, reason = f"{old.title} ({old.definition.place})", None
    if "<locals>" in old.cls.__qualname__ and old.cls is not new.cls:
        problem = f"{name} was made inside a function, and a later run of that function has replaced {old.qualname}"
        reason = f"{problem}.\nThe two may have closed over different values. Give each its own name=."
    elif old.signature.schema != new.signature.schema:
        reason = f"{name} was redefined with another schema: {new.signature.schema}.\nUse the new class."
    _retire(old, reason)


def _retire(operator: Operator, reason: str | None) -> None:
    operator.is_current, operator.retired = False, reason
    operator.changed()
    invalidation.invalidate(operator)


def unregister(operator: Operator) -> None:
    with registry.lock:
        if registry.current(operator.qualname) is not operator:
            return
        for member in filter(None, (operator.backward_op, operator)):
            _remove(member.qualname)
        forcing.forget(operator)
        _retire(operator, f"{operator.title} ({operator.qualname}) was unregistered. Run its class statement again.")


def _store_kernels(operator: Operator, kernels: Sequence[Kernel | BackwardKernel]) -> None:
    forward = tuple(kernel for kernel in kernels if isinstance(kernel, Kernel))
    backward = tuple(kernel for kernel in kernels if isinstance(kernel, BackwardKernel))
    if backward != operator.backward_kernels or (backward and operator.backward_op is None):
        _store_backward_kernels(operator, backward)
    # A call on another thread may have chosen a kernel that goes, so its wrapper stays.
    operator.wrapped |= kernel_options.wrap_all(operator, [k for k in forward if k.method not in operator.wrapped])
    operator.kernels = forward
    for member in filter(None, (operator.backward_op, operator)):
        member.changed()


def _store_backward_kernels(operator: Operator, kernels: tuple[BackwardKernel, ...]) -> None:
    """The op `<name>_backward` stays once it is made, since a graph may hold it."""
    from .._autograd import backward_op

    definition, where = operator.definition, f"{operator.title} ({operator.definition.place})"
    is_changed = kernels != operator.backward_kernels
    by_key = backward_kernels.by_backend(definition, kernels) if is_changed else definition.backward_kernels
    if operator.python_call is not None and (is_changed or any(rule.kernels for rule in by_key.values())):
        problem = "a higher-order op can have one backward kernel for each backend, in its class and with no conditions"
        raise DefinitionError(f"{where}: {problem}.")
    if definition.saved is None and any(rule.takes(Source.SAVED) for rule in by_key.values()):
        problem = "a backward pass can carry `saved` only if a backward kernel of the class itself takes it"
        raise DefinitionError(f"{where}: {problem}.\nAdd the kernel in a subclass, and not with of=.")
    made = operator.backward_op or backward_op.make(operator)
    _check_free(made, (operator.cls.__module__, operator.cls.__qualname__))
    operator.definition = attrs.evolve(definition, backward_kernels=by_key)
    operator.backward_kernels, made.kernels = kernels, backward_op.kernels_for(operator)
    operator.backward_op = made


def add_kernel(operator: Operator, function: Function, mark: KernelMark) -> None:
    plugin = plugins.read(operator, function, mark)
    with registry.lock:
        others = [other for other in plugins.of(operator.cls) if not plugin.replaces(other)]
        _set_plugins({operator.cls: [*others, plugin]})


def remove_kernel(function: Function) -> bool:
    """Whether the function was a plug-in of any op."""
    with registry.lock:
        owners = {cls for operator in registry.operators() for cls in operator.cls.__mro__}
        kept = {cls: [each for each in plugins.of(cls) if each.kernel.method.function != function] for cls in owners}
        changes = {cls: others for cls, others in kept.items() if len(others) < len(plugins.of(cls))}
        _set_plugins(changes)
    return bool(changes)


def _set_plugins(changes: Mapping[type, Sequence[plugins.Plugin]]) -> None:
    before = {cls: plugins.of(cls) for cls in changes}
    under = (op for cls in changes for op in plugins.ops_under(cls) if op.is_current)
    affected = {op: op.all_kernels() for op in under}
    try:
        for cls, given in changes.items():
            plugins.store(cls, given)
        _set_kernels([(operator, plugins.kernels_of(operator)) for operator in affected])
    except BaseException:
        for cls, earlier in before.items():
            plugins.store(cls, earlier)
        _set_kernels(affected.items())
        raise


def _set_kernels(changes: Iterable[tuple[Operator, Sequence[Kernel | BackwardKernel]]]) -> None:
    for operator, kernels in changes:
        changed = set(kernels) ^ set(operator.all_kernels())
        if not changed:
            continue
        _store_kernels(operator, kernels)
        entry = registry.registrations[operator.qualname]
        if operator.backward_op is not None and registry.current(operator.backward_op.qualname) is None:
            _install(operator.backward_op, entry.origin)
        entry.update_keys()
        # A graph picks among the backends' kernels as it runs. All else was decided when it was traced.
        is_live = all(type(k) is Kernel and isinstance(k.target, str) and table.is_backend(k.target) for k in changed)
        if not is_live or operator.definition.identity.existing:  # an existing composite was traced through
            invalidation.invalidate(operator)
