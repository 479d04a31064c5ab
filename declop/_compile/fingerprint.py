"""A digest of some Python values, and of all the code and data that they lead to.

It is the same in every run of one program: addresses, line numbers, file names and the order of sets are left out.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from .._torch import compilers, tracing
from .bindings import ATOMS, ATOMS_OF_TORCH, VariableBinding, is_constant, label
from .bytecode import summarise

_VALUE_MODULES = ("decimal", "fractions", "operator", "re")
_FIXED = frozenset({*sys.stdlib_module_names, "torch", "declop", "attr", "attrs", "typing_extensions"})
"""Packages whose code is not read. The keys hold the versions of Python, torch and declop in any case."""
_INNER = ("__wrapped__", "__func__", "fget", "func", "fn")
"""Where decorators and descriptors keep the function: `fn` is Triton's."""
_GENERATED = ("_declop", "__attrs_attrs", "__attrs_props", "__dataclass_", "__firstlineno__", "__doc__", "_abc_")
NOT_HELPERS = ("__init__", "__call__", "apply", "samples", "flops")
"""The members of an op's class that no compiled code comes from."""


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))


@functools.cache
def file_digest(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return ""


def _values_digest(tensor: Tensor) -> bytes | None:
    try:
        with tracing.real_tensors():
            values = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
            return hashlib.sha256(tracing.as_bytes(values)).digest()
    except RuntimeError:  # it has no storage, say
        return None


class Fingerprint:
    """Give it values with `add`. With `data=False` it reads only code and constants, and no object that can change."""

    def __init__(self, own_packages: Iterable[str] = ()) -> None:
        self.own = set(own_packages) - {"declop"}
        """These are read in full, even where they are installed."""
        self.names: set[str] = set()
        """Every name that the code mentions."""
        self.ops: set[str] = set()
        """The ops that were met as objects, as `namespace::name`."""
        self.bindings: list[VariableBinding] = []
        self.stored: set[str] = set()
        """The variables that the code assigns to."""
        self._hash = hashlib.sha256()
        self._seen: dict[tuple[int, bool], tuple[int, object]] = {}
        self._pending: collections.deque[tuple[object, bool]] = collections.deque()
        self._modules: list[tuple[types.ModuleType, bool, set[str]]] = []

    def digest(self) -> str:
        return self._hash.hexdigest()

    def add(self, *values: object, data: bool = True) -> None:
        self._pending += [(value, data) for value in values]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            # A module can be handed from one function to another, so any name in any of them may be its attribute.
            for module, with_data, done in self._modules:
                for name in sorted(self.names.intersection(vars(module)) - done):
                    done.add(name)
                    self._pending += [(name, with_data), (self._bind(name, vars(module)), with_data)]

    def add_methods(self, cls: type, functions: Iterable[object], data: bool = True) -> None:
        """Some methods of an op, and the members of its class that they mention."""
        self.add(*functions, data=data)
        homes = {name: vars(base) for base in cls.__mro__[::-1] for name in vars(base)}
        done = set(NOT_HELPERS)
        while names := sorted(self.names.intersection(homes) - done):
            done.update(names)
            own = [name for name in names if not name.startswith(("__", "_declop"))]
            self.add(*(self._bind(name, homes[name]) for name in own), data=data)

    def add_class(self, cls: type, skipped: Iterable[str] = (), data: bool = True) -> None:
        self.add(*self._members(cls, frozenset(skipped)), data=data)

    def _write(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _visit(self, value: object, data: bool) -> None:
        if type(value) in ATOMS or isinstance(value, (PurePath, *ATOMS_OF_TORCH)):
            self._write(hex(value) if type(value) is int else repr(value))
        elif (id(value), data) in self._seen:
            self._write(f"again {self._seen[id(value), data][0]}")
        else:
            # Whether equal tuples are one object depends on how their code was loaded.
            if type(value) not in (tuple, frozenset):
                self._seen[id(value), data] = len(self._seen), value
            parts = list(self._parts(value, data))
            self._write(f"{type(value).__qualname__} of {len(parts)}")
            self._pending += [(part, data) for part in parts]

    def _parts(self, value: Any, data: bool) -> Iterator[object]:
        kind = type(value)
        if name := compilers.op_name(value):
            self.ops.add(name)
            yield str(value)
        elif issubclass(kind, types.ModuleType):
            yield from self._module(value, data)
        elif kind is types.FunctionType:
            yield from self._function(value, data)
        elif issubclass(kind, type):
            yield from self._class(value)
        elif issubclass(kind, Tensor):
            yield from self._tensor(value) if data else ()
        else:
            yield from self._contents(value, data)
            yield from self._object(value, data)

    def _contents(self, value: Any, data: bool) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, tuple) or (data and issubclass(kind, list | collections.deque)):
            yield from value
        elif issubclass(kind, frozenset) or (data and issubclass(kind, set)):
            yield from sorted(value, key=label)
        elif data and issubclass(kind, dict | types.MappingProxyType):
            yield from itertools.chain.from_iterable(list(value.items()))
        elif issubclass(kind, enum.Enum):
            yield from (value.name, value.value)
        elif issubclass(kind, int | float | str) or kind.__module__ in _VALUE_MODULES:
            yield repr(value)
        elif kind.__module__ == "numpy" and hasattr(kind, "tobytes") and (data or not value.ndim):
            yield from (str(value.dtype), value.shape)
            yield tuple(value.flat) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()

    def _object(self, value: Any, data: bool) -> Iterator[object]:
        kind = type(value)
        yield kind
        if kind in (types.BuiltinFunctionType, types.MethodDescriptorType) or kind.__name__ == "ufunc":
            yield value.__name__
        if kind is types.MethodType or (kind is types.BuiltinFunctionType and is_constant(value.__self__)):
            yield value.__self__
        if issubclass(kind, functools.partial | functools.partialmethod):
            yield from (value.args, tuple(value.keywords.items()))
        if kind.__name__ == "ContextVar":
            yield value.get(None)
        state = self._state(value)
        holds_data = self._origin(kind.__module__) is None or kind.__name__ in (
            "SimpleNamespace",
            "Namespace",
            "_local",
        )
        if data and (holds_data or issubclass(kind, torch.nn.Module)):
            # The hooks of a module are filed under numbers that depend on how many there have been.
            yield from (part for item in state.items() if "_hooks" not in item[0] for part in item)
        else:
            yield from (state[name] for name in (*_INNER, "_init_fn", "_backward_fn", "_abstract_fn") if name in state)
            if kind.__module__.startswith("triton"):
                yield from (str(config) for config in state.get("configs", ()))
                yield state.get("value")

    @staticmethod
    def _state(value: object) -> dict[str, Any]:
        """The attributes that an object really holds. No code of its own runs."""
        state: dict[str, Any] = {}
        with contextlib.suppress(AttributeError, TypeError):
            state |= {str(name): item for name, item in object.__getattribute__(value, "__dict__").items()}
        for base in type(value).__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        state[name] = slot.__get__(value)
        state.pop("__attrs_cached_hash", None)
        return state

    def _tensor(self, tensor: Tensor) -> Iterator[object]:
        yield from (str(tensor.dtype), tensor.device.type, tensor.dim())
        if type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_nested):
            yield from (tuple(tensor.shape), _values_digest(tensor))

    def _origin(self, module_name: object) -> str | None:
        """What stands for a module whose code is not read. None for one whose code is."""
        package = str(module_name).partition(".")[0]
        if package in self.own or package == "__main__":
            return None
        if package in _FIXED:
            return package
        path = getattr(sys.modules.get(str(module_name)), "__file__", None)
        if path is None or (path.endswith(".py") and not path.startswith(_installed_folders())):
            return None
        version = vars(sys.modules[package]).get("__version__") if package in sys.modules else None
        return f"{package} {version} {file_digest(path) if path.endswith('.py') else ''}"

    def _module(self, module: types.ModuleType, data: bool) -> Iterator[object]:
        origin = self._origin(module.__name__)
        yield from (module.__name__, origin)
        if origin is None:
            self._modules.append((module, data, set()))

    def _class(self, cls: type) -> Iterator[object]:
        operator = vars(cls).get("_declop")
        origin = self._origin(cls.__module__)
        yield from (cls.__qualname__, origin)
        if operator is not None:
            self.ops.add(operator.qualname.partition(".")[0])
        elif origin is None:
            yield from cls.__bases__
            yield from self._members(cls, frozenset())

    def _members(self, cls: type, skipped: frozenset[str]) -> Iterator[object]:
        for name, member in sorted(vars(cls).items()):
            is_plumbing = name.startswith("__") and not callable(member)
            if not (is_plumbing or name in skipped or name.startswith(_GENERATED)):
                yield from (name, member)

    def _function(self, function: types.FunctionType, data: bool) -> Iterator[object]:
        home = function.__globals__
        origin = self._origin(home.get("__name__"))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if origin is not None:
            # It may be a decorator's wrapper around code that is read.
            yield from (origin, function.__qualname__, vars(function).get("__wrapped__"))
            held = (VariableBinding.now(name, cell).value for name, cell in cells.items())
            yield from (value for value in held if isinstance(value, types.FunctionType))
            return
        if function.__code__.co_filename.startswith("<attrs"):  # it holds a hash that differs between runs
            return
        code = summarise(function.__code__)
        self.names |= code.names
        self.stored |= code.stored
        yield from (code.digest, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
        yield tuple(item for item in vars(function).items() if not item[0].startswith("__")) if data else None
        for name, adds in code.loaded:
            value = self._bind(name, cells.get(name, home))
            yield None if adds and isinstance(value, list | set | collections.deque) else value
            if isinstance(value, types.ModuleType) and code.names & {"getattr", "vars"}:
                self._mention_all(vars(value))
        if "globals" in code.names and home.get("__name__") in sys.modules:
            self._mention_all(home)
            yield sys.modules[home["__name__"]]
        if code.names & {"environ", "getenv"}:
            yield tuple(os.environ.get(text) for text in code.strings if text.isidentifier())
        if "argv" in code.names:
            yield tuple(sys.argv[1:])
        for name, level, wanted in code.imports if data else ():
            yield from self._imported("." * level + name, home.get("__package__"), wanted)

    def _mention_all(self, namespace: Mapping[str, object]) -> None:
        if self._origin(namespace.get("__name__")) is None:
            self.names |= {name for name, value in namespace.items() if callable(value) and not name.startswith("__")}

    def _bind(self, name: str, home: Mapping[str, object] | types.CellType) -> object:
        """The value of a variable, which is noted in `bindings`."""
        self.bindings.append(VariableBinding.now(name, home))
        return self.bindings[-1].value

    def _imported(self, name: str, package: str | None, wanted: tuple[str, ...]) -> list[object]:
        """What an import inside a function leads to. The author's own modules are imported now, and no others."""
        try:
            name = importlib.util.resolve_name(name, package)
            top = name.partition(".")[0]
            if top in _FIXED:
                return []
            path = getattr(sys.modules.get(top), "__file__", None)
            if top not in sys.modules:
                path = getattr(importlib.util.find_spec(top), "origin", None)
            if top not in self.own and path and path.startswith(_installed_folders()):
                return [file_digest(path)]
            with tracing.real_tensors():
                __import__(name, fromlist=wanted)
            return [sys.modules[name], sys.modules[top]]
        except Exception:  # The function will meet the same error, if it ever gets there.
            return []
