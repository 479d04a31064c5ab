"""Inspecting the bytecode of functions. The source is never read, since a notebook or a frozen program may lack it."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from .._errors import unwrapped
from .._types.lazy_annotations import annotations_of
from .definition import Function

_LOADS_CONSTANT = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")


def functions_in(member: Any) -> Iterator[types.FunctionType]:
    """The Python functions behind a class attribute, through decorators and descriptors."""
    seen = set()
    pending = [member]
    while pending:
        member = pending.pop()
        if id(member) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, types.FunctionType):
            yield member
            pending += [value for value in closure_of(member) if isinstance(value, types.FunctionType)]
        if isinstance(member, property):
            pending.append(member.fget)
        elif isinstance(member, functools.partial | functools.partialmethod | functools.cached_property):
            pending.append(member.func)
        elif isinstance(member, staticmethod | classmethod | types.MethodType):
            pending.append(member.__func__)
        elif callable(member) and "__wrapped__" in getattr(member, "__dict__", ()):
            pending.append(member.__wrapped__)


def closure_of(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def names_in(code: types.CodeType) -> set[str]:
    """The attributes and globals that code mentions. Strings count, since `getattr` takes them."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


def may_read(function: Function, parameter: str) -> bool:
    """False only if the function has a parameter of that name, and its code never mentions it."""
    if not isinstance(function, types.FunctionType) or parameter not in function.__code__.co_varnames:
        return True
    values = (instruction.argval for instruction in dis.get_instructions(function))
    mentioned = [name for value in values for name in (value if isinstance(value, tuple) else [value])]
    return parameter in mentioned or parameter in function.__code__.co_cellvars or "locals" in mentioned


def _header(function: Any) -> tuple[object, ...] | None:
    if type(function) is not types.FunctionType or {"__wrapped__", "__signature__"} & vars(function).keys():
        return None
    code = function.__code__
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars.bit_count()]
    return names, code.co_argcount, code.co_posonlyargcount, stars


def repeats_header(function: Any, model: Any) -> bool:
    """Whether a function plainly has the parameters of another, with no default and no annotation of its own."""
    header = _header(function)
    if header is None or header != _header(model) or function.__defaults__ or function.__kwdefaults__:
        return False
    theirs = annotations_of(model)
    return all(theirs.get(name) == own for name, own in annotations_of(function).items() if name != "return")


def may_return(function: Function) -> bool:
    """False if every path through the function raises."""
    code = getattr(unwrapped(function), "__code__", None)
    return code is None or any(instruction.opname.startswith("RETURN") for instruction in dis.get_instructions(code))


def only_raises(function: Function) -> bool:
    """Whether the body is `raise NotImplementedError`."""
    code = getattr(unwrapped(function), "__code__", None)
    return code is not None and code.co_names[:1] == ("NotImplementedError",) and not may_return(function)


def may_fall_off_its_end(function: Function) -> bool:
    """Whether some path ends without a `return`. That of None which Python then adds has no line of its own."""
    code = getattr(unwrapped(function), "__code__", None)
    if code is None or code.co_name == "<lambda>":
        return False
    starts = dict(dis.findlinestarts(code))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return any(
        step.argval is None and step.offset not in starts and before.opname.startswith(("POP_", "STORE_"))
        for before, step, after in zip(steps, steps[1:], [*steps[2:], steps[0]])
        if step.opname == "RETURN_CONST" or (step.opname in _LOADS_CONSTANT and after.opname == "RETURN_VALUE")
    )


def has_while_loop(code: types.CodeType) -> bool:
    """Whether the code jumps back to anything but the head of a `for` loop."""
    steps = {step.offset: step for step in dis.get_instructions(code)}
    jumps = (step for step in steps.values() if step.opcode in (*dis.hasjrel, *dis.hasjabs))
    targets = (steps[step.argval] for step in jumps if step.argval <= step.offset)
    return any(target.opname not in ("FOR_ITER", "EXTENDED_ARG") for target in targets)


def is_empty(function: Function) -> bool:
    """Whether the body is `...`, `pass` or a docstring."""
    code = getattr(unwrapped(function), "__code__", None)
    if code is None or len(code.co_code) > 8:
        return False
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP")]
    return steps[0].opname in (*_LOADS_CONSTANT, "RETURN_CONST") and steps[0].argval is None
