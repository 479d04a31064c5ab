"""What authors write in annotations, and the small values that rules receive and return."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated, Generic, NoReturn, TypeAlias, TypeVar, final

import torch

_T = TypeVar("_T")
_Result_co = TypeVar("_Result_co", covariant=True)
_Residuals_co = TypeVar("_Residuals_co", covariant=True)


class Mark(enum.Enum):
    MUT = "Mut"
    NO_GRAD = "NoGrad"
    OPAQUE = "Opaque"
    SCRATCH = "Scratch"
    VIEW = "View"

    def __repr__(self) -> str:
        return self.value


Mut: TypeAlias = Annotated[_T, Mark.MUT]
"""The tensors in this value are written in place."""

NoGrad: TypeAlias = Annotated[_T, Mark.NO_GRAD]
"""The tensors in this value are not differentiable."""

Opaque: TypeAlias = Annotated[_T, Mark.OPAQUE]
"""Any object. An argument is passed by identity; a residual is kept for `backward`, and freed with the graph."""

Scratch: TypeAlias = Annotated[_T, Mark.SCRATCH]
"""The tensors in this argument are workspaces, whose contents mean nothing before or after the call."""

View: TypeAlias = Annotated[_T, Mark.VIEW]
"""The tensors in this result are arguments, or views of them, and are returned without a copy."""


@final
class WithResiduals(Generic[_Result_co, _Residuals_co]):
    """A kernel's result, and beside it what `backward` needs. Callers get only the result."""

    __module__ = "declop"
    __match_args__ = ("result", "residuals")

    if TYPE_CHECKING:  # read-only to type checkers, as covariance requires

        def __init__(self, result: _Result_co, residuals: _Residuals_co) -> None: ...
        @property
        def result(self) -> _Result_co: ...
        @property
        def residuals(self) -> _Residuals_co: ...

    else:
        __slots__ = ("residuals", "result")

        def __init__(self, result, residuals):
            self.result = result
            self.residuals = residuals

    def __repr__(self) -> str:
        return f"WithResiduals({self.result!r}, {self.residuals!r})"


class ByArgument(Generic[_T]):
    """One value for each argument of `forward`, as attributes."""

    def __init__(self, /, **values: _T) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> _T:
        raise AttributeError(f"{type(self).__name__} has no {name!r}. The arguments are: {', '.join(self.__dict__)}.")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is read-only.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__dict__.items())})"


class Needs(ByArgument[bool]):
    """`needs.x` is true where the argument `x` needs a gradient.

    A bare `Needs()` says that of every argument, so that `forward`, called as plain code, skips nothing.
    """

    __module__ = "declop"

    def __getattr__(self, name: str) -> bool:
        return True if not self.__dict__ and not name.startswith("__") else super().__getattr__(name)


class Dims(ByArgument[bool]):
    """`dims.x` is true where the argument `x` is batched. A structure is batched as a whole."""

    __module__ = "declop"


class Shapes(ByArgument[torch.Size]):
    """`shapes.x` is the shape of the argument `x`, which need not be saved for that.

    `backward`, its kernels, `save` and `jvp` get one by naming a parameter `shapes`. A list or another structure has a
    shape in place of each tensor, and an optional tensor that was left out has None.

    Args:
        **values: the shape of each argument that holds tensors.

    >>> import torch
    >>> from declop import Op, Shapes
    >>> class Total(Op, namespace="shapes_example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x.sum()
    ...     def backward(self, grad: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    ...         return grad.expand(shapes.x)
    >>> torch.func.grad(Total.apply)(torch.zeros(3))
    tensor([1., 1., 1.])
    """

    __module__ = "declop"


class Tangents(ByArgument[torch.Tensor]):
    """`tangents.x` is the tangent of the argument `x`, in its shape; zeros where it has none."""

    __module__ = "declop"
