"""A module without its tensors, from which a copy with other tensors can be made.

`torch.func.functional_call` swaps tensors into the module itself for a while, which another thread would see. A copy
leaves the module alone. It also shows the backward pass the module as the forward pass saw it, after an `eval()`, say.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import modules as internals
from .handles import Description
from .snapshot import ObjectSnapshot

DIFFERENTIABLE, CONSTANT, UPDATED, MODULE = range(4)
"""The groups that a `Placeholder` can be in. The first three are the columns of a module argument."""

_ATOMS = frozenset({bool, int, float, str, type(None)})
_LIBRARIES = {*sys.stdlib_module_names, "torch", "declop"}
_MAX_DEPTH, _MAX_ITEMS = 4, 1024
"""How far an attribute is searched for references to the module's own tensors and submodules."""


class Placeholder:
    """Stands for one of the module's tensors or submodules."""

    __slots__ = ("group", "index")

    def __init__(self, group: int, index: int) -> None:
        self.group, self.index = group, index


class GradEnabled(NamedTuple):
    """In place of a copy's `forward`, it lets autograd follow each call. A copy of that copy does without."""

    forward: Callable[..., Any]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        with torch.enable_grad():
            return self.forward(*args, **kwargs)


class _Submodule(NamedTuple):
    cls: type
    attributes: dict[str, Any]
    linked: list[str]
    """The attributes that hold a `Placeholder`."""


class ModuleTemplate(Description):
    def __init__(self, modules: Sequence[nn.Module], layout: Sequence[tuple[int, str, int, int]]) -> None:
        """`modules` is `root.modules()`. `layout` has the position there, name, group and index of each tensor."""
        members = {id(module): Placeholder(MODULE, index) for index, module in enumerate(modules)}
        states = list(map(_state, modules))
        paths = {id(module): path for path, module in modules[0].named_modules()}
        self.names: list[dict[int, str]] = [{}, {}, {}]
        """For each group of tensors, the first name of each, as `named_parameters` gives it."""
        for position, name, group, index in layout:
            state = states[position]
            home = next((state[key] for key in internals.MEMBERS if name in state[key]), state)
            members[id(home[name])] = home[name] = Placeholder(group, index)
            self.names[group].setdefault(index, f"{paths[id(modules[position])]}.{name}".lstrip("."))

        def as_member(value: object) -> object:
            return value if type(value) is Placeholder else members.get(id(value))

        self._submodules = []
        for module, state in zip(modules, states):
            linked = [name for name in internals.MEMBERS if state[name]]
            for name, value in state.items():
                if type(value) not in _ATOMS and not (name in internals.CONTAINERS and not value):
                    state[name] = _replaced(value, as_member)
                    if name not in linked and (state[name] is not value or type(value) is Placeholder):
                        linked.append(name)
            self._submodules.append(_Submodule(type(module), state, linked))

    def build(self, tensors: Sequence[Sequence[Tensor]]) -> nn.Module:
        """A new module that has these three groups of tensors."""
        copies: list[nn.Module] = [object.__new__(submodule.cls) for submodule in self._submodules]
        groups = [*tensors, copies]

        def resolved(value: object) -> object:
            return groups[value.group][value.index] if type(value) is Placeholder else None

        for module, (_, attributes, linked) in zip(copies, self._submodules):
            state = vars(module)
            state.update(attributes)
            state.update({name: attributes[name].copy() for name in internals.CONTAINERS if name in attributes})
            state.update({name: _replaced(attributes[name], resolved) for name in linked})
        return copies[0]


def _state(module: nn.Module) -> dict[str, Any]:
    state = internals.eager_attributes(module)
    state.update({name: state[name].copy() for name in internals.CONTAINERS if name in state})
    if type(state.get("forward")) is GradEnabled:
        state["forward"] = state["forward"].forward
    return state


def _replaced(value: Any, replacement: Callable[[object], object], depth: int = _MAX_DEPTH) -> Any:
    """A copy of a value with replacements made inside it, or the value itself if `replacement` has none.

    A module may refer to its own members by a plain list, a bound method, a closure or a helper object. Left as they
    are, those would compute with the original's parameters, which would get no gradient.
    """
    if type(value) in _ATOMS:
        return value
    if (found := replacement(value)) is not None:
        return found
    parts = _parts(value) if depth else ()
    new = [_replaced(part, replacement, depth - 1) for part in parts]
    return value if all(a is b for a, b in zip(new, parts)) else _with_parts(value, new)


def _parts(value: Any) -> Sequence[object]:
    if isinstance(value, list | tuple | dict):
        is_searched = len(value) <= _MAX_ITEMS or isinstance(next(iter(value)), str)
        return () if not is_searched else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        return [*map(_content, value.__closure__ or ()), *(value.__defaults__ or ())]
    is_authors = type(value).__module__.partition(".")[0] not in _LIBRARIES or type(value) is types.SimpleNamespace
    is_helper = is_authors and not isinstance(value, Tensor | nn.Module | type)
    return list(getattr(value, "__dict__", {}).values()) if is_helper else ()


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _with_parts(value: Any, parts: list[Any]) -> Any:
    """The inverse of `_parts`."""
    if isinstance(value, list | tuple):
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, parts[0])
    if isinstance(value, functools.partial):
        count = 1 + len(value.args)
        return functools.partial(parts[0], *parts[1:count], **dict(zip(value.keywords, parts[count:])))
    if isinstance(value, types.FunctionType):
        old = value.__closure__ or ()
        cells = tuple(cell if part is _content(cell) else types.CellType(part) for cell, part in zip(old, parts))
        function = types.FunctionType(value.__code__, value.__globals__, None, tuple(parts[len(old) :]), cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    changed = copy.copy(value)
    items = changed if isinstance(value, dict) else vars(changed)
    items.update(zip(list(items), parts))
    return changed


class ModuleSnapshot:
    """Tells compiled code whether a template still describes some modules. Their tensors may be others by now."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self._settings = [_settings(module) for module in modules]
        self._objects = [
            ObjectSnapshot(value, closed=(Tensor, nn.Module))
            for settings in self._settings
            for value in settings
            if type(value) not in _ATOMS and value is not Tensor
        ]

    def holds(self) -> bool:
        for reference, old in zip(self._modules, self._settings):
            module = reference()
            new = [] if module is None else _settings(module)
            if len(new) != len(old) or not all(map(_is_same, new, old)):
                return False
        return all(snapshot.holds() for snapshot in self._objects)


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and type(new) in _ATOMS and new == old)


def _settings(module: nn.Module) -> list[object]:
    """The names and values of its attributes, with only the names of its members."""
    found: list[object] = []
    for name, value in vars(module).items():
        if name in internals.MEMBERS:
            found += [key for key, member in value.items() if member is not None]
        elif name not in internals.CONTAINERS or value:
            found += [name, Tensor if isinstance(value, Tensor) else value]
    return found
