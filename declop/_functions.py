"""The free functions that work on ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ._errors import DeclopError, suggest
from ._op import Op, operator_of
from ._read import marks
from ._read.methods import Template
from ._register import registry
from ._rules.forcing import Forcing, check_name, outside_graphs
from ._torch import library

_Op = TypeVar("_Op", bound=Op)
_Function = TypeVar("_Function", bound=Callable[..., object])


class UnknownOpError(DeclopError, LookupError):
    """No op has that name."""


@attrs.frozen
class Info:
    """What `info` tells about an op."""

    qualname: str
    schema: str
    overload: library.Overload
    kernels: tuple[str, ...]
    """The names that `use` takes."""


def info(op: Op | type[Op]) -> Info:
    operator = operator_of(op)
    if operator.retired:
        raise DeclopError(operator.retired)
    names = [kernel.method.name for kernel in operator.kernels] + ["forward"] * operator.definition.has_body
    return Info(operator.qualname, operator.signature.schema, operator.overload, tuple(dict.fromkeys(names)))


def lookup(qualname: str) -> type[Op]:
    """The class of the op `namespace::name[.overload]`."""
    operator = registry.current(qualname.removesuffix(".default"))
    if operator is None or not issubclass(operator.cls, Op):
        known = [operator.qualname for operator in registry.operators()]
        raise UnknownOpError(
            f"No class defines the op {qualname!r}. Import its module first.{suggest(qualname, known)}"
        )
    return operator.cls


def unregister(op: Op | type[Op]) -> None:
    """Take an op out of the dispatcher."""
    registry.unregister(operator_of(op))


def replace(op: _Op, /, **fields: object) -> _Op:
    """An instance like this one, but for the given fields."""
    return attrs.evolve(op, **fields)  # type: ignore[misc]


def use(op: Op | type[Op], name: str) -> contextlib.AbstractContextManager[None]:
    """Force the kernel with this name, on this thread, for the length of a `with` block."""
    outside_graphs()
    operator = operator_of(op)
    check_name(operator, name)
    if not operator.was_forced:
        operator.was_forced = True
        operator.changed()
    return Forcing(operator.qualname, name)


def kernel(
    target: object, *, of: type[Op] | None = None, priority: int = 0, when: Callable[..., Any] | None = None
) -> Callable[[_Function], _Function]:
    """Make a method a kernel for a device, a dispatch key, a Tensor subclass or a dispatch mode."""
    mark = marks.KernelMark(marks.read_target(target), priority, when)

    def decorate(function: _Function) -> _Function:
        if of is None:
            setattr(function, marks.ATTRIBUTE, (*marks.marks_of(function), mark))
            return function
        operator = operator_of(of)
        template = Template(operator.title, operator.definition.forward, operator.definition.parameters)
        registry.set_kernels(operator, (*operator.kernels, template.kernel(function.__name__, function, mark)))
        return function

    return decorate
