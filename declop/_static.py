"""Types that exist for type checkers: how the signature of `forward` reaches the functions that must share it."""

from __future__ import annotations

from typing import ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_Op_co = TypeVar("_Op_co", covariant=True)
_R_co = TypeVar("_R_co", covariant=True)


class OpWith(Protocol[_Op_co, P, _R_co]):
    """An op, with the parameters and the result of its `forward`.

    Every op copies to its own type, which names that type. The `self` of an inherited `forward` would name the parent.
    """

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> _R_co: ...
    def __copy__(self) -> _Op_co: ...
