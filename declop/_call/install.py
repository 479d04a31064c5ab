"""Putting the generated functions on a class. Compiling them waits for the first use, so that defining ops is quick."""

from __future__ import annotations

import builtins
import functools
import types
from typing import Any, NoReturn

import attrs
from torch.compiler import is_dynamo_compiling

from .._errors import ArgumentError, DeclopError, DefinitionError
from .._register import registry
from .._rules.operator import Operator, declines
from .._torch import tracing
from . import switches
from .construct import generate_init
from .direct import call_body, dispatching
from .dispatched import generate_dispatched
from .entrance import generate_entrance
from .routes import Routes
from .source import Module, indented

# Each class has copies of these three, in whose globals `_cls` is that class. They are no closures, since Dynamo would
# guard on the cells.
_cls: Any = None


def _first_init(op: object, /, **fields: object) -> None:
    _prepare(_cls, "__init__", is_dynamo_compiling())
    _cls._declop_ready_init(op, **fields)


def _first_call(op: object, /, *args: object, **kwargs: object) -> Any:
    _prepare(_cls, "__call__", is_dynamo_compiling())
    return _cls._declop_ready_call(op, *args, **kwargs)


def _first_apply(*args: object, **kwargs: object) -> Any:
    _prepare(_cls, "apply", is_dynamo_compiling())
    return _cls._declop_ready_apply(*args, **kwargs)


_FIRST: dict[str, Any] = {"__init__": _first_init, "__call__": _first_call, "apply": _first_apply}


class _ClassOnly(staticmethod):  # type: ignore[type-arg]
    """`apply`, where Dynamo would not find it on the metaclass."""

    def __get__(self, op: object, cls: type | None = None) -> Any:
        if op is not None and not isinstance(op, type):
            raise AttributeError(
                "`apply` uses the defaults of the fields, not those of this instance. Call the instance."
            )
        return self.__func__


def _set(cls: type, name: str, function: Any) -> None:
    if name != "apply":
        type.__setattr__(cls, name, function)
    elif tracing.TRACES_METACLASSES:
        type.__setattr__(cls, "_declop_apply", staticmethod(function))
    else:
        type.__setattr__(cls, name, _ClassOnly(function))


def set_apply(cls: type, function: Any) -> None:
    _set(cls, "apply", function)


def _set_first(cls: type, *names: str) -> None:
    known = {"__builtins__": builtins, "_prepare": _prepare, "is_dynamo_compiling": is_dynamo_compiling, "_cls": cls}
    for name in names:
        # Dynamo keeps what it compiles with the code object, so each class needs its own.
        _set(
            cls, name, tracing.callees_never_captured(types.FunctionType(_FIRST[name].__code__.replace(), known, name))
        )


def install(cls: Any) -> None:
    """Give a class the functions that generate the real ones."""
    cls._declop_kept = set()
    _set_first(cls, *_FIRST)
    if cls._declop is not None:
        cls._declop.entrance = functools.partial(_first_entrance, cls._declop)
        cls._declop.listeners.append(functools.partial(_reinstall, cls))


def _module_of(operator: Operator) -> Module:
    """The globals that the op's generated functions share."""
    cls: Any = operator.cls
    if "_declop_module" not in vars(cls):
        module = Module(operator.qualname)
        module.globals["_d_routes"] = Routes(operator, module)
        cls._declop_module = module
    made: Module = cls._declop_module
    return made


def _first_entrance(operator: Operator, /, *args: object, **kwargs: object) -> Any:
    is_specialised = switches.specialises(operator)
    with registry.lock:
        operator.entrance = generate_entrance(operator, _module_of(operator)) if is_specialised else declines
    return operator.entrance(*args, **kwargs)


def _reinstall(cls: Any) -> None:
    """A class that has been replaced checks its successor on each call."""
    if not cls._declop.is_current:
        cls._declop_kept.clear()
        _set_first(cls, "__call__", "apply")


def _check_successor(operator: Operator) -> None:
    successor = registry.current(operator.qualname)
    if operator.retired is not None:
        raise DeclopError(operator.retired)
    if successor is None or successor.signature.schema != operator.signature.schema:
        state = f"now has another schema: {successor.signature.schema}" if successor else "was unregistered"
        raise DeclopError(f"{operator.title} is out of date, since {operator.qualname} {state}.\nUse the new class.")


@tracing.run_while_tracing
def _prepare(cls: Any, name: str, is_traced: bool) -> None:
    """Generate the functions, and put the one called `name` in place of its stand-in.

    A stand-in that Dynamo has seen stays for good. Dynamo may trace a frame twice and must find the same code, and a
    later change would make it compile again.
    """
    if name in cls._declop_kept:
        return
    operator: Operator | None = cls._declop
    if operator is None:
        raise DefinitionError(
            f"{cls.__name__} is abstract: it is only a base for ops.\n"
            "Subclass it, and give the subclass a forward method and every abstract one."
        )
    with registry.lock:
        follows = not operator.is_current and name != "__init__"
        if follows:
            _check_successor(operator)
        if "_declop_ready_call" not in vars(cls):
            _generate(cls, operator)
        if not follows and is_traced:
            cls._declop_kept.add(name)
        elif not follows:
            _set(cls, name, getattr(cls, f"_declop_ready_{name.strip('_')}"))


def _generate(cls: Any, operator: Operator) -> None:
    module, parameters = _module_of(operator), operator.definition.parameters
    generate_dispatched(operator, module)
    if operator.front is not None:
        module.globals["_d_dispatched"] = operator.front
    body = indented(call_body(operator, module) if switches.goes_direct(operator) else [dispatching(operator)])
    init = generate_init(operator, module)
    call = module.define("__call__", [f"def __call__({module.header(parameters, '_d_op')}):", *body])
    required = [field.alias for field in attrs.fields(cls) if field.init and field.default is attrs.NOTHING]
    is_fixed = not any(isinstance(field.default, attrs.Factory) for field in attrs.fields(cls))  # type: ignore[arg-type]
    cls._declop_ready_init = staticmethod(init)
    if required:
        first = f"{module.name(_needs_fields)}({operator.title!r}, {required!r})"
    elif is_fixed:
        default = object.__new__(cls)
        init(default)
        first = f"_d_op = {module.name(default, 'default_op')}"
    else:
        first = f"_d_op = {module.name(cls)}()"
    apply = module.define("apply", [f"def apply({module.header(parameters)}):", f"    {first}", *body])
    for function in (init, call, apply):
        function.__qualname__, function.__module__ = f"{cls.__name__}.{function.__name__}", cls.__module__
    for function in (call, apply):
        function.__doc__ = operator.definition.forward.function.__doc__ or cls.__doc__
        tracing.callees_never_captured(function)
    cls._declop_ready_apply, cls._declop_ready_call = staticmethod(apply), staticmethod(call)


def _needs_fields(title: str, required: list[str]) -> NoReturn:
    example = ", ".join(f"{name}=..." for name in required)
    raise ArgumentError(
        f"{title}.apply uses the default of every field, but {' and '.join(required)} has none.\n"
        f"Make an instance, and call that: {title}({example})(...)."
    )
