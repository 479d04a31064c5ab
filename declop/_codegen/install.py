"""`__init__`, `__call__` and `apply` on a class.

Each begins as a stub, so that defining an op compiles nothing. On its first use it takes on the generated code and
stays the same function, so that one which was stored before then is as quick.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._dispatch import registry
from .._dispatch.operator import Operator
from .._errors import DeclopError, DefinitionError
from .._tools import callers, signatures
from .._torch import tracing
from .._torch.patches import set_code
from .source import Module

# Each class has copies of the stubs, in whose globals this is its own. They are no closures, since Dynamo would
# guard on the cells.
_d_class: Any = None


def _init(op: object, /, *args: object, **fields: object) -> None:
    _d_prepare(_d_class, "__init__", is_dynamo_compiling())
    _d_class._declop_init(op, *args, **fields)


def _call(op: object, /, *args: object, **kwargs: object) -> Any:
    _d_prepare(_d_class, "__call__", is_dynamo_compiling())
    return _d_class._declop_call(op, *args, **kwargs)


def _apply(*args: object, **kwargs: object) -> Any:
    _d_prepare(_d_class, "apply", is_dynamo_compiling())
    return _d_class._declop_default_call(*args, **kwargs)


_STUBS: dict[str, Any] = {"__init__": _init, "__call__": _call, "apply": _apply}
_GENERATED = {"__init__": "_declop_init", "__call__": "_declop_call", "apply": "_declop_default_call"}


class _Unpickled(staticmethod):  # type: ignore[type-arg]
    """A function that stays behind when cloudpickle sends its class, which gets a new one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


class _WatchedModuleName(str):
    """The `__module__` of a function that has taken on generated code, if cloudpickle would send that by value.

    Generated code refers to objects that cannot be pickled, but a stub refers only to its class. A plain function has
    no hook for pickling, and a wrapper would slow every call. The first thing that cloudpickle does with a function is
    to compare its module with "__main__". At that moment the function becomes a stub again, until its next call.
    """

    functions: ClassFunctions
    name: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if callers.is_cloudpickle(sys._getframe(1)):
            self.functions.reset(self.name)
        return str.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class ClassOnly(_Unpickled):
    """`apply`, where Dynamo would not find it on the metaclass."""

    def __get__(self, op: object, cls: type | None = None) -> Any:
        if op is not None and not isinstance(op, type):
            raise AttributeError("`apply` uses the defaults of the fields, not this instance's. Call the instance.")
        return self.__func__


def set_apply(cls: type, function: Any) -> None:
    if tracing.TRACES_METACLASSES:
        type.__setattr__(cls, "_declop_apply", _Unpickled(function))
    else:
        type.__setattr__(cls, "apply", ClassOnly(function))


class ClassFunctions:
    def __init__(self, cls: Any) -> None:
        self.cls, self.operator = cls, cls._declop
        self.module = Module(cls._declop.qualname if cls._declop else cls.__name__)
        self.module.globals.update(_d_class=cls, _d_prepare=_d_prepare, is_dynamo_compiling=is_dynamo_compiling)
        self.installed = {name: self._stub(name) for name in _STUBS}
        forward = cls._declop and cls._declop.definition.forward
        init, call, apply = self.installed.values()
        signatures.describe(cls, forward and forward.function, init, call, apply, forward and forward.signature)
        self.kept: set[str] = set()
        """The stubs that Dynamo has seen. They stay: it may trace a frame twice and must find the same code, and
        a later change would make it compile again."""

    def _stub(self, name: str) -> types.FunctionType:
        # Dynamo keeps what it compiles with the code object, so each class needs its own.
        function = types.FunctionType(_STUBS[name].__code__.replace(), self.module.globals, name)
        function.__qualname__, function.__module__ = f"{self.cls.__qualname__}.{name}", self.cls.__module__
        return tracing.skip_dynamo_in_callees(function)

    def become(self, name: str, model: types.FunctionType) -> None:
        function = self.installed[name]
        if model.__defaults__ or model.__kwdefaults__:
            function.__defaults__, function.__kwdefaults__ = model.__defaults__, model.__kwdefaults__
        function.__module__ = self.cls.__module__
        if model.__code__.co_filename != _init.__code__.co_filename and callers.is_sent_by_value(self.cls):
            function.__module__ = watched = _WatchedModuleName(self.cls.__module__)
            watched.functions, watched.name = self, name
        if hasattr(model, "__wrapped__"):
            vars(function)["__wrapped__"] = model.__wrapped__
        set_code(function, model.__code__)

    def reset(self, name: str) -> None:
        """Make a function a stub again."""
        function = self.installed[name]  # %autoreload may have given it the very `__dict__` of another
        function.__dict__ = {key: value for key, value in vars(function).items() if key != "__wrapped__"}
        self.become(name, self._stub(name))

    def retire(self) -> None:
        """A class that has been replaced checks its successor on each call."""
        if not self.operator.is_current:
            self.kept.clear()
            for name in ("__call__", "apply"):
                self.reset(name)


def install(cls: Any) -> None:
    functions = ClassFunctions(cls)
    cls.__init__, cls.__call__ = functions.installed["__init__"], functions.installed["__call__"]
    set_apply(cls, functions.installed["apply"])
    cls._declop_functions = functions
    if cls._declop is not None:
        cls._declop.on_change(functions.retire)


def reinstall(cls: Any, old: ClassFunctions) -> None:
    """For a class that has another operator now. Functions that were stored before pass their calls on."""
    for name, generated in _GENERATED.items():
        old.reset(name)
        if generated in vars(cls):
            delattr(cls, generated)
    install(cls)


@tracing.assume_constant_result
def _d_prepare(cls: Any, name: str, is_traced: bool) -> None:
    if name in cls._declop_functions.kept:
        return
    from .class_call import generate_call  # a program that only defines ops never needs these
    from .init import generate_init

    with registry.lock:
        functions: ClassFunctions = cls._declop_functions
        operator: Operator | None = cls._declop
        if operator is None:
            remedy = "Subclass it, and give the subclass a forward method and every abstract one."
            raise DefinitionError(f"{cls.__name__} is abstract: it is only a base for ops.\n{remedy}")
        follows = not operator.is_current and name != "__init__"
        if follows and registry.successor(operator) is None:
            raise DeclopError(registry.why_out_of_date(operator))
        if _GENERATED[name] not in vars(cls):
            module = functions.module
            if name == "__init__":
                made = generate_init(operator, module)
            else:  # %autoreload lets an old class stand for the new one, whose methods its instances do not fit
                made = generate_call(operator, module, name, is_direct=name == "apply" or operator.cls is cls)
            made.__qualname__ = f"{cls.__qualname__}.{name}"
            setattr(cls, _GENERATED[name], _Unpickled(tracing.skip_dynamo_in_callees(made)))
        if not follows and is_traced:
            functions.kept.add(name)
        elif not follows:
            functions.become(name, getattr(cls, _GENERATED[name]))
