"""The variables and containers that a method reaches outside its arguments, as it runs on fake tensors.

Python's trace function reports each function that starts. Its bytecode names the globals, closure variables and
attributes that it may use, and these are looked up before it can change them. That serves two purposes: a graph is
guarded on the values that it has baked in, and a fake tensor that the method has stored can be taken out again.

Only the first 256 items of each container are searched for fake tensors, and most objects of torch and the standard
library are not searched at all.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dis
import functools
import gc
import importlib.util
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._read.code import closure_of, functions_in
from .._torch import guards, tracing

UNSET = object()
_LIBRARIES = {*sys.stdlib_module_names, "declop", "attr", "attrs", "typing_extensions", "numpy", "triton"}
_LIBRARIES |= {"torch", "functorch", "torchgen", "sympy", "mpmath", "optree"}
_HOLDS_DATA = ("SimpleNamespace", "Namespace", "_local")
_WRAPS_DICT = ("WeakKeyDictionary", "WeakValueDictionary", "WeakIdKeyDictionary", "UserDict")
_TESTS_PRESENCE = {"getattr", "hasattr", "get", "__contains__"}
_LRU_CACHE = type(functools.cache(bool))
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_ITEMS, _OBJECTS = 256, 4096
"""So many items of a container are looked into, until so many objects have been seen."""


@functools.cache
def is_authors(module: object) -> bool:
    """Whether a module of this name may hold the author's code, and not only what an op is built on."""
    return str(module).partition(".")[0] not in _LIBRARIES and not str(module).startswith("namedtuple_")


class CodeNames(NamedTuple):
    loaded: set[str]
    """Globals and closure variables."""
    attributes: set[str]
    """With the strings in the code, which may be keys, or arguments of `getattr`."""
    stored: set[str]
    counters: set[str]
    """The targets of `+=`."""
    imports: set[str]


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> CodeNames:
    found = CodeNames(set(), set(), set(), set(), set())
    steps = instructions(code)
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            found.loaded.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.attributes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            found.stored.add(step.argval)
            if any(last.opname == "INPLACE_ADD" or last.argrepr == "+=" for last in steps[index - 2 : index]):
                found.counters.add(step.argval)
        elif step.opname == "CONTAINS_OP":
            found.attributes.add("__contains__")
        elif step.opname == "IMPORT_NAME":
            name, members = "." * steps[index - 2].argval + step.argval, steps[index - 1].argval or ()
            found.imports.update([name], (f"{name}.{member}" if step.argval else name + member for member in members))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(found, names_in(constant)):
                own |= inner
        found.attributes.update(c for c in (constant if type(constant) is tuple else [constant]) if type(c) is str)
    return found


