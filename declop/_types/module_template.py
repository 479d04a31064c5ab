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


class WrappedCall(NamedTuple):
    """In place of a method of a copy, it passes each call through `wrapper`. A copy of that copy does without."""

    method: Callable[..., Any]
    wrapper: Callable[[Callable[[], Any], object], Any]
    """It takes the call, and the arguments that the call will pass."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.wrapper(functools.partial(self.method, *args, **kwargs), (args, kwargs))


class _Contents(NamedTuple):
    """What a list, a dict or a helper object held at one time. An item that holds others is a `_Contents` too."""

    value: Any
    items: dict[Any, Any]


class _Submodule(NamedTuple):
    cls: type[nn.Module]
    attributes: dict[str, Any]
    linked: list[str]
    """The attributes that hold a `Placeholder`."""
    contents: dict[str, _Contents]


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
            contents = {}
            for name, value in state.items():
                if type(value) not in _ATOMS and not (name in internals.CONTAINERS and not value):
                    state[name] = _replaced(value, as_member)
                    if name not in linked and (state[name] is not value or type(value) is Placeholder):
                        linked.append(name)
                    if name not in internals.CONTAINERS and type(found := _contents(state[name])) is _Contents:
                        contents[name] = found
            self._submodules.append(_Submodule(type(module), state, linked, contents))

    def build(self, tensors: Sequence[Sequence[Tensor]]) -> nn.Module:
        """A new module that has these three groups of tensors."""
        copies: list[nn.Module] = [object.__new__(submodule.cls) for submodule in self._submodules]
        groups = [*tensors, copies]

        def resolved(value: object) -> object:
            return groups[value.group][value.index] if type(value) is Placeholder else None

        for module, (_, attributes, linked, contents) in zip(copies, self._submodules):
            state = vars(module)
            state.update(attributes)
            state.update({name: attributes[name].copy() for name in internals.CONTAINERS if name in attributes})
            state.update({name: _as_it_was(each) for name, each in contents.items()})
            state.update({name: _replaced(state[name], resolved) for name in linked})
        return copies[0]

    def key(self) -> object:
        return tuple([(module.cls, module.attributes.get("training")) for module in self._submodules])

    def held(self) -> list[object]:
        tables = (module.attributes.get(name) for module in self._submodules for name in internals.CONTAINERS)
        return [*(module.cls.forward for module in self._submodules), *filter(None, tables)]

    def has_same_contents(self) -> bool:
        """Whether the module's lists, dicts and helper objects still hold what `build` puts in them."""
        return all(_as_it_was(each) is each.value for module in self._submodules for each in module.contents.values())


def _state(module: nn.Module) -> dict[str, Any]:
    state = internals.eager_attributes(module)
    state.update({name: state[name].copy() for name in internals.CONTAINERS if name in state})
    state.update({name: state[name].method for name in internals.CALLS if type(state.get(name)) is WrappedCall})
    return state


def _items(value: Any) -> dict[Any, Any] | None:
    """What a small container or a helper object holds now, by position, key or name."""
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_ITEMS:
            return None
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    return dict(vars(value)) if _is_helper(value) and hasattr(value, "__dict__") else None


def _contents(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """A `_Contents`, or the value itself if nothing in it is watched for changes."""
    items = _items(value) if depth and type(value) not in _ATOMS else None
    if items is None:
        return value
    items = {key: _contents(item, depth - 1) for key, item in items.items()}
    is_fixed = isinstance(value, tuple) and _Contents not in map(type, items.values())
    return value if is_fixed else _Contents(value, items)


def _as_it_was(contents: Any) -> Any:
    """The value itself unless it has changed, so the first run of a method can fill a cache and a second one cannot."""
    if type(contents) is not _Contents:
        return contents
    value, now = contents.value, _items(contents.value)
    items = {key: _as_it_was(item) for key, item in contents.items.items()}
    if now is not None and list(now) == list(items) and all(map(_is_same, now.values(), items.values())):
        return value
    if isinstance(value, tuple):
        return _with_parts(value, list(items.values()))
    old = copy.copy(value)
    if isinstance(old, list):
        old[:] = items.values()
    else:
        home = old if isinstance(old, dict) else vars(old)
        home.clear()
        home.update(items)
    return old


def held_tensors(value: object, depth: int = _MAX_DEPTH) -> list[Tensor]:
    """The tensors in an attribute's lists, dicts and helper objects."""
    items = _items(value) if depth and type(value) not in _ATOMS else None
    return [
        tensor
        for item in (items or {}).values()
        for tensor in ([item] if isinstance(item, Tensor) else held_tensors(item, depth - 1))
    ]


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
    return list(getattr(value, "__dict__", {}).values()) if _is_helper(value) else ()


def _is_helper(value: object) -> bool:
    is_authors = type(value).__module__.partition(".")[0] not in _LIBRARIES or type(value) is types.SimpleNamespace
    return is_authors and not isinstance(value, Tensor | nn.Module | type)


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
