"""Whether the shortcuts are on: the direct path, and the kernels that are generated for each op."""

from __future__ import annotations

import functools
import os
import warnings

import torch

from .. import _torch
from .._rules import debug
from .._rules.operator import Operator
from .._torch import guards, memory  # noqa: F401 (they add to MISSING)

_DIRECT = os.environ.get("DECLOP_DIRECT", "1") != "0"


@functools.cache
def _torch_allows() -> bool:
    problems = [f"it lacks torch.{name}" for name in _torch.MISSING]
    if not problems and _torch.VERSION > _torch.NEWEST_TESTED:
        from .._torch import selftest

        problems = selftest.failures()
    if problems:
        warnings.warn(
            f"declop sends every call through the dispatcher, which is slower, since torch {torch.__version__} is not "
            f"as it expects: {'; '.join(problems)}. Results are the same. A newer declop may know this torch.",
            stacklevel=2,
        )
    return not problems


def specialises(operator: Operator) -> bool:
    """An existing op has kernels that declop does not know, and the checks for debugging are in the general rules."""
    return not (operator.definition.identity.existing or debug.ENABLED) and _torch_allows()


def goes_direct(operator: Operator) -> bool:
    return _DIRECT and specialises(operator)
