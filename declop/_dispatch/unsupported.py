"""`Unsupported`, with which a `when` says why its kernel cannot take a call."""

from __future__ import annotations

from typing import Literal, final

import attrs


@final
@attrs.frozen
class Unsupported:
    """A false value for a `when` to return. `explain` and errors quote its reason.

    Example::

        @declop.kernel("cuda", when=lambda op, x: x.shape[-1] <= 65536 or declop.Unsupported("the row is too long"))
    """

    __module__ = "declop"

    reason: str

    def __bool__(self) -> Literal[False]:
        return False
