"""Classes that stand for ops defined elsewhere. They only pass calls on: nothing is registered for them."""

from __future__ import annotations

import abc
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs
import torch
from typing_extensions import dataclass_transform

from .._codegen.install import set_apply
from .._dispatch import registry
from .._errors import ArgumentError, DeclopError, DefinitionError, suggest
from .._meta import OpMeta
from .._op import Op
from .._read.statement import Locals, statement_frame
from .._tools import callers
from .._torch import catalogue, library
from . import names


class Target(NamedTuple):
    """What an imported class stands for. It holds names only, so it follows an op that is defined again."""

    namespace: str
    name: str
    overload: str | None = None
    """None for all of them, among which the arguments of a call choose."""

    @property
    def qualname(self) -> str:
        suffix = "" if self.overload in (None, "default") else f".{self.overload}"
        return f"{self.namespace}::{self.name}{suffix}"

    def schemas(self) -> dict[str, Any]:
        return catalogue.schemas(self.namespace, self.name, self.overload)

    def overloads(self) -> list[library.Overload]:
        return [self._find(overload) for overload in self.schemas()]

    def main(self) -> library.Overload:
        return self._find(self.overload or catalogue.main_overload(self.namespace, self.name))

    def resolve(self, args: Sequence[object], kwargs: Mapping[str, object]) -> library.Overload:
        """The overload that a call would run."""
        if self.overload is not None or len(self.schemas()) < 2:
            return self.main()
        try:
            return self._find(catalogue.resolve(self.namespace, self.name, args, kwargs))
        except RuntimeError:
            schemas = "".join(f"\n  {schema}" for schema in self.schemas().values())
            raise ArgumentError(f"No overload of {self.qualname} takes these arguments. It has:{schemas}") from None

    def _find(self, overload: str) -> library.Overload:
        if overload not in self.schemas():
            raise DeclopError(f"{self.qualname} is no longer defined.")
        return library.find(f"{self.namespace}::{self.name}.{overload}")


def target_of(op: object) -> Target | None:
    """What a class or an instance stands for, if it is an imported one."""
    target: Target | None = vars(op if isinstance(op, type) else type(op)).get("_declop_target")
    return target


# Not every checker lets a metaclass inherit this.
@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class ImportedMeta(OpMeta):
    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], /, **keywords: Any) -> OpMeta:
        """A class statement that subclasses an imported class. It defines an op like any other."""
        order = [owner for base in bases for owner in base.__mro__ if "forward" in vars(owner)]
        target = target_of(order[0]) if order and "forward" not in body else None
        if target is not None and not keywords.get("abstract") and not callers.is_cloudpickle(statement_frame()):
            problem = f"{name} subclasses the imported {target.qualname}, and has no forward to give it a signature"
            remedy = "Write a forward with annotations; it may call super().forward(...)"
            otherwise = f"To add to {target.qualname} itself, subclass declop.Op with existing= instead"
            raise DefinitionError(f"{problem}.\n{remedy}. {otherwise}.")
        return super().__new__(mcs, name, bases, body, **keywords)

    if not TYPE_CHECKING:

        def __getattr__(cls, name):
            """An overload that was defined after the class was made."""
            target, message = target_of(cls), f"type object {cls.__name__!r} has no attribute {name!r}"
            if target is None or target.overload is not None or name.startswith(("__", "_declop")):
                raise AttributeError(message)
            overloads = _update(cls, target)
            if name in overloads:
                return vars(cls)[name]
            raise AttributeError(f"{message}.{suggest(name, overloads)} Its overloads are: {', '.join(overloads)}.")


class ImportedOp(Op, metaclass=ImportedMeta, abstract=True):
    """The base of the classes in `declop.ops` that stand for ops which declop did not define.

    >>> import declop, torch
    >>> from declop.ops.aten import Neg
    >>> issubclass(Neg, declop.ops.ImportedOp), Neg.apply(torch.ones(2))
    (True, tensor([-1., -1.]))
    """

    __module__ = "declop.ops"
    _declop_target: ClassVar[Target]


