"""What of an op can be looked for in other code: its `forward`, and the methods marked with `@declop.spelling`."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

from .._dispatch import autocast
from .._dispatch.operator import Operator, cached_per_operator
from .._errors import DefinitionError
from .._lower.signature import Flat
from .._markers import WithResiduals
from .._read.definition import Method
from .._read.inheritance import means_the_same
from .._read.methods import Template
from .._torch import keys

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ATTRIBUTE = "_declop_spelling"


def spelling(method: _Function, /) -> _Function:
    """Mark a method as another way to write `forward`, which a `Fuser` then looks for as well.

    >>> import torch, declop
    >>> class Softplus(declop.Op, namespace="spelling_example"):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x.exp().log1p()
    ...
    ...     @declop.spelling
    ...     def with_log(self, x):
    ...         return torch.log(1 + x.exp())
    >>> declop.testing.check(Softplus, torch.randn(5), only="kernels").passed
    ['kernels']

    Args:
        method: it takes the parameters of `forward`, and returns its result, with or without the residuals. The check
            `kernels` of `declop.testing.check` compares its values and gradients with the op's.
    """
    if not isinstance(method, types.FunctionType):
        raise DefinitionError(f"declop.spelling takes a function, but got {method!r}. Write a method that calls it.")
    vars(method)[_ATTRIBUTE] = True
    return method


@cached_per_operator
def marked(operator: Operator) -> list[Method]:
    """As with kernels, a subclass that computes something else does not inherit them."""
    cls, definition = operator.cls, operator.definition
    template = Template(operator.title, definition.forward, definition.parameters)
    members = {name: (value, owner) for owner in cls.__mro__[::-1] for name, value in vars(owner).items()}
    return [
        template.method(name, value)
        for name, (value, owner) in members.items()
        if isinstance(value, types.FunctionType) and _ATTRIBUTE in vars(value)
        if not hasattr(owner, "forward") or means_the_same(cls, owner)
    ]


def why_never_fused(operator: Operator) -> str | None:
    """Why a call of this op cannot stand in for plain code, however that is written."""
    definition, signature = operator.definition, operator.signature
    if operator.python_call is not None:
        return "it takes a function"
    if definition.is_random:
        return "it is random, and would draw other numbers than the code that it replaces"
    if definition.options.effects:
        return "it has effects, which the code that it replaces would not have had"
    if definition.options.surrogate:
        return "surrogate=True says that its gradient is not that of the code that it would replace"
    if signature.mutable:
        return "it writes to an argument"
    if signature.views:
        return "it returns a view"
    if not all(column.is_tensor and not column.structural for column in signature.result.columns):
        return "its result holds other values than tensors"
    return None


def run(operator: Operator, method: Method, flat: Flat) -> Flat:
    """What a caller would get of a method, as returns without the residuals."""
    flat = autocast.cast(operator, flat)
    with keys.without_autocast():
        value = operator.invoke(method, flat)
    return operator.signature.result.pack(value.result if isinstance(value, WithResiduals) else value)
