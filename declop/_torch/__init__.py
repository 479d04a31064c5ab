"""Every private name of torch that declop uses. Only this package knows about torch's versions."""

from typing import Any

import torch

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# torch's stubs leave out, or misstate, much of what is private.
T: Any = torch
C: Any = torch._C
