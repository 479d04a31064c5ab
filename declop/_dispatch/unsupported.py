"""`Unsupported`, with which a `when` says why its kernel cannot take a call."""

from __future__ import annotations

from typing import Literal, final

import attrs


@final
@attrs.frozen
class Unsupported:
    """A false value for a `when` to return. `explain` and errors quote its reason.

    >>> import declop, torch
    >>> class Double(declop.Op):
    ...     def forward(self, x: torch.Tensor) -> torch.Tensor:
    ...         return x * 2
    ...     @declop.kernel("cpu", when=lambda op, x: len(x) <= 4 or declop.Unsupported("it is too long"))
    ...     def short(self, x):
    ...         return x + x
    >>> "it is too long" in declop.explain(Double, torch.ones(5))
    True

    Args:
        reason: Why the kernel cannot take the call.
    """

    __module__ = "declop"

    reason: str

    def __bool__(self) -> Literal[False]:
        return False
