"""Defining operators, and giving them kernels.

`Library` is built on the dispatcher's own library and not on `torch.library.Library`, so that it can replace and
withdraw single kernels, and so that declop's kernels can be told from those that others register.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._library.effects import EffectType
from torch._library.simple_registry import singleton

from . import C, T, for_speed, keys, patches, tables

Overload: TypeAlias = torch._ops.OpOverload[..., Any]
TypedOverload: TypeAlias = torch._ops.OpOverload[..., object]
"""For users, to whom no `Any` may leak."""
DispatchKey: TypeAlias = torch._C.DispatchKey
Handler: TypeAlias = Callable[..., Any]

_impls = for_speed("library._impls")
FOREIGN: set[str] = set() if _impls is None else _impls
"""Every kernel registered through `torch.library`. declop's own are not in it: they use the library below it."""

IMPLICIT = "CompositeImplicitAutograd"
ALIASES = (
    "CompositeExplicitAutogradNonFunctional",
    keys.DEFAULT,
    "CompositeImplicitAutogradNestedTensor",
    IMPLICIT,
    "Autograd",
    "FuncTorchBatchedDecomposition",
)
"""In the order in which the dispatcher prefers them."""

_pins: dict[str, Any] = {}
_withdrawn: collections.deque[Handler] = collections.deque(maxlen=64)
"""Another thread may be inside a kernel as it is removed, and the dispatcher would free it at once."""
_SPARE = "TESTING_ONLY_GenericWrapper"
_SERVED_BY = {"Autograd": "AutogradCPU", keys.DEFAULT: "CPU"}
_NUMBERED = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}


def foreign_name(qualname: str, key: str) -> str:
    """How `FOREIGN` names a kernel."""
    return f"{qualname.replace('::', '/')}/{key}"


is_defined = patches.is_defined
find: Callable[[str], Overload] = patches.find


