"""Running an op's methods on fake tensors.

A method may reach more than its arguments, and Dynamo sees none of that, since it does not look inside an op.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._torch import constants, tracing
from .escape_detection import LeftTorch


@contextlib.contextmanager
def traced() -> Iterator[None]:
    with constants.lifting() as lifted:
        yield
    if tracing.records_ops() and lifted.has_lost_writes():
        raise LeftTorch("it writes to a tensor that is not among its arguments")
