"""The base class of ops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, overload

import attrs
import torch
from typing_extensions import Self

from ._codegen.install import ClassOnly
from ._dispatch.operator import Operator
from ._errors import ArgumentError
from ._markers import WithResiduals
from ._meta import HasForward, OpMeta, P, R


class Op(metaclass=OpMeta):
    """An operator, declared as a class.

    >>> import declop, torch
    >>> class Scale(declop.Op):
    ...     by: float = 2.0
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * self.by
    ...     def backward(self, grad):
    ...         return grad * self.by
    >>> Scale.apply(torch.ones(2))
    tensor([2., 2.])
    >>> torch.func.grad(Scale(by=3))(torch.tensor(1.0))
    tensor(3.)

    Annotated attributes are the fields of an instance. `forward` gives the signature and the meaning; methods named
    after devices are kernels; `fake`, `backward`, `jvp`, `vmap` and the other rules are derived where not written.

    The arguments below are class keywords, as in `class Dropout(Op, random=True)`.

    Args:
        namespace: That of the op in `torch.ops`. By default it is the name of the top-level package.
        name: That of the op in its namespace. By default it is the name of the class in snake case.
        overload: The name of the overload, if it is not the default one.
        abstract: The class is only a base, and registers no op.
        schema: A schema to use in place of the inferred one. It is bound to the arguments and fields by name.
        existing: The qualified name of an op that is already defined, to which the class adds kernels and rules.
        override: With `existing`, methods may replace the kernels and rules that the op has.
        mutates: "unknown" if any tensor argument may be written. Otherwise, annotate the written ones with `Mut`.
        autocast: What arguments are cast to under autocast: "lower", "float32", "promote" or a dtype.
        random: It draws from torch's generator.
        effects: It does something beyond its arguments and its result, so no call may be dropped or repeated.
        surrogate: `backward` is on purpose not the derivative of `forward`.
        inline: `torch.compile` may trace into `forward` and fuse it, where no other kernel would run.
        recompute: If False, an op with no written derivative runs `forward` once, under autograd.
        gufunc: A signature such as "(n,n),(n)->(n)", which says that the kernels broadcast over leading dimensions.
        linear: The argument in which the op is linear, so that its derivatives need only the op and `backward`.
        tags: Further `torch.Tag`s.
    """

    __module__ = "declop"

    if TYPE_CHECKING:
        __attrs_attrs__: ClassVar[tuple[attrs.Attribute[object], ...]]  # lets `attrs.fields` take an op

        def __init_subclass__(
            cls,
            *,
            namespace: str = ...,
            name: str = ...,
            overload: str = ...,
            abstract: bool = ...,
            schema: str = ...,
            existing: str = ...,
            override: bool = ...,
            mutates: Literal["unknown"] | None = ...,
            autocast: Literal["lower", "float32", "promote"] | torch.dtype | None = ...,
            random: bool = ...,
            effects: bool = ...,
            surrogate: bool = ...,
            inline: bool = ...,
            recompute: bool = ...,
            gufunc: str | None = ...,
            linear: str | None = ...,
            tags: Iterable[torch.Tag] | torch.Tag = ...,
        ) -> None: ...

        @overload
        def __call__(self: HasForward[P, WithResiduals[R, object]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self: HasForward[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # The metaclass has the real one. This tells `dir`, `help` and Sphinx that a static method has this name.
        apply = ClassOnly(lambda: None)

    def __hash__(self) -> int:
        # Dynamo hashes an instance that is built in compiled code before it has its fields.
        # A field that compares through a key function may be equal where its values differ.
        fields: Any = attrs.fields(type(self))
        values = (getattr(self, field.name, None) for field in fields if field.eq and field.eq_key is None)
        return hash((type(self), *map(_hashable, values)))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """Fields never change, and an Opaque one must keep its identity."""
        return self


def _hashable(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    try:
        return hash(value)
    except TypeError:
        return None


def operator_of(op: object) -> Operator:
    """The registered op behind a class or an instance."""
    cls = op if isinstance(op, type) else type(op)
    if not isinstance(cls, OpMeta):
        problem = f"Expected a subclass of declop.Op, or an instance of one, but got {op!r}."
        if issubclass(cls, torch.autograd.Function):
            problem += f"\nPort it, or make an op of it with declop.from_function({cls.__name__}, *examples)."
        elif getattr(op, "__name__", None) == "apply":
            problem += "\nPass the class itself, without .apply."
        raise ArgumentError(problem)
    target = vars(cls).get("_declop_target")
    if target is not None:
        raise ArgumentError(
            f"{cls.__qualname__} only stands for {target.qualname}, which declop did not define.\n"
            f"To give that op kernels or rules, or to check it, write a class with existing={target.qualname!r}."
        )
    if cls._declop is None:
        raise ArgumentError(f"{cls.__name__} is abstract, so it is no op. Pass a subclass that has a forward method.")
    return cls._declop
