"""`register_type`: a user adds a type by saying how to convert it to and from a supported one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._errors import DefinitionError
from .kind import Columns, Kind, a

_T = TypeVar("_T")
_Lowered = TypeVar("_Lowered")


class Conversion(NamedTuple):
    annotation: object
    lower: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


CONVERSIONS: dict[type, Conversion] = {}


def register_type(
    cls: type[_T], as_type: object, *, lower: Callable[[_T], _Lowered], rebuild: Callable[[_Lowered], _T]
) -> None:
    """Let ops that are defined from now on take and return `cls`.

    >>> import declop, torch
    >>> class Angle:
    ...     def __init__(self, radians):
    ...         self.radians = radians
    >>> declop.register_type(Angle, float, lower=lambda angle: angle.radians, rebuild=Angle)
    >>> class Turn(declop.Op):
    ...     def forward(self, x: torch.Tensor, by: Angle) -> torch.Tensor:
    ...         return x + by.radians
    >>> Turn.apply(torch.zeros(2), Angle(0.5))
    tensor([0.5000, 0.5000])

    Args:
        cls: The class to add.
        as_type: Any supported annotation. Gradients of a value of `cls` have this form.
        lower: Turns a value of `cls` into that type.
        rebuild: Turns it back.
    """
    if not isinstance(cls, type) or not callable(lower) or not callable(rebuild):
        given = f"{cls!r}, {lower!r}, {rebuild!r}"
        raise DefinitionError(f"register_type takes a class and two functions, but got {given}.")
    CONVERSIONS[cls] = Conversion(as_type, lower, rebuild)


class Converted(Kind):
    def __init__(self, cls: type, conversion: Conversion, inner: Kind) -> None:
        self.path, self.label = inner.path, a(cls.__name__)
        self.columns, self.count_column, self.members = inner.columns, inner.count_column, (inner,)
        self.cls, self.inner, self.to_inner, self.from_inner = cls, inner, conversion.lower, conversion.rebuild

    def accepts(self, value: Any, strictly: bool) -> bool:
        return isinstance(value, self.cls)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        if not isinstance(value, self.cls):
            self.refuse(value)
        self.inner.put(self.to_inner(value), columns, at)

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        value = self.inner.take(columns, at, gradient)
        return value if gradient else self.from_inner(value)

    def normalise(self, value: Any) -> Any:
        if not isinstance(value, self.cls):
            self.refuse(value)
        return self.from_inner(self.inner.normalise(self.to_inner(value)))
