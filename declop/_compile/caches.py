"""Compiled code must not outlive what it was compiled from.

A graph names an op, but has the op's rules baked in. So the keys of the disk caches get a fingerprint of the ops in
the graph, and Dynamo gets a guard on whatever may change in a live process.
"""

from __future__ import annotations

import functools
import types
import weakref
from pathlib import Path
from typing import Any

import torch

from .._dispatch import registry
from .._dispatch.forcing import forced_name
from .._dispatch.operator import Operator
from .._lower.signature import Flat, tensors_in
from .._torch import compilers, keys, library
from . import bindings, fingerprint, functional_variant, inlining, invalidation

_met: weakref.WeakKeyDictionary[Any, set[tuple[str, bool]]] = weakref.WeakKeyDictionary()
"""For each compile, the ops that it has met, and whether with an argument that needs a gradient."""


def note(operator: Operator, mode: object, flat: Flat) -> None:
    """A call that may be traced. A graph does not name every op in it: a Tensor subclass may call some."""
    if compilers.current_compile() is not None:
        _meet(operator, any(tensor.requires_grad for tensor in tensors_in(flat)))


def _meet(operator: Operator, trains: bool) -> None:
    context = compilers.current_compile()
    if context is None or (operator.qualname, trains) in _met.setdefault(context, set()):
        return
    _met[context].add((operator.qualname, trains))
    invalidation.note_traced(operator)
    if inlining.is_allowed(operator):
        before = _kernels(operator)
        compilers.recompile_unless(lambda: _kernels(operator) == before, f"the kernels of {operator.qualname}")
    baked = fingerprint.Fingerprint([_package(operator)])
    baked.add_methods(operator.cls, [rule.function for rule in _traced_rules(operator, trains)], data=False)
    reads = {
        (id(binding.home), binding.name): binding
        for binding in baked.bindings
        if binding.name not in baked.stored
        and (bindings.is_constant(binding.value) or isinstance(binding.value, types.FunctionType))
    }.values()
    if reads:
        text = f"what the rules of {operator.qualname} read: {', '.join(binding.name for binding in reads)}"
        compilers.recompile_unless(lambda: all(binding.holds() for binding in reads), text)


def _kernels(operator: Operator) -> object:
    """A kernel that is added or forced later would be passed over where another is inlined."""
    return operator.kernels, forced_name(operator), library.FOREIGN & _foreign_names(operator.qualname)


@functools.cache
def _foreign_names(qualname: str) -> frozenset[str]:
    return frozenset(library.foreign_name(qualname, key) for key in (*keys.DEVICES, *keys.COMPOSITES))


def _traced_rules(operator: Operator, trains: bool) -> list[Any]:
    definition = operator.definition
    derives = trains and not (definition.backward or definition.backward_kernels or definition.options.effects)
    rules = [definition.fake, *([definition.backward, definition.save] if trains else [])]
    if derives or inlining.is_allowed(operator):
        rules.append(definition.forward)
    return list(filter(None, rules))


def _package(operator: Operator) -> str:
    return operator.cls.__module__.partition(".")[0]


def ops_in(root: object) -> set[str]:
    modules = root.modules() if isinstance(root, torch.nn.Module) else ()
    nodes = (node for module in modules if isinstance(module, torch.fx.GraphModule) for node in module.graph.nodes)
    # A higher-order op, such as auto_functionalized, has the op among its arguments.
    return {name for node in nodes for value in (node.target, *node.args) if (name := compilers.op_name(value))}


def describe(names: set[str]) -> list[tuple[str, str]]:
    """The fingerprints of the ops that a graph names, or that tracing met, and of all the ops that those call."""
    operators = {qualname: each.operator for qualname, each in sorted(registry.registrations.items())}
    context = compilers.current_compile()
    met = _met.get(context, set()) if context else set()
    trains = any(needs for _, needs in met)
    wanted = {functional_variant.original_of(name) for name in names} | {
        qualname.partition(".")[0] for qualname, _ in met
    }
    words: set[str] = set()
    found: dict[str, str] = {}
    while pending := [op for name, op in operators.items() if name not in found and _is_named(op, wanted, words)]:
        for operator in pending:
            mark = fingerprint_of(operator)
            found[operator.qualname] = mark.digest()
            wanted |= mark.ops
            words |= mark.names
            # With a hit, nothing will be traced; but the graph depends on this op all the same.
            _meet(operator, trains)
    return [("declop", _own_code()), *sorted(found.items())] if found else []


def _is_named(operator: Operator, names: set[str], words: set[str]) -> bool:
    """`words` are names in code, which may spell `torch.ops.namespace.name`."""
    identity, companion = operator.definition.identity, operator.backward_op
    own = [member.qualname.partition(".")[0] for member in (operator, companion) if member]
    return not names.isdisjoint(own) or (identity.namespace in words and identity.name in words)


def fingerprint_of(operator: Operator) -> fingerprint.Fingerprint:
    """All that may end up in compiled code. It is taken anew each time, since the values that rules read can change."""
    definition, mark = operator.definition, fingerprint.Fingerprint([_package(operator)])
    prefix = library.foreign_name(operator.qualname, "")
    foreign = tuple(sorted(name for name in list(library.FOREIGN) if name.startswith(prefix)))
    mark.add(operator.signature.schema, repr(definition.options), forced_name(operator), foreign)
    columns = (*(slot.column for slot in operator.signature.slots), *operator.signature.returns)
    mark.add(repr(columns), *(repr(slot.python_default) for slot in operator.signature.slots))
    kinds = [*(p.kind for p in definition.parameters + definition.fields), definition.result, definition.residuals]
    for part in (part for kind in filter(None, kinds) for part in kind.walk()):
        mark.add(type(part).__name__, part.path, getattr(part, "cls", None))
    mark.add(*_annotations(definition.forward.function))

    # A kernel for a backend runs when the graph does, so the state that it keeps is no part of the graph.
    opaque = {kernel.method.name for kernel in operator.kernels if kernel.target in keys.BACKENDS}
    if inlining.is_allowed(operator):
        opaque -= {kernel.method.name for kernel in operator.kernels if inlining.wraps_triton(operator, kernel.method)}
    opaque |= {rule.name for rule in definition.backward_kernels.values()}
    for kernel in operator.kernels:
        mark.add(kernel.target, kernel.priority, kernel.method.name, kernel.when is None)
        mark.add(kernel.method.function, kernel.when, data=kernel.method.name not in opaque)
    for key, rule in definition.backward_kernels.items():
        mark.add(key, rule.function, rule.consumes, data=False)
    rules = [definition.forward, definition.fake, definition.backward, definition.save, definition.jvp, definition.vmap]
    mark.add(*(rule and (rule.name, getattr(rule, "consumes", None)) for rule in rules))
    mark.add_methods(operator.cls, [rule.function for rule in rules if rule])
    mark.add(definition.sharding, *compilers.foreign_rules(operator.qualname))
    # `getattr` and `super()` reach members that no code mentions.
    for cls in operator.cls.__mro__:
        if cls.__module__.partition(".")[0] not in ("declop", "builtins", "typing", "abc"):
            mark.add_class(cls, (*fingerprint.NOT_HELPERS, *(opaque - mark.names)))
    return mark


def _annotations(function: object) -> list[object]:
    """Shape annotations stand in for `fake`."""
    written = getattr(function, "__annotations__", {}).values()
    return [text for text in map(str, written) if " at 0x" not in text]


@functools.cache
def _own_code() -> str:
    mark = fingerprint.Fingerprint()
    mark.add(*(fingerprint.file_digest(str(path)) for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
    return mark.digest()
