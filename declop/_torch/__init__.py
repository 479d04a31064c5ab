"""Every private name of torch that declop uses. Only this package knows about torch's versions."""

from typing import Any

import torch

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# torch's stubs leave out, or misstate, much of what is private.
T: Any = torch
C: Any = torch._C

NEWEST_TESTED = (2, 16)

MISSING: list[str] = []
"""The private names that only serve speed, and that this torch lacks."""


def for_speed(path: str) -> Any:
    """`torch.<path>`, or None. If any of these is missing, every call takes the general way through the dispatcher."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    if found is None:
        MISSING.append(path)
    return found
