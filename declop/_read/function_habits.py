"""What to write instead, for the habits that people bring from `torch.autograd.Function`.

Most of these fail anyway, but with an error about something else, such as an annotation that `ctx` lacks.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from .._errors import DefinitionError, place_of, unwrapped, warn
from .._torch import amp
from .code import functions_in
from .inheritance import is_method_name, uses_of

_AUTOCAST = (
    'Remove @custom_fwd and @custom_bwd. For cast_inputs=torch.float32, pass the class keyword autocast="float32"; '
    'for an op that should run in the autocast dtype, autocast="lower".'
)
_SAVING = "Name an argument as a parameter of backward, and it is saved: `def backward(self, grad, x)`"
_ON_CTX = {
    "save_for_backward": _SAVING,
    "saved_tensors": _SAVING,
    "save_for_forward": "Name an argument as a parameter of jvp, and it is saved: `def jvp(self, tangents, x)`",
    "needs_input_grad": "Give backward the parameter `needs`, and ask `needs.x`",
    "mark_dirty": "Annotate the argument Mut[Tensor]",
    "mark_non_differentiable": "Annotate that result NoGrad[Tensor]",
    "set_materialize_grads": "Remove the call",
}


def _parameters(function: Any) -> list[str]:
    code = getattr(unwrapped(function), "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if code else []


@contextlib.contextmanager
def explaining(cls: type) -> Iterator[None]:
    """Put this around the reading of a class. If that fails for one of these habits, the error says so."""
    try:
        yield
    except DefinitionError as error:
        for name in filter(_takes_ctx_in_a_function, dir(cls)):
            is_blamed = str(error).startswith(f"{cls.__name__}.{name} ")
            if is_blamed and (message := _takes_ctx(cls, name, str(error))):
                raise DefinitionError(message) from None
        raise


def _takes_ctx_in_a_function(name: str) -> bool:
    return name in ("forward", "jvp") or (name.startswith("backward") and is_method_name(name))


def _takes_ctx(cls: type, name: str, error: str) -> str | None:
    member = inspect.getattr_static(cls, name, None)
    is_static = isinstance(member, staticmethod)
    function = member.__func__ if isinstance(member, staticmethod) else member
    names = _parameters(function)
    at = 0 if is_static else 1
    if names[at : at + 1] != ["ctx"] or (name == "forward" and "ctx" not in error):  # it may be a real argument
        return None
    rest, change = names[at + 1 :], "Remove @staticmethod, and write" if is_static else "Write"
    where = f"{cls.__name__}.{name} ({place_of(function)}) takes ctx, as in an autograd.Function, but an op has no ctx"
    if name == "forward":
        header = ", ".join(["self", *(f"{each}: Tensor" if each == rest[0] else f"{each}: ..." for each in rest)])
        return f"{where}.\n{change} `def forward({header}) -> Tensor`, with the type of each. {_SAVING}."
    first = "tangents" if name == "jvp" else rest[0] if len(rest) == 1 else "grad"
    arguments = [each for each in _parameters(getattr(cls, "forward", None)) if each not in ("self", "ctx")]
    return (
        f"{where}.\n{change} `def {name}({', '.join(['self', first, *arguments[:1]])})`. After {first}, name the "
        "arguments of forward that it needs, or `result`, and they are saved. Fields are attributes of self."
    )


def warn_of_leftovers(cls: type) -> None:
    """For what passes the class statement, and is then ignored or fails only in a call."""
    for name, member in vars(cls).items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if type(function) is not FunctionType:
            continue
        problem = _leftover(cls, name, function)
        if problem:
            warn(place_of(function), f"{cls.__name__}.{name} {problem}")


def _leftover(cls: type, name: str, function: FunctionType) -> str | None:
    if name == "symbolic" and (_parameters(function)[:1] != ["self"] or _parameters(function)[1:2] == ["g"]):
        return (
            "is ignored: the ONNX exporter reads it only from an autograd.Function.\nRemove it, and export the program "
            "after `run_decompositions(declop.decompositions())`, or give torch.onnx.export a custom_translation_table."
        )
    if amp.decorator_of(function) == "custom_bwd":
        return f"is decorated with @custom_bwd, which needs a ctx, so it will fail.\n{_AUTOCAST}"
    code = function.__code__
    if code.co_argcount and is_method_name(name) and not _ON_CTX.keys().isdisjoint(code.co_names):
        first = code.co_varnames[0]
        for attribute in sorted(uses_of(first, code)[0] & _ON_CTX.keys()):
            if not hasattr(cls, attribute) and not isinstance(vars(cls)[name], staticmethod):
                problem = f"uses {first}.{attribute}, but its first parameter is the op, and no ctx"
                return f"{problem}.\n{_ON_CTX[attribute]}."
    return None


def why_frozen(cls: type, name: str) -> str:
    """The message for an assignment to an attribute of an instance."""
    title = cls.__name__
    if name in amp.SET_BY_CUSTOM_FWD:
        members = ((method, member) for base in cls.__mro__ for method, member in vars(base).items())
        for method, member in members:
            if any(map(amp.decorator_of, functions_in(member))):
                return f"{title}.{method} is decorated with @custom_fwd, but an op has no ctx.\n{_AUTOCAST}"
    if any(field.name == name for field in getattr(cls, "__attrs_attrs__", ())):
        return f"The field {title}.{name} cannot change.\nMake another instance: declop.replace(op, {name}=...)."
    return (
        f"{title} cannot set self.{name}: an op is frozen, and is no ctx, since all its calls share it.\n{_SAVING}. "
        "To keep a value that forward computes, return WithResiduals(result, value), and name `residuals`."
    )