_classes: dict[Target, type[Op]] = {}


def own_class(target: Target) -> type[Op] | None:
    """The class that defined this overload. One that only attached itself with `existing=` does not count."""
    operator = registry.current(target.qualname)
    if operator is None or operator.definition.identity.existing or not issubclass(operator.cls, Op):
        return None
    return operator.cls


def class_of(target: Target) -> type[Op]:
    """The class of an op that exists."""
    if own := own_class(target):
        return own
    with registry.lock:
        if target not in _classes:
            _classes[target] = _make(target)
        _update(_classes[target], target)
        return _classes[target]


def class_for(qualname: str) -> type[Op] | None:
    """The class of `namespace::name[.overload]`, if there is such an op."""
    namespace, _, rest = qualname.partition("::")
    name, dot, overload = rest.partition(".")
    target = Target(namespace, name, overload if dot else None)
    return class_of(target) if target.schemas() else None


def _update(cls: Any, target: Target) -> list[str]:
    """Gives the attributes of the overloads. They are stored, since Dynamo does not always ask a metaclass."""
    schemas = target.schemas()
    text = "\n".join([f"The operator {target.qualname}.", "", *map(str, schemas.values())])
    if cls.__doc__ != text:
        cls.__doc__ = cls.apply.__doc__ = cls.forward.__doc__ = text
    if target.overload is not None:
        return []
    found = {names.attribute_name(overload): target._replace(overload=overload) for overload in schemas}
    for attribute, overload in found.items():
        if vars(cls).get(attribute) is not (current := class_of(overload)):
            setattr(cls, attribute, current)
    return list(found)


def _title(target: Target) -> str:
    title = names.camel_case(target.name)
    if names.plain_op(title) != target.name:
        title = names.class_names({target.name, *catalogue.names(target.namespace, like=title)})[target.name]
    return title if target.overload is None else f"{title}.{names.attribute_name(target.overload)}"


def _make(target: Target) -> type[Op]:
    title, module = _title(target), f"declop.ops.{target.namespace}"
    apply, call = (_own_code(function, title, module) for function in _callers(target))
    body = {
        "__module__": module,
        "__qualname__": title,
        "__init__": _no_fields,
        "__call__": call,
        "forward": call,
        "_declop": None,
        "_declop_keywords": {},
        "_declop_locals": Locals(None, title),
        "_declop_target": target,
    }
    # Skip OpMeta.__new__, which would define a new op.
    cls: Any = abc.ABCMeta.__new__(ImportedMeta, title.rpartition(".")[2], (ImportedOp,), body)
    set_apply(cls, apply)
    return cls  # type: ignore[no-any-return]


def _no_fields(op: object, /, *args: object, **kwargs: object) -> None:
    if args or kwargs:
        title = type(op).__qualname__
        raise ArgumentError(f"{title} has no fields. Pass every argument in the call: {title}.apply(...).")


def _callers(target: Target) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """They look the op up on each call, because an overload that outlives its library points at freed memory."""
    namespace, name, overload = target

    def apply(*args: object, **kwargs: object) -> Any:
        packet = getattr(getattr(torch.ops, namespace), name)
        return (packet if overload is None else getattr(packet, overload))(*args, **kwargs)

    def __call__(op: object, /, *args: object, **kwargs: object) -> Any:
        packet = getattr(getattr(torch.ops, namespace), name)
        return (packet if overload is None else getattr(packet, overload))(*args, **kwargs)

    return apply, __call__


def _own_code(function: Any, title: str, module: str) -> types.FunctionType:
    """A copy with its own code object, since Dynamo keeps its cache and counts recompilations for each of those."""
    code = function.__code__.replace(co_name=f"{title}.{function.__name__}")
    made = types.FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)
    made.__qualname__, made.__module__ = code.co_name, module
    return made
