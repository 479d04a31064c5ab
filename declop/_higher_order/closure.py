"""A function as the argument of an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
from torch import Tensor

from .._lower.signature import Flat
from .._torch import export
from .._types import handles
from .._types.kind import Arity, Column, Columns, Kind

Code: TypeAlias = Callable[["Closure", Sequence[Any], dict[str, Any]], Any]

FUNCTION_SLOTS = 3
"""The slots that the function takes. They come first."""

_in_graphs: list[str] = []


@attrs.frozen(eq=False)
class Closure:
    """What kernels and rules get as `fn`."""

    code: Code
    tensors: Sequence[Tensor] = ()
    numbers: Sequence[Any] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.code(self, args, kwargs)

    def slots(self) -> Flat:
        return [handles._token(self.code), list(self.tensors), list(self.numbers)]


def closure_of(function: Callable[..., Any]) -> Closure:
    """One that lists no tensors, unless the function is a closure already."""
    return function if isinstance(function, Closure) else Closure(lambda _, args, kwargs: function(*args, **kwargs))


def keep_for_graph(flat: Flat) -> Flat:
    """A graph that calls the op holds only the name of the code, and nothing tells when that graph is gone."""
    if export.tracer_mode() is not None:
        _in_graphs.append(flat[0])
    return flat


class FunctionKind(Kind):
    label = "a function"
    gets_gradient_from_backward = False

    def __init__(self, path: str) -> None:
        self.path, self._code = path, handles.OpaqueKind(path, Arity.ONE)
        self.columns = (
            Column("", "str", Arity.ONE),
            Column("_tensors", "Tensor", Arity.MANY, differentiable=True),
            Column("_numbers", "Scalar", Arity.MANY),
        )

    def accepts(self, value: Any, strictly: bool) -> bool:
        return callable(value)

    def put(self, value: Any, columns: Columns, at: int) -> None:
        name, tensors, numbers = closure_of(value).slots() if self.accepts(value, False) else self.refuse(value)
        for column, entries in zip(columns[at:], ([name], tensors, numbers)):
            column += entries

    def take(self, columns: Columns, at: int, gradient: bool) -> Any:
        name, tensors, numbers = (column[::-1] for column in columns[at : at + FUNCTION_SLOTS])
        for column in columns[at : at + FUNCTION_SLOTS]:
            column.clear()
        return tensors if gradient else Closure(self._code.restore(name[0]), tensors, numbers)