class ReachedVariable:
    """An item of a dict, or an attribute of a class, a closure cell or an object with slots."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.attribute = "cell_contents" if isinstance(owner, types.CellType) else name
        self.get: Callable[[], Any] = self._get_slot
        if isinstance(owner, dict | type):
            self.get = functools.partial((vars(owner) if isinstance(owner, type) else owner).get, name, UNSET)
        self.before = self.get()

    def _get_slot(self) -> object:
        try:
            return object.__getattribute__(self.owner, self.attribute)
        except (AttributeError, ValueError):
            return UNSET

    def restore(self) -> None:
        base: Any = type if isinstance(self.owner, type) else object
        if isinstance(self.owner, dict) and self.before is UNSET:
            self.owner.pop(self.name, None)
        elif isinstance(self.owner, dict):
            self.owner[self.name] = self.before
        elif self.before is UNSET:
            base.__delattr__(self.owner, self.attribute)
        else:
            base.__setattr__(self.owner, self.attribute, self.before)


class ReachedState:
    """Only what outlives the call belongs here, so of a function's locals it takes just classes and modules."""

    def __init__(self) -> None:
        self.names = CodeNames(set(), set(), set(), set(), set())
        self.read: dict[tuple[int, str], ReachedVariable] = {}
        self.recorded: dict[int, types.CodeType] = {}
        """The code whose torch ops went into a graph, unlike that of a fake."""
        self.before_recording: Callable[[], None] | None = None
        """Called as each new piece of that code starts. It may raise, to keep that code from running."""
        self.has_unguarded_value = False
        """Whether it has reached an object whose contents change with no sign that a guard could test."""
        self.has_lost_write = False
        """Whether it has written to the fake that stood for a real tensor."""
        self._variables: dict[tuple[int, str], ReachedVariable] = {}
        self._namespaces: list[tuple[Any, set[str], set[str]]] = []
        """Each owner of attributes, the names that it inherits, and those that were looked up in it."""
        self._containers: list[tuple[Any, list[Any]]] = []
        self._caches: list[tuple[Any, dict[Any, Any], list[Any]]] = []
        self._functions: dict[int, list[types.FunctionType]] = {}
        self._started: dict[int, types.CodeType] = {}
        self._seen: dict[int, object] = {}
        self._pending: collections.deque[object] = collections.deque()
        self._importing: contextlib.ExitStack | None = None
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], object], Any]] = []
        """For each of Python's and NumPy's: how to get its state, how to set it, and what it was."""

    @tracing.skip_dynamo
    def on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        """For `sys.settrace`."""
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if self._importing is not None:
            return None
        if code.co_name == "<module>" and "__spec__" in frame.f_globals:  # Its tensors must be real ones.
            self._importing = contextlib.ExitStack()
            self._importing.enter_context(tracing.real_tensors())
            return self._in_import
        is_layer = code.co_name.endswith("forward") and str(module).startswith("torch.nn.modules.")
        if (is_layer or is_authors(module)) and not code.co_filename.startswith(("<declop", "<attrs", "<eval_with")):
            values = list(frame.f_locals.values())
            self.names.attributes.update(value for value in values if type(value) is str)
            self._start(code, frame.f_globals)
            self.add(v if issubclass(type(v), type | types.ModuleType) else type(v) for v in values)
            if id(code) not in self.recorded and tracing.records_ops():
                self.recorded[id(code)] = code
                if self.before_recording:
                    self.before_recording()
        return None

    @tracing.skip_dynamo
    def _in_import(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if event == "return" and self._importing is not None:
            self._importing.close()
            self._importing = None
            self.add([sys.modules.get(frame.f_globals["__name__"])])
        return self._in_import

    def add_without_running(self, function: object, cls: type) -> None:
        """Follow every function that this one mentions, and import what those would."""
        self.add([function, cls])
        while waiting := [each[0] for key, each in self._functions.items() if key not in self._started]:
            for each in waiting:
                for name in filter(is_authors, _imports(each.__code__, each.__globals__)):
                    with contextlib.suppress(Exception), tracing.real_tensors():  # It may be optional, or no module.
                        importlib.import_module(name)
                self._start(each.__code__, each.__globals__)
            self.add(())

    def _start(self, code: types.CodeType, home: dict[str, Any]) -> None:
        if id(code) in self._started:
            return
        self._started[id(code)] = code
        names = names_in(code)
        for own, new in zip(self.names, names):
            own |= new
        if id(code) not in self._functions:  # Something else has called it by name, as `Module` calls `forward`.
            self.names.attributes.add(code.co_name)
        for function in self._functions.get(id(code), ()):
            self._add_closure(function)
        for name in (names.loaded | names.stored) - {*code.co_freevars, *code.co_cellvars}:
            self._watch(home, name, name in names.loaded and name in home and is_authors(home.get("__name__")))
        for name in _imports(code, home):
            self._pending += [sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
        if "globals" in names.loaded:
            self._namespaces.append((home, set(), set()))

    def _add_closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._watch(cell, name, name in names_in(function.__code__).loaded)
        self._pending += [function.__defaults__, function.__kwdefaults__]

    def _watch(self, owner: Any, name: str, is_read: bool) -> None:
        key = id(owner), name
        if key not in self._variables:
            self._variables[key] = ReachedVariable(owner, name)
        if is_read and key not in self.read:
            self.read[key] = self._variables[key]
            self._pending.append(self.read[key].before)

    def add(self, values: Iterable[object]) -> None:
        """An object can be handed from one function to another, so an attribute in any of them may be its own."""
        self._pending += values
        while True:
            while self._pending:
                value = self._pending.popleft()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._open(value)
            for owner, inherited, done in self._namespaces:
                present = owner if isinstance(owner, dict) else vars(owner) if isinstance(owner, type) else ()
                for name in self.names.attributes - done:
                    done.add(name)
                    if name in present or name in inherited or isinstance(owner, type):
                        self._watch(owner, name, (name in present or name in inherited) and not _is_plumbing(name))
                for name in self.names.stored if isinstance(owner, type) else self.names.stored & inherited:
                    self._watch(owner, name, False)
            if not self._pending:
                return

    def _open(self, value: Any) -> None:
        kind = type(value)
        if access := generator_access(value):
            self._generators.append((*access, access[0]()))
        if kind is contextvars.ContextVar or issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self.has_unguarded_value = True
        if issubclass(kind, type):
            if is_authors(value.__module__):
                self._namespaces.append((value, _class_attributes(value), set()))
                self._pending += value.__bases__
        elif issubclass(kind, types.ModuleType):
            if is_authors(vars(value).get("__name__")):
                self._add_container(vars(value))
        elif issubclass(kind, (dict, *_SEQUENCES)):
            self._add_container(value)
            if len(self._seen) < _OBJECTS:
                self._pending += itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS)
        elif not issubclass(kind, Tensor):
            self._open_object(value)
        elif guards.is_plain(value):
            self._add_container(vars(value))

    def _open_object(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType and is_authors(value.__globals__.get("__name__")):
            self._functions.setdefault(id(value.__code__), []).append(value)
            if id(value.__code__) in self._started:
                self._add_closure(value)
        elif kind is _LRU_CACHE:  # It shows its dict to the garbage collector alone.
            entries = [part for part in gc.get_referents(value) if type(part) is dict and part is not vars(value)][-1]
            self._caches.append((value, entries, list(entries)))
            self._pending += _cached_values(value, entries)
        elif kind in (staticmethod, classmethod):
            self._pending.append(value.__func__)
        elif kind.__name__ in _WRAPS_DICT:
            self._pending.append(_attributes(value).get("data"))
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._pending.append(value.__self__)
        elif issubclass(kind, functools.partial):
            self._pending += [value.args, value.keywords]
        if kind.__module__ in ("builtins", "functools"):
            self._pending += functions_in(value)
        if is_authors(kind.__module__) or kind in (types.FunctionType, _LRU_CACHE) or _holds_data(kind):
            attributes, inherited = _attributes(value), _class_attributes(kind)
            slots = {name for name in inherited if isinstance(getattr(kind, name, None), types.MemberDescriptorType)}
            self._add_container(attributes, inherited - slots)
            if slots:
                self._namespaces.append((value, slots, set()))
            own = ("__wrapped__", "_declop_calls", "_parameters", "_buffers", "_modules")
            self._pending += [kind, *(attributes.get(name) for name in own)]

    def _add_container(self, container: Any, inherited: Iterable[str] = ()) -> None:
        if not isinstance(container, tuple | frozenset):
            self._containers.append((container, _contents(container)))
        if isinstance(container, dict):
            self._namespaces.append((container, set(inherited), set()))

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def add_cached_values(self) -> None:
        """For those that were computed during the run."""
        self.add([value for cache, entries, _ in self._caches for value in _cached_values(cache, entries)])

    def absent_names(self) -> list[tuple[Any, frozenset[str]]]:
        """Each dict, and that of each class, that was reached, with the names that the code may have missed there."""
        if _TESTS_PRESENCE.isdisjoint(self.names.loaded | self.names.attributes):
            return []
        names = frozenset(name for name in self.names.attributes - self.names.stored if not _is_plumbing(name))
        owners = [vars(owner) if isinstance(owner, type) else owner for owner, _, _ in self._namespaces]
        dicts = [owner for owner in owners if isinstance(owner, dict | types.MappingProxyType)]
        return [(owner, frozenset(name for name in names if name not in owner)) for owner in dicts]

    def has_stored(self) -> bool:
        """Filling a `functools.cache` does not count: its function gives the same whenever it is called."""
        return bool(self.changed_variables() or self._changed_containers())

    def has_replaced_tensor(self) -> bool:
        return any(isinstance(variable.before, Tensor) for variable in self.changed_variables())

    def changed_variables(self) -> list[ReachedVariable]:
        """Not those that declop itself sets on the class of an op, as on its first call."""
        changed = (variable for variable in self._variables.values() if variable.get() is not variable.before)
        return [variable for variable in changed if not variable.name.startswith("_declop")]

    def undo_draws(self) -> bool:
        """Put back the generators that are not torch's. Tells whether one had moved."""
        moved = [(put, state) for get, put, state in self._generators if pickle.dumps(get()) != pickle.dumps(state)]
        for put, state in moved[::-1]:
            put(state)
        return bool(moved)

    def _changed_containers(self) -> list[tuple[Any, list[Any]]]:
        return [(c, before) for c, before in self._containers if list(map(id, _contents(c))) != list(map(id, before))]

    def undo_stores(self) -> None:
        """Put back every variable and container."""
        for variable in self.changed_variables():
            variable.restore()
        for container, before in self._changed_containers():
            _refill(container, before)

    def remove_fakes(self) -> None:
        """If the method has stored or filled a fake tensor, undo all that it has stored: a flag may describe that."""
        variables, has_leaked = self.changed_variables(), self.has_lost_write
        for container, before in self._changed_containers():
            # A list of symbolic sizes is a log, and nothing will compute with it.
            has_leaked |= _holds_fake(_added(_contents(container), before), isinstance(container, dict))
        caches = [(entries, _added(entries, keys), cache) for cache, entries, keys in self._caches]
        has_leaked |= any(added and _holds_fake(gc.get_referents(cache)) for _, added, cache in caches)
        if not (has_leaked or _holds_fake([variable.get() for variable in variables])):
            return
        self.undo_stores()
        for entries, added, _ in caches:
            for key in added:
                del entries[key]


def generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that get and set the state of a generator, or of a module's global one."""
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    numpy = sys.modules.get("numpy.random")
    if numpy is None:
        return None
    if value is numpy or value is sys.modules["numpy"]:
        return numpy.get_state, numpy.set_state
    if type(value) is numpy.RandomState:
        return value.get_state, value.set_state
    if type(value) is numpy.Generator:
        bits = value.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """The garbage collector runs other people's callbacks and finalizers, which would pass for a method's own code."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _imports(code: types.CodeType, home: dict[str, Any]) -> list[str]:
    found = []
    for name in sorted(names_in(code).imports):
        with contextlib.suppress(ImportError):
            found.append(importlib.util.resolve_name(name, home.get("__package__")))
    return found


def _is_plumbing(name: str) -> bool:
    return name.startswith(("__", "_declop")) and name not in ("__call__", "__getitem__")


def _cached_values(cache: Any, entries: dict[Any, Any]) -> list[Any]:
    """A cache with a `maxsize` keeps them outside its dict."""
    outside = (part for part in gc.get_referents(cache) if part is not entries and part is not vars(cache))
    return [*itertools.islice(entries.values(), _ITEMS), *itertools.islice(outside, _ITEMS)]


def _holds_data(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) or kind.__name__ in _HOLDS_DATA


def _class_attributes(cls: type) -> set[str]:
    return {name for base in cls.__mro__ if is_authors(base.__module__) for name in vars(base)}


def _attributes(value: object) -> dict[str, Any]:
    try:
        return vars(value)
    except Exception:  # It has only slots, and perhaps a `__getattr__` that fails in its own way.
        return {}


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _added(now: Iterable[Any], before: Iterable[Any]) -> list[Any]:
    known = set(map(id, before))
    return [item for item in now if id(item) not in known]


def _refill(container: Any, contents: list[Any]) -> None:
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
        return
    half = len(contents) // 2
    for key in _added(container, contents[:half]):
        if not isinstance(container[key], types.ModuleType):  # a package has imported it
            del container[key]
    for key, value in zip(contents[:half], contents[half:]):  # The `update` of a Counter would add.
        container[key] = value


def _holds_fake(value: Any, or_symbol: bool = True, depth: int = 6) -> bool:
    kind = type(value)
    if issubclass(kind, Tensor):
        return tracing.has_no_data([value])
    if kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return or_symbol
    if issubclass(kind, (dict, *_SEQUENCES)):
        parts = _contents(value)
    elif kind is types.FunctionType:
        parts = [*closure_of(value), value.__defaults__, value.__kwdefaults__]
    elif kind is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif (is_authors(kind.__module__) or _holds_data(kind)) and not issubclass(kind, type):
        parts = [part for part in gc.get_referents(value) if part is not kind]
    else:
        return False
    return depth > 0 and any(_holds_fake(part, or_symbol, depth - 1) for part in parts)
