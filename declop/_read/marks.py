"""The mark that `@declop.kernel` leaves on a method. The class does not exist yet, so it reads the marks later."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import DefinitionError, suggest
from .._torch import keys, library, tracing
from .definition import Declarations, Function

ATTRIBUTE = "_declop_kernel"
_DEFAULTS = {
    "priority": 0,
    "requires": (),
    "dtypes": None,
    "contiguous": False,
    "deterministic": True,
    "numpy": False,
    "backward": False,
}


class KernelMark(NamedTuple):
    target: str | type
    priority: int
    when: Function | None
    declared: Declarations = Declarations()
    backward: bool = False


def marks_of(member: object) -> tuple[KernelMark, ...]:
    """A decorator above the mark passes it on, if it copies the attributes as `functools.wraps` does."""
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not (callable(member) and hasattr(type(member), "__get__")):
        return ()
    marks: tuple[KernelMark, ...] = getattr(member, "__dict__", {}).get(ATTRIBUTE, ())
    return marks


def marked(member: Any, marks: Iterable[KernelMark]) -> Any:
    """A copy of a method, with more marks. The method itself may be another class's."""
    if isinstance(member, staticmethod | classmethod):
        return type(member)(marked(member.__func__, marks))
    if not isinstance(member, types.FunctionType):
        raise DefinitionError(f"declop.kernel takes a function, but got {member!r}. Write a method that calls it.")
    copy = types.FunctionType(member.__code__, member.__globals__, None, member.__defaults__, member.__closure__)
    copy.__kwdefaults__ = member.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(member, name))
    vars(copy).update(vars(member), **{ATTRIBUTE: (*marks_of(member), *marks)})
    return copy


def read_mark(target: object, when: object, given: Mapping[str, object]) -> KernelMark:
    for name in given.keys() - _DEFAULTS.keys():
        known = ["of", "when", *_DEFAULTS]
        raise DefinitionError(f"declop.kernel has no option {name}=. It has: {', '.join(known)}.{suggest(name, known)}")
    options = {**_DEFAULTS, **given}
    priority = options["priority"]
    if not isinstance(priority, int) or isinstance(priority, bool):
        raise DefinitionError(f"declop.kernel: priority= must be an int, but is {priority!r}.")
    if when is not None and not callable(when):
        problem = f"declop.kernel: when= must be a function of the op and its arguments, but is {when!r}"
        raise DefinitionError(f"{problem}.\nFor a condition that is known now, put the kernel under an `if`.")
    mark = KernelMark(read_target(target), priority, when, _declarations(options), _flag(options, "backward"))
    if mark.backward and (mark.target not in keys.BACKENDS or mark.target == "Meta"):
        problem = f"a backward kernel is for a backend, such as 'cuda', but its target is {target!r}"
        raise DefinitionError(f"declop.kernel: {problem}.\nFor every device, write `backward`.")
    if mark.declared.numpy and mark.target != "CPU":
        problem = (
            f"numpy=True is for the target 'cpu', since NumPy reads only dense tensors there, but it is {target!r}"
        )
        remedy = "For another device, write a kernel that copies, such as `return self(x.cpu()).to(x.device)`"
        raise DefinitionError(f"declop.kernel: {problem}.\n{remedy}.")
    return mark


def _flag(options: Mapping[str, object], option: str) -> bool:
    value = options[option]
    if not isinstance(value, bool):
        raise DefinitionError(f"declop.kernel: {option}= must be True or False, but is {value!r}.")
    return value


def _declarations(options: Mapping[str, object]) -> Declarations:
    requires, dtypes = options["requires"], options["dtypes"]
    modules, allowed = _one_or_several(requires), () if dtypes is None else _one_or_several(dtypes)
    if not all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in modules):
        problem = f"requires= takes the names of modules, as `import` does, but is {requires!r}"
        raise DefinitionError(f"declop.kernel: {problem}.\nTo ask for a version, write a `when`.")
    is_inexact = (type(each) is torch.dtype and (each.is_floating_point or each.is_complex) for each in allowed)
    if dtypes is not None and not (allowed and all(is_inexact)):
        problem = f"dtypes= takes one or more floating or complex dtypes, such as torch.float16, but is {dtypes!r}"
        raise DefinitionError(f"declop.kernel: {problem}.\nFor a condition on integer tensors, write a `when`.")
    contiguous, deterministic, numpy = (_flag(options, name) for name in ("contiguous", "deterministic", "numpy"))
    if numpy and "numpy" not in modules:
        modules = "numpy", *modules
    return Declarations(modules, allowed, contiguous, deterministic, numpy)


def _one_or_several(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def read_target(target: object) -> str | type:
    """A dispatch key for a device or a key, and a class for a class."""
    if isinstance(target, type) and issubclass(target, torch.Tensor | tracing.DispatchMode):
        if issubclass(target, torch.Tensor) and not tracing.overrides_dispatch(target):
            problem = f"{target.__name__} has no __torch_dispatch__, so to the dispatcher it is a plain tensor"
            raise DefinitionError(f"declop.kernel: {problem}.\nGive it one, or write a kernel for a device.")
        return target
    if isinstance(target, types.FunctionType):
        raise DefinitionError(f'declop.kernel on {target.__name__} needs a target, as in @declop.kernel("cuda").')
    if isinstance(target, torch.device) and target.index is None:
        target = target.type
    name = target.name if isinstance(target, torch.DispatchKey) else target
    if isinstance(name, str):
        key = keys.method_key(name) or {"meta": "Meta"}.get(name) or name
        if library.is_runtime_key(key):
            return key
    known = [*keys.METHOD_KEYS, *filter(library.is_runtime_key, torch.DispatchKey.__members__)]
    targets = "a type of device, a dispatch key, a Tensor subclass or a TorchDispatchMode class"
    raise DefinitionError(f"declop.kernel: {target!r} is not {targets}.{suggest(str(name), known)}")