def names_in(namespace: str, wanted: Callable[[str], bool] = bool) -> list[str]:
    """The qualified names of a namespace's overloads. The dispatcher also lists some that have no schema."""
    names = (name for name in C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::"))
    return sorted(name for name in names if wanted(name) and is_defined(name))


def is_runtime_key(name: str) -> bool:
    """Whether a kernel can be registered for it. The other names stand for groups of keys, or mark their ends."""
    groups = ("Undefined", "Dense", "Quantized", "Sparse", "SparseCsr", "NestedTensor", "AutogradFunctionality")
    return keys.parse(name) is not None and name not in groups and not name.startswith(("StartOf", "EndOf"))


def has_kernel(qualname: str, key: str) -> bool:
    return bool(C._dispatch_has_kernel_for_dispatch_key(qualname, keys.parse(key)))


def schema_of(overload: Overload) -> str:
    return str(overload._schema)


def reserved(level: str, name: str) -> bool:
    """Whether `torch.ops` keeps this name for itself, as a "namespace", "name" or "overload"."""
    owner = {"namespace": torch.ops, "name": torch.ops.prim, "overload": torch.ops.aten.alias}[level]
    own = {"namespace": ("loaded_libraries", "higher_order"), "name": ("name",), "overload": ("default",)}[level]
    if name.startswith("_") and name in vars(owner) and not isinstance(vars(owner)[name], T._ops.OpOverloadPacket):
        return True
    return name in own or hasattr(type(owner), name)


class ParsedArgument(NamedTuple):
    name: str
    type: str
    keyword: bool
    written: bool
    aliased: bool
    alias: frozenset[str]
    has_default: bool
    default: object


class ParsedSchema(NamedTuple):
    text: str
    arguments: tuple[ParsedArgument, ...]
    returns: tuple[ParsedArgument, ...]


def parse_schema(text: str) -> ParsedSchema:
    """Raises RuntimeError if torch cannot read the schema."""
    schema = C.parse_schema(text)
    return ParsedSchema(str(schema), tuple(map(_argument, schema.arguments)), tuple(map(_argument, schema.returns)))


def _argument(argument: Any) -> ParsedArgument:
    alias, kind, default = argument.alias_info, _type_name(argument.real_type), argument.default_value
    if type(default) is int:
        default = from_number(kind.rstrip("?"), default)
    written = alias is not None and alias.is_write
    aliased, sets = alias is not None, frozenset(alias.before_set if alias is not None else ())
    has_default = argument.has_default_value()
    return ParsedArgument(argument.name, kind, argument.kwarg_only, written, aliased, sets, has_default, default)


def _type_name(kind: Any) -> str:
    if kind.kind() in ("OptionalType", "ListType"):
        return _type_name(kind.getElementType()) + ("?" if kind.kind() == "OptionalType" else "[]")
    name = kind.kind().removesuffix("Type")
    return {
        "Int": "SymInt", "Float": "float", "SymFloat": "float", "Bool": "bool", "SymBool": "bool",
        "String": "str", "Number": "Scalar", "DeviceObj": "Device",
    }.get(name, name)  # fmt: skip


@functools.cache
def _by_number(kind: type) -> dict[int, object]:
    return {torch.ops.aten.add.int(value, 0): value for value in list(vars(torch).values()) if type(value) is kind}


def from_number(base: str, number: int) -> object:
    """The dtype, layout or memory format that the dispatcher holds as this number. Other numbers stay as they are."""
    return _by_number(_NUMBERED[base])[number] if base in _NUMBERED else number


class Library:
    """What declop registered for one overload, which can be taken away as a whole."""

    def __init__(self, qualname: str, file: str, line: int) -> None:
        self.qualname, self.place = qualname, (file, line)
        self.namespace, _, self.name = qualname.partition("::")
        self.keys: set[str] = set()
        self._library = self._open()
        self._removable: dict[str, Any] = {}
        self._overrides: dict[str, Handler] = {}
        self._undo: list[Callable[[], object]] = []
        self._overload: Overload | None = None
        self._defined = False

    def _open(self) -> Any:
        return C._dispatch_library("FRAGMENT", self.namespace, "", *self.place)

    def define(self, schema: str, tags: Iterable[torch.Tag]) -> Overload:
        define = functools.partial(self._library.define, schema.partition("::")[2], "", tuple(tags))
        patches.announce_overload(self.qualname, define)
        self._defined = True
        if self.qualname not in _pins:
            # The dispatcher frees an operator with its last registration, and then a handle
            # that somebody still holds points at freed memory. This registration is never removed.
            pin = _pins[self.qualname] = C._dispatch_library("FRAGMENT", self.namespace, "", "declop", 0)
            pin.impl(self.name, tables.PIN, torch.library.fallthrough_kernel, False)
        return self.attach()

    def attach(self) -> Overload:
        """For an op that is defined already."""
        self._overload = find(self.qualname)
        return self._overload

    def implement(self, key: str, handler: Handler, removable: bool = False) -> None:
        """`handler` gets the key set, and then the arguments. What is `removable` can be withdrawn alone."""
        if has_kernel(self.qualname, key) and C._parse_dispatch_key(key) is not None:  # a library takes only a name
            self._removable[key] = self._override(key, handler)
        else:
            library = self._open() if removable else self._library
            library.impl(self.name, keys.parse(key), handler, True)
            if removable:
                self._removable[key] = library
        self.keys.add(key)
        self._changed()

    def _override(self, key: str, handler: Handler) -> Any:
        """Put a kernel above another, which must stay callable, and be whole once this one goes.

        Under a dispatch mode, torch does not call the function of a Python kernel, but the one registered last for that
        op and key. A kernel that takes its key from its library is filed under "Undefined", and so displaces none.
        """
        overrides = self._overrides
        overrides[key] = handler

        def any_key(key_set: keys.KeySet, /, *args: object, **kwargs: object) -> Any:
            rest = key_set
            while (top := keys.top(rest)) != "Undefined":
                for name in (top, *ALIASES):
                    if name in overrides and keys.covers(name, top):
                        return overrides[name](key_set, *args, **kwargs)
                rest = below(rest)
            return handler(key_set, *args, **kwargs)

        library, spare = (C._dispatch_library("IMPL", self.namespace, name, *self.place) for name in (key, _SPARE))
        with warnings.catch_warnings():  # torch warns of an accident, and this is none
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(self.name, keys.parse("Undefined"), handler, True)
        spare.impl(self.name, keys.parse("Undefined"), any_key, True)
        spare.reset()
        return library

    def withdraw(self, keep: Collection[str] = ()) -> None:
        """Remove the removable kernels, but for these keys."""
        for key in [key for key in self._removable if key not in keep]:
            with contextlib.suppress(RuntimeError):  # an alias may serve no key at all
                _withdrawn.append(current_handler(self.qualname, _SERVED_BY.get(key, key)))
            self._removable.pop(key).reset()
            self._overrides.pop(key, None)
            self.keys.remove(key)
        self._changed()

    def _changed(self) -> None:
        if self._overload is not None:
            patches.clear_dispatch_cache(self._overload)

    def implement_fake(self, handler: Handler) -> None:
        holder = singleton.find(self.qualname).fake_impl
        # This stands in for the library on which torch would put a Meta kernel. declop registers its own.
        no_meta = types.SimpleNamespace(impl=lambda *args, **kwargs: None)
        self._undo.append(holder.register(handler, "declop", lib=no_meta, allow_override=True).destroy)
        self._undo.append(patches.allow_fake_override(self.qualname))

    def implement_python(self, find_rule: Callable[[type], Handler | None], first: bool = False) -> None:
        """`find_rule` gives the op's rule for a dispatch mode or Tensor subclass, after those of others or `first`."""
        self._undo.append(patches.find_torch_dispatch_rules(self.qualname, find_rule, first))

    def declare_effects(self) -> None:
        holder = singleton.find(self.qualname).effect
        if holder.effect is None:
            self._undo.append(holder.register(EffectType.ORDERED).destroy)

    def add_tags(self, tags: Iterable[torch.Tag]) -> None:
        self._undo.append(patches.add_tags(self._overload, tags))

    def own(self, other: Library | None) -> None:
        """Destroy another library with this one."""
        if other is not None:
            self._undo.append(other.destroy)

    def destroy(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.withdraw()
        self._library.reset()
        if self._defined and self._overload is not None:
            patches.retire_overload(self._overload)


def redispatcher(overload: Any) -> Handler:
    """`overload.redispatch`, without its Python frame."""
    redispatch: Handler = overload._handle.redispatch_boxed
    return redispatch


def below(key_set: keys.KeySet) -> keys.KeySet:
    """The keys that are left once the first has had its turn."""
    key = keys.top(key_set)
    is_dense_autograd = key.removeprefix("Autograd") in keys.DEVICES
    return key_set - keys.key_set("AutogradFunctionality" if is_dense_autograd else key)


def backend_in(key_set: keys.KeySet) -> str:
    """Tracers dispatch in Python, and then a kernel's key set still holds the keys above its own."""
    return keys.top(key_set & keys.after("BackendSelect"))


def current_handler(qualname: str, key: str) -> Handler:
    """What serves this key now, in a form that can still be called once something has taken its place."""
    handler: Handler = C._dispatch_get_computed_kernel_for_dispatch_key(qualname, keys.parse(key)).call_boxed
    return handler


def break_graph(reason: str) -> None:
    """For code that Dynamo is tracing."""
    torch._dynamo.graph_break(reason)
