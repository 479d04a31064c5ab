"""`from_function`, which puts the class together, and the base of such classes."""

from __future__ import annotations

import re
import sys
import typing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypedDict

import attrs
import torch
from typing_extensions import Unpack, dataclass_transform

from .._errors import ArgumentError, ContractError, DefinitionError, Place
from .._meta import OpMeta, R, R_co
from .._op import Op
from .._read.body import Statement
from . import parameters, probing
from .adapter import Adapter
from .context import map_tensors
from .methods import MethodWriter, stands_for
from .running import ForwardRun, FunctionInfo


# Not every type checker lets a metaclass inherit this.
@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class _FunctionOpMeta(OpMeta):
    def _declop_register(cls, statement: Statement) -> None:
        """Errors quote the line that called `from_function`."""
        super()._declop_register(attrs.evolve(statement, place=vars(cls).get("_declop_place", statement.place)))


class FunctionOp(Op, Generic[R_co], metaclass=_FunctionOpMeta, abstract=True):
    """The base of the classes that `from_function` makes."""

    _declop_writer: ClassVar[MethodWriter]

    if TYPE_CHECKING:

        def forward(self, *args: object, **kwargs: object) -> R_co: ...

    @classmethod
    def as_kernel(cls, forward: Callable[..., R], /) -> Callable[..., R]:
        """For `declop.kernel(..., of=cls)`: a function that takes and does what the Function's `forward` does."""
        return _named_after(forward, cls._declop_writer.forward("kernel", forward))

    @classmethod
    def as_backward_kernel(cls, backward: Callable[..., R], /) -> Callable[..., R]:
        """For `declop.kernel(..., of=cls, backward=True)`: the same for `backward`."""
        return _named_after(backward, cls._declop_writer.backward("backward_kernel", backward))


def _named_after(model: Callable[..., R], function: Callable[..., Any]) -> Callable[..., R]:
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(function, name, getattr(model, name))
    stands_for(function, model)
    return function


class _FunctionClass(Protocol[R_co]):
    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> R_co: ...
    @staticmethod
    def setup_context(*args: Any, **kwargs: Any) -> object: ...


class _ClassKeywords(TypedDict, total=False):
    namespace: str
    name: str
    overload: str
    random: bool
    effects: bool
    surrogate: bool
    tags: Iterable[torch.Tag] | torch.Tag


def from_function(
    function: type[_FunctionClass[R]], /, *examples: object, **keywords: Unpack[_ClassKeywords]
) -> type[FunctionOp[R]]:
    """An op class that runs an unchanged `torch.autograd.Function`. Its `apply` takes what the Function's does.

    Example::

        >>> import declop, torch
        >>> class CubeFunction(torch.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x**3
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         return 3 * ctx.saved_tensors[0] ** 2 * grad
        >>> Cube = declop.from_function(CubeFunction, torch.ones(2), namespace="from_function_example")
        >>> torch.vmap(torch.func.grad(Cube.apply))(torch.tensor([1.0, 2.0])).tolist()
        [3.0, 12.0]

    Args:
        function: A subclass of `torch.autograd.Function`, with or without `setup_context`.
        *examples: The arguments of one call. The Function runs on copies of them, which shows what it writes, saves
            and returns. They give the types that are not annotated, and are the sample for `declop.testing.check`.
            A fully annotated Function needs none, unless it writes or marks a result.
        **keywords: The class keywords `namespace`, `name`, `overload`, `random`, `effects`, `surrogate` and `tags`.
            The default name is the Function's in snake case, without "Function" at its end.
    """
    info = _read(function, keywords)
    run: ForwardRun | None = None
    behaviour = probing.Behaviour()
    if examples:
        examples = tuple(map_tensors(lambda t: t.detach().clone(), x) for x in parameters.with_defaults(info, examples))
        behaviour, run = probing.probe(info, examples)
    behaviour = probing.with_decision(info, behaviour, keywords.get("effects"))
    own = parameters.read_parameters(info, examples, behaviour)
    result = parameters.read_result(info, run, behaviour, any(parameter.is_variadic for parameter in own))
    adapter = Adapter(info, own, behaviour, examples, keywords.get("effects"), typing.get_origin(result) is tuple)
    if run is not None:
        try:
            adapter.check_declared(run)
            adapter.pack(run, run.ctx.needs_input_grad)
        except ContractError as error:
            raise DefinitionError(f"from_function: {error}") from None
    writer, caller = MethodWriter(adapter, result), sys._getframe(1)
    body = writer.body() | {
        "__module__": caller.f_globals.get("__name__", "builtins"),
        # An op is redefined only by a class of the same qualified name, so two Functions never replace each other.
        "__qualname__": f"from_function({info.cls.__module__}.{info.cls.__qualname__})",
        "__doc__": info.cls.__doc__,
        "_declop_writer": writer,
        "_declop_place": Place(caller.f_code.co_filename, caller.f_lineno),
    }
    title = re.sub(r"^_+|(?<=.)Function$", "", info.title)
    options: dict[str, Any] = {"random": behaviour.is_random, **keywords}
    return typing.cast("type[FunctionOp[R]]", _FunctionOpMeta(title, (FunctionOp,), body, **options))


def _read(function: object, keywords: Iterable[str]) -> FunctionInfo:
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise ArgumentError(f"from_function takes a subclass of torch.autograd.Function, but got {function!r}.")
    known = _ClassKeywords.__annotations__
    for key in keywords:
        if key not in known:
            raise ArgumentError(
                f"from_function has no keyword {key}. It has: {', '.join(known)}.\nPass example arguments by position."
            )
    info = FunctionInfo(function)
    if not info.defines("forward") or info.defines("apply"):
        problem = "has an `apply` of its own, which the op would bypass" if info.defines("apply") else "has no forward"
        raise DefinitionError(
            f"from_function: {info.title} {problem}.\nPass a Function whose forward does all the work."
        )
    return info
