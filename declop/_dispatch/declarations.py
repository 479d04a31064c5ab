"""Whether a call meets what a kernel declares with `requires`, `dtypes`, `numpy` and `deterministic`."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable

import torch

from .._read.definition import Declarations

_EXACT = frozenset(
    dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype
    if not (dtype.is_floating_point or dtype.is_complex)
)  # fmt: skip
NUMPY_DTYPES = frozenset({
    torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32,
    torch.uint64, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128,
})  # fmt: skip


@functools.cache
def is_installed(module: str) -> bool:
    """It imports nothing. `importlib.util.find_spec` would import the packages above a submodule."""
    if module in sys.modules:
        return sys.modules[module] is not None
    first, *rest = module.split(".")
    if first in sys.modules:
        folders = getattr(sys.modules[first], "__path__", None)
    elif spec := importlib.util.find_spec(first):
        folders = spec.submodule_search_locations
    else:
        return False
    for name in rest:
        spec = importlib.machinery.PathFinder.find_spec(name, list(folders or ()))
        if spec is None:
            return False
        folders = spec.submodule_search_locations
    return True


def missing_modules(declared: Declarations) -> list[str]:
    return [module for module in declared.requires if not is_installed(module)]


def limits_dtypes(declared: Declarations) -> bool:
    return bool(declared.dtypes) or declared.numpy


def allowed_dtypes(declared: Declarations) -> frozenset[torch.dtype]:
    """`dtypes` says nothing of integer and boolean tensors, such as indices and masks."""
    if declared.numpy and not declared.dtypes:
        return NUMPY_DTYPES
    allowed = _EXACT.union(declared.dtypes)
    return allowed & NUMPY_DTYPES if declared.numpy else allowed


def unmet(declared: Declarations, dtypes: Iterable[tuple[str, torch.dtype]]) -> str | None:
    """The reason why a kernel cannot run now, on tensors of these names and dtypes."""
    if missing := missing_modules(declared):
        return f"it requires {' and '.join(missing)}, which {'is' if len(missing) == 1 else 'are'} not installed"
    if not declared.deterministic and torch.are_deterministic_algorithms_enabled():
        return "it is not deterministic, and torch.use_deterministic_algorithms(True) is set"
    for name, dtype in dtypes if limits_dtypes(declared) else ():
        if declared.numpy and dtype not in NUMPY_DTYPES:
            return f"it takes NumPy arrays, but {name} is {_short(dtype)}, which NumPy lacks"
        if declared.dtypes and dtype not in declared.dtypes and dtype not in _EXACT:
            return f"it takes {' or '.join(map(_short, declared.dtypes))}, but {name} is {_short(dtype)}"
    return None


def describe(declared: Declarations) -> list[str]:
    """For `explain`."""
    words = []
    if declared.requires:
        words.append(
            f"requires {' and '.join(declared.requires)}" + (" (missing)" if missing_modules(declared) else "")
        )
    if declared.dtypes:
        words.append(" or ".join(map(_short, declared.dtypes)))
    if declared.numpy:
        words.append("on NumPy arrays")
    if declared.contiguous:
        words.append("contiguous")
    if not declared.deterministic:
        words.append("not deterministic")
    return words


def always_hold(declared: Declarations) -> bool:
    return declared.deterministic and not limits_dtypes(declared) and not missing_modules(declared)


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
