"""Putting the generated functions on a class. Compiling them waits for the first use, so that defining ops is quick."""

from __future__ import annotations

import builtins
import functools
import types
from typing import Any, NoReturn

import attrs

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


def _first_init(op: Any, /, **fields: object) -> None:
    _prepare(type(op))
    type(op)._declop_init(op, **fields)


@tracing.callees_never_captured
def _first_call(op: Any, /, *args: object, **kwargs: object) -> Any:
    _prepare(type(op))
    return type(op)._declop_call(op, *args, **kwargs)


_cls: Any = None


def _first_apply(*args: object, **kwargs: object) -> Any:
    """Each class has a copy, with globals in which `_cls` is that class."""
    _prepare(_cls)
    return _cls._declop_ready_apply(*args, **kwargs)


class _ClassOnly(staticmethod):  # type: ignore[type-arg]
    """`apply`, where Dynamo would not find it on the metaclass."""

    def __get__(self, op: object, cls: type | None = None) -> Any:
        if op is not None and not isinstance(op, type):
            raise AttributeError(
                "`apply` uses the defaults of the fields, not those of this instance. Call the instance."
            )
        return self.__func__


def _set_apply(cls: type, function: Any) -> None:
    if tracing.TRACES_METACLASSES:
        type.__setattr__(cls, "_declop_apply", staticmethod(function))
    else:
        type.__setattr__(cls, "apply", _ClassOnly(function))


def install(cls: Any) -> None:
    """Give a class the functions that generate the real ones."""
    # No closure, on whose cells Dynamo would guard; and code of its own, under which Dynamo keeps what it compiles.
    names = {"__builtins__": builtins, "_prepare": _prepare, "_cls": cls}
    apply = tracing.callees_never_captured(types.FunctionType(_first_apply.__code__.replace(), names, "apply"))
    cls.__init__, cls.__call__ = _first_init, _first_call
    _set_apply(cls, apply)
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
    """A class that has been replaced looks up its successor on each call."""
    if cls._declop.is_current:
        return

    def call(op: object, /, *args: object, **kwargs: object) -> Any:
        _follow(cls)
        return cls._declop_call(op, *args, **kwargs)

    cls.__call__ = call
    _set_apply(cls, lambda *args, **kwargs: cls()(*args, **kwargs))


@tracing.run_while_tracing
def _follow(cls: Any) -> None:
    operator: Operator = cls._declop
    successor = registry.current(operator.qualname)
    if operator.retired is not None:
        raise DeclopError(operator.retired)
    if successor is None or successor.signature.schema != operator.signature.schema:
        state = f"now has another schema: {successor.signature.schema}" if successor else "was unregistered"
        raise DeclopError(f"{operator.title} is out of date, since {operator.qualname} {state}.\nUse the new class.")
    if operator.overload is not successor.overload or "_declop_call" not in vars(cls):
        operator.overload = successor.overload
        _generate(cls, operator)


@tracing.run_while_tracing
def _prepare(cls: Any) -> None:
    operator: Operator | None = cls._declop
    if operator is None:
        raise DefinitionError(
            f"{cls.__name__} is abstract: it is only a base for ops.\n"
            "Subclass it, and give the subclass a forward method and every abstract one."
        )
    with registry.lock:
        if "_declop_call" not in vars(cls):
            _generate(cls, operator)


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
    cls._declop_init = staticmethod(init)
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
    cls._declop_ready_apply, cls._declop_call = staticmethod(apply), staticmethod(call)
    cls.__init__ = init
    if operator.is_current:
        cls.__call__ = call
        _set_apply(cls, apply)


def _needs_fields(title: str, required: list[str]) -> NoReturn:
    example = ", ".join(f"{name}=..." for name in required)
    raise ArgumentError(
        f"{title}.apply uses the default of every field, but {' and '.join(required)} has none.\n"
        f"Make an instance, and call that: {title}({example})(...)."
    )
