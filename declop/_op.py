"""The base class of ops."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

import attrs
import torch
from typing_extensions import Self

from ._errors import ArgumentError, DeclopError
from ._markers import WithResiduals
from ._meta import HasForward, OpMeta, P, R
from ._register import registry
from ._rules.operator import Operator


class Op(metaclass=OpMeta):
    """An operator, declared as a class.

    Annotated attributes are the fields of an instance. `forward` gives the signature and the meaning; methods named
    after devices are kernels; `fake`, `backward`, `jvp`, `vmap` and the other rules are derived where not written.
    """

    __module__ = "declop"

    if TYPE_CHECKING:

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
            tags: Iterable[torch.Tag] | torch.Tag = ...,
        ) -> None: ...

        @overload
        def __call__(self: HasForward[P, WithResiduals[R, object]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self: HasForward[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def __hash__(self) -> int:
        # Dynamo hashes an instance that is built in compiled code before it has its fields.
        values = (getattr(self, field.name, None) for field in attrs.fields(type(self)) if field.eq is True)
        return hash((type(self), *map(_hashable, values)))

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        fields = {field.name: getattr(self, field.name) for field in attrs.fields(cls)}
        owner: object = sys.modules.get(cls.__module__)
        for part in cls.__qualname__.split("."):
            owner = getattr(owner, part, None)
        # Pickle finds a class by its module and name. Where that would fail, the op's own name serves.
        return restore, (cls if owner is cls else operator_of(cls).qualname, fields)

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


def restore(source: type[Op] | str, fields: dict[str, object]) -> Op:
    """Make an instance from a pickle. A field that the class has gained since then gets its default."""
    found = registry.current(source) if isinstance(source, str) else operator_of(source)
    if found is None:
        raise DeclopError(f"A pickle holds the op {source}, which is not defined. Run its class statement first.")
    op: Op = object.__new__(found.cls)
    known = attrs.fields_dict(found.cls)
    for name in fields.keys() - known.keys():
        raise DeclopError(f"A pickle holds {found.title} with the field {name}, which the class no longer has.")
    for field in known.values():
        value = fields.get(field.name, field.default)
        if value is attrs.NOTHING:
            raise DeclopError(f"A pickle holds {found.title} without the field {field.name}. Give it a default.")
        if field.name not in fields:
            if isinstance(value, attrs.Factory):  # type: ignore[arg-type]
                value = value.factory(op) if value.takes_self else value.factory()
            value = field.converter(value) if callable(field.converter) else value
        vars(op)[field.name] = value
    return found.with_fields(vars(op))  # type: ignore[no-any-return]


def operator_of(op: object) -> Operator:
    """The registered op behind a class or an instance."""
    cls = op if isinstance(op, type) else type(op)
    if not isinstance(cls, OpMeta):
        raise ArgumentError(f"Expected a subclass of declop.Op, or an instance of one, but got {op!r}.")
    if cls._declop is None:
        raise ArgumentError(f"{cls.__name__} is abstract, so it is no op. Pass a subclass that has a forward method.")
    return cls._declop
