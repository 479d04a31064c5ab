"""The operators that `torch.ops` can reach, whoever defined them. Asking registers nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import C, library


@functools.cache
def interpreter_ops() -> frozenset[str]:
    """The ops that only TorchScript's interpreter has. They are built into torch.

    Ask early: once two overloads with equal arguments have both been removed, torch's list holds freed memory.
    """
    dispatched = {qualname.partition(".")[0] for qualname in C._dispatch_get_all_op_names()}
    return frozenset(schema.name for schema in C._jit_get_all_schemas()) - dispatched


def namespaces() -> list[str]:
    """Those that have an op."""
    found = {name.partition("::")[0] for name in interpreter_ops()}
    for name in C._dispatch_get_all_op_names():
        if name.partition("::")[0] not in found and library.is_defined(name):
            found.add(name.partition("::")[0])
    return sorted(found)


def names(namespace: str, like: str | None = None) -> list[str]:
    """The names of a namespace's ops, or of those that differ from `like` only in case and underscores.

    `dir(torch.ops.aten)` has only the ops that were used so far.
    """

    def bare(qualname: str) -> str:
        return qualname.partition("::")[2].partition(".")[0]

    def is_wanted(qualname: str) -> bool:
        return like is None or bare(qualname).replace("_", "").lower() == like.replace("_", "").lower()

    interpreted = [name for name in interpreter_ops() if name.startswith(f"{namespace}::") and is_wanted(name)]
    found = set(map(bare, interpreted + library.names_in(namespace, is_wanted)))
    return sorted(found - {"name"})  # `torch.ops.prim.name` is a string, so nothing can call the op prim::name


def schemas(namespace: str, name: str, only: str | None = None) -> dict[str, Any]:
    """An op's schemas by overload, in the order of their definition. Empty where there is no such op."""
    if name == "name" or not f"{namespace}{name}".isascii():
        return {}
    found = C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    named = {schema.overload_name or "default": schema for schema in found}
    return {overload: schema for overload, schema in named.items() if only in (None, overload)}


def is_dispatched(schema: Any) -> bool:
    """False where only TorchScript's interpreter has the overload. A call tries those last."""
    return library.is_defined(f"{schema.name}.{schema.overload_name}")


def main_overload(namespace: str, name: str) -> str:
    """The default overload, unless only TorchScript's interpreter has it, as with `add`; then the first."""
    found = schemas(namespace, name)
    return min(found, key=lambda name: (not is_dispatched(found[name]), name != "default"), default="default")


def resolve(namespace: str, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """The overload that a call would run. Raises RuntimeError if none fits."""
    return str(C._jit_resolve_packet(f"{namespace}::{name}", *args, **kwargs) or "default")


class Type(NamedTuple):
    kind: str
    """As TorchScript calls it: Tensor, SymInt, List, Optional, ..."""
    parts: tuple[Type, ...] = ()


class DeclaredArgument(NamedTuple):
    name: str
    type: Type
    keyword_only: bool
    has_default: bool
    default: object


class Declaration(NamedTuple):
    arguments: tuple[DeclaredArgument, ...]
    """With the types that a call from Python accepts, which are sometimes wider than the schema's."""
    returns: tuple[Type, ...]
    open_arguments: bool
    open_returns: bool


def declaration(schema: Any) -> Declaration:
    namespace, _, name = schema.name.partition("::")
    wraps_numbers = namespace in ("aten", "prims") and C._should_allow_numbers_as_tensors(name)
    head, _, tail = str(schema).rpartition(" -> ")
    arguments = tuple(_argument(argument, wraps_numbers) for argument in schema.arguments)
    returns = tuple(_type(result.real_type) for result in schema.returns)
    return Declaration(arguments, returns, head.endswith("...)"), tail == "...")


def _argument(argument: Any, wraps_numbers: bool) -> DeclaredArgument:
    kind = _type(argument.real_type)
    inner = kind.parts[0] if kind.kind == "Optional" else kind
    if argument.N and inner.kind == "List" and inner.parts[0].kind in ("Int", "Float"):  # int[2] repeats one int
        kind = Type("Union", (inner.parts[0], kind))
    if wraps_numbers and kind.kind == "Tensor" and not argument.is_write:
        kind = Type("Union", (kind, Type("Number")))
    has_default = argument.has_default_value()
    return DeclaredArgument(argument.name, kind, argument.kwarg_only, has_default, argument.default_value)


def _type(kind: Any) -> Type:
    return Type(kind.kind().removesuffix("Type"), tuple(map(_type, kind.containedTypes())))
