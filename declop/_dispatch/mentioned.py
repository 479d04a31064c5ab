"""A quick look at what an op's methods mention, without running them.

It is neither complete nor exact. It only picks the few ops that are worth one of the costlier checks of `first_calls`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._read.code import closure_of, functions_in, names_in
from .._torch import autograd, guards, transforms
from . import random_state, reached_state
from .reached_state import UNSET, ReachedVariable, generator_access

_LIBRARIES = {*sys.stdlib_module_names, "torch", "declop", "numpy", "scipy", "triton", "attr", "attrs"}
_GENERATORS = {"Generator", "Random", "RandomState"}
_RANDOM_NAMES = {"random", "default_rng", "urandom", *_GENERATORS}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MemberDescriptorType, staticmethod, classmethod)
_LIMIT = 2000


def _is_authors(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


class Mentioned:
    """What some functions of an op's class lead to, through globals, closures, attributes and containers."""

    def __init__(self, cls: type, roots: Iterable[object]) -> None:
        self.names: set[str] = set()
        """The attributes, globals and strings in the author's code."""
        self.objects: dict[int, Any] = {}
        self._namespaces: list[tuple[Any, Iterable[str]]] = []
        """Dicts and closure cells, each with the names in it that may be assigned to."""
        self._functions: list[types.FunctionType] = []
        pending = collections.deque(roots)
        while pending and len(self.objects) < _LIMIT:
            value = pending.popleft()
            if id(value) not in self.objects:
                self.objects[id(value)] = value
                with contextlib.suppress(Exception):  # Proxies and lazy objects fail in their own ways.
                    pending += self._inside(cls, value)

    def _inside(self, cls: type, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is types.FunctionType and _is_authors(value.__globals__.get("__name__")):
            names = names_in(value.__code__)
            self.names |= names
            homes = [value.__globals__, *(vars(base) for base in cls.__mro__ if _is_authors(base.__module__))]
            found = [home[name] for home in homes for name in names if name in home and not name.startswith("__")]
            self._functions.append(value)
            self._namespaces += [(cell, [""]) for cell in value.__closure__ or ()]
            return [*found, *closure_of(value), value.__defaults__]
        if kind is dict or kind is collections.OrderedDict:
            self._namespaces.append((value, value))
        if issubclass(kind, dict | list | tuple):
            return list(value.values() if issubclass(kind, dict) else value)[:_LIMIT]
        if issubclass(kind, types.ModuleType | type):  # another op makes its own checks
            is_open = _is_authors(vars(value).get("__module__") or value.__name__) and "_declop" not in vars(value)
            return [member for name, member in list(vars(value).items()) if name in self.names] if is_open else ()
        if issubclass(kind, torch.jit.ScriptModule):  # It has no Python code, and its tensors are kept in C++.
            return [*value.parameters(), *value.buffers()]
        if issubclass(kind, torch.nn.Module):
            self._namespaces.append((vars(value), vars(value)))
            return [kind.forward, *(member for member in vars(value).values() if not _is_empty(member))]
        if kind is types.MethodType or kind is types.BuiltinMethodType:
            return value.__self__, getattr(value, "__func__", None)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        holds_data = (_is_authors(kind.__module__) and not issubclass(kind, Tensor)) or kind is types.SimpleNamespace
        if holds_data:
            attributes = getattr(value, "__dict__", {})
            self._namespaces.append((attributes, attributes))
            return [*attributes.values(), kind, vars(kind).get("__call__")]
        return functions_in(value)

    def _instances(self, cls: type) -> list[Any]:
        return [value for value in self.objects.values() if issubclass(type(value), cls)]

    def tensors(self) -> list[Tensor]:
        return self._instances(Tensor)

    def parameters(self) -> list[Tensor]:
        """The tensors that require a gradient."""
        return [tensor for tensor in self.tensors() if tensor.requires_grad]

    def with_tangents(self) -> list[Tensor]:
        found: list[Tensor] = []
        if autograd.in_dual_level() or "Jvp" in transforms.kinds():
            for tensor in filter(guards.is_plain, self.tensors()):
                # The op may mention a tensor of a transform that has ended, which torch refuses to touch.
                with contextlib.suppress(RuntimeError), autograd.unseen_by_modes():
                    found += [tensor] if autograd.has_any_tangent(tensor) else []
        return found

    def modules(self) -> list[torch.nn.Module]:
        return self._instances(torch.nn.Module)

    def _variables(self) -> Iterable[ReachedVariable]:
        used = ((function.__globals__, reached_state.names_in(function.__code__)) for function in self._functions)
        namespaces = [*((home, names.loaded | names.stored) for home, names in used), *self._namespaces]
        return (ReachedVariable(owner, name) for owner, names in namespaces for name in list(names)[:_LIMIT])

    def tensor_variables(self) -> list[ReachedVariable]:
        """The variables, attributes and items that hold a tensor now."""
        return [variable for variable in self._variables() if issubclass(type(variable.before), Tensor)]

    def variables_read(self) -> list[ReachedVariable]:
        """Those that the author's code names, closure variables, and what torch's own modules read."""
        names = {"", "training", *self.names}
        tables = {id(vars(module).get(name)) for module in self.modules() for name in ("_parameters", "_buffers")}
        variables = (variable for variable in self._variables() if variable.before is not UNSET)
        return [each for each in variables if each.name in names or id(each.owner) in tables]

    def has_state(self, cls: type) -> bool:
        """Whether the code may read anything but its arguments, the fields of the op `cls`, and torch."""

        def is_code(value: Any) -> bool:
            if isinstance(value, types.ModuleType | type):
                home = value.__module__ if isinstance(value, type) else value.__name__
                return value is cls or home.partition(".")[0] in ("torch", "declop", "math")
            return isinstance(value, _CODE)

        values = [value for value in self.objects.values() if value is not None]
        values += [variable.before for variable in self._variables() if variable.before is not UNSET]
        has_imports = any(reached_state.names_in(function.__code__).imports for function in self._functions)
        return has_imports or not all(map(is_code, values))

    def generators(self) -> dict[int, Callable[[], object]]:
        """For each generator of Python or NumPy, and each `torch.Generator`, a function that gives its state."""
        found = {key: access[0] for key, value in self.objects.items() if (access := generator_access(value))}
        for generator in self._instances(torch.Generator):
            found[id(generator)] = functools.partial(random_state.current, (), [generator])
        return found

    def has_generator(self) -> bool:
        """Whether there is a source of random numbers other than torch's default one."""
        kinds = {type(value).__name__ for value in self.objects.values()}
        return not (self.names.isdisjoint(_RANDOM_NAMES) and kinds.isdisjoint(_GENERATORS))

    def has_compiled_code(self) -> bool:
        functions = (value for value in self.objects.values() if type(value) is types.FunctionType)
        return "compile" in self.names or any("get_compiler_config" in vars(function) for function in functions)


def _is_empty(value: object) -> bool:
    return isinstance(value, dict | set) and not value
