"""What authors write in annotations, and the small values that rules receive and return."""

from __future__ import annotations

import enum
import inspect
from typing import TYPE_CHECKING, Annotated, Generic, NoReturn, TypeAlias, TypeVar, final

import torch

from ._errors import DefinitionError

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


def _document(alias: object, text: str) -> None:
    alias.__doc__ = inspect.cleandoc(text)


# Editors show the short docstrings above. An alias does not keep those at run time, so `help` shows these.
_document(
    Mut,
    """Marks an argument whose tensors are written in place.

    >>> import declop, torch
    >>> class Increment(declop.Op):
    ...     def forward(self, x: declop.Mut[torch.Tensor]) -> None:
    ...         x += 1
    >>> x = torch.zeros(2)
    >>> Increment.apply(x)
    >>> x
    tensor([1., 1.])

    In a result, it stands for the next `Mut` argument itself. A parameter of `backward` with it may be overwritten.
    To a type checker, `Mut[T]` is `T`.
    """,
)
_document(
    NoGrad,
    """Marks an argument or a result whose tensors are not differentiable.

    >>> import declop, torch
    >>> class Masked(declop.Op):
    ...     def forward(self, x: torch.Tensor, mask: declop.NoGrad[torch.Tensor]) -> torch.Tensor:
    ...         return x * mask
    ...     def backward(self, grad, mask):
    ...         return grad * mask
    >>> Masked.apply(torch.ones(2), torch.ones(2, requires_grad=True)).requires_grad
    False

    `backward` returns no gradient for such an argument.
    To a type checker, `NoGrad[T]` is `T`.
    """,
)
_document(
    Opaque,
    """Marks a value that may be any Python object.

    >>> import declop, torch
    >>> class Table:
    ...     factor = 3
    >>> class Scale(declop.Op):
    ...     def forward(self, x: torch.Tensor, table: declop.Opaque[Table]) -> torch.Tensor:
    ...         return x * table.factor
    >>> Scale.apply(torch.ones(2), Table())
    tensor([3., 3.])

    An argument is passed by identity. A residual is kept for `backward`, and freed with the graph.
    To a type checker, `Opaque[T]` is `T`.
    """,
)
_document(
    Scratch,
    """Marks an argument whose tensors are workspaces.

    >>> import declop, torch
    >>> class Norm(declop.Op):
    ...     def forward(self, x: torch.Tensor, work: declop.Scratch[torch.Tensor]) -> torch.Tensor:
    ...         return work.copy_(x).square_().sum().sqrt()
    >>> Norm.apply(torch.tensor([3.0, 4.0]), torch.empty(2))
    tensor(5.)

    Their contents mean nothing before or after the call, so autograd neither saves nor tracks them.
    To a type checker, `Scratch[T]` is `T`.
    """,
)
_document(
    View,
    """Marks a result whose tensors are arguments, or views of them.

    >>> import declop, torch
    >>> class First(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> declop.View[torch.Tensor]:
    ...         return x[0]
    >>> x = torch.ones(2, 3)
    >>> First.apply(x).data_ptr() == x.data_ptr()
    True

    Without the mark, such a result is copied.
    To a type checker, `View[T]` is `T`.
    """,
)


@final
class WithResiduals(Generic[_Result_co, _Residuals_co]):
    """A kernel's result, and beside it what `backward` needs. Callers get only the result.

    >>> import declop, torch
    >>> class Sine(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> declop.WithResiduals[torch.Tensor, torch.Tensor]:
    ...         return declop.WithResiduals(x.sin(), x.cos())
    ...     def backward(self, grad, residuals):
    ...         return grad * residuals
    >>> torch.func.grad_and_value(Sine.apply)(torch.tensor(0.0))
    (tensor(1.), tensor(0.))

    Args:
        result: What the call returns.
        residuals: What `backward` gets by naming a parameter `residuals`. Put several values in a tuple.
    """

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

        def __class_getitem__(cls, types):
            if isinstance(types, tuple) and len(types) > 2:
                raise DefinitionError(
                    f"WithResiduals takes two types, the result's and the residuals', but got {len(types)}.\n"
                    "Put several in a tuple: annotate WithResiduals[Tensor, tuple[Tensor, Tensor]], and return "
                    "WithResiduals(y, (mean, scale))."
                )
            return super().__class_getitem__(types)

    def __repr__(self) -> str:
        return f"WithResiduals({self.result!r}, {self.residuals!r})"


class ByArgument(Generic[_T]):
    """One value for each argument of `forward`, as attributes."""

    def __init__(self, /, **values: _T) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> _T:
        raise AttributeError(f"{type(self).__name__} has no {name!r}. The arguments are: {', '.join(self.__dict__)}.")

    if not TYPE_CHECKING:  # so that type checkers refuse an index too

        def __getitem__(self, index):
            title, first = type(self).__name__, next(iter(self.__dict__), "x")
            raise TypeError(f"{title} is no tuple or dict. Write an argument's name, as in {title.lower()}.{first}.")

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

    >>> import declop, torch
    >>> class Product(declop.Op):
    ...     def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    ...         return x * y
    ...     def backward(self, grad, x, y, needs: declop.Needs):
    ...         print(needs)
    ...         return grad * y if needs.x else None, grad * x if needs.y else None
    >>> Product.apply(torch.tensor(2.0, requires_grad=True), torch.tensor(3.0)).backward()
    Needs(x=True, y=False)

    A bare `Needs()` says that of every argument, so that `forward`, called as plain code, skips nothing.

    Args:
        **values: A flag for each argument. declop passes these.
    """

    __module__ = "declop"

    def __getattr__(self, name: str) -> bool:
        return True if not self.__dict__ and not name.startswith("__") else super().__getattr__(name)


class Dims(ByArgument[bool]):
    """`dims.x` is true where the argument `x` is batched. A structure is batched as a whole.

    >>> import declop, torch
    >>> class Product(declop.Op):
    ...     def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    ...         return x * y
    ...     def vmap(self, dims: declop.Dims, x, y):
    ...         print(dims)
    ...         return (x if dims.x else x[None]) * (y if dims.y else y[None])
    >>> torch.vmap(Product.apply, (0, None))(torch.ones(3, 2), torch.ones(2)).shape
    Dims(x=True, y=False)
    torch.Size([3, 2])

    A `vmap` method gets one first. The batch dimension comes first in its arguments and in its result.

    Args:
        **values: A flag for each argument. declop passes these.
    """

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
    """`tangents.x` is the tangent of the argument `x`, in its shape; zeros where it has none.

    >>> import declop, torch
    >>> class Sine(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x.sin()
    ...     def jvp(self, tangents: declop.Tangents, x):
    ...         return tangents.x * x.cos()
    >>> torch.func.jvp(Sine.apply, (torch.tensor(0.0),), (torch.tensor(3.0),))
    (tensor(0.), tensor(3.))

    A `jvp` method gets one first.

    Args:
        **values: The tangent of each argument. declop passes these.
    """

    __module__ = "declop"
