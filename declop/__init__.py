"""Declare a PyTorch operator as one typed class."""

import gc
import importlib
from typing import TYPE_CHECKING

from torch import Tensor as _Tensor

__all__ = [
    "ArgumentError",
    "Calls",
    "ContractError",
    "DeclopError",
    "DeclopWarning",
    "DefinitionError",
    "Dims",
    "Fuser",
    "HigherOrderOp",
    "Info",
    "MissingRuleError",
    "Mut",
    "Needs",
    "NoGrad",
    "Op",
    "Opaque",
    "Scratch",
    "Shapes",
    "Tangents",
    "Tuning",
    "UnknownOpError",
    "Unsupported",
    "View",
    "WithResiduals",
    "as_module",
    "decompositions",
    "dynamic_size",
    "explain",
    "from_function",
    "info",
    "into",
    "kernel",
    "lookup",
    "prefer",
    "record",
    "register_type",
    "replace",
    "spelling",
    "tune",
    "unregister",
    "use",
]

if TYPE_CHECKING or isinstance(_Tensor, type):
    # Importing makes no garbage, and a full collection walks all of torch, which takes longer than the import.
    _was_collecting = gc.isenabled()
    gc.disable()
    try:
        from . import _pickling  # noqa: F401 (it makes ops picklable)
        from ._dispatch.unsupported import Unsupported
        from ._errors import (
            ArgumentError,
            ContractError,
            DeclopError,
            DeclopWarning,
            DefinitionError,
            MissingRuleError,
            UnknownOpError,
        )
        from ._functions import Info, dynamic_size, info, kernel, lookup, prefer, replace, unregister, use
        from ._markers import Dims, Mut, Needs, NoGrad, Opaque, Scratch, Shapes, Tangents, View, WithResiduals
        from ._op import Op
        from ._types.custom import register_type
    finally:
        if _was_collecting:
            gc.enable()
else:  # torch is a mock, as in a documentation build
    from ._tools.mocked_torch import stand_ins

    globals().update(stand_ins(__all__))


if TYPE_CHECKING:
    from . import testing as testing
    from ._as_module import as_module
    from ._calls.calls import Calls
    from ._calls.record import record
    from ._decompositions import decompositions
    from ._explain.report import explain
    from ._from_function.making import from_function
    from ._fuser.fuser import Fuser
    from ._fuser.spellings import spelling
    from ._higher_order.base import HigherOrderOp
    from ._into import into
    from ._tuning.tune import tune
    from ._tuning.tuning import Tuning
else:
    _ON_FIRST_USE = {
        "as_module": "._as_module",
        "decompositions": "._decompositions",
        "explain": "._explain.report",
        "from_function": "._from_function.making",
        "Fuser": "._fuser.fuser",
        "spelling": "._fuser.spellings",
        "HigherOrderOp": "._higher_order.base",
        "into": "._into",
        "record": "._calls.record",
        "Calls": "._calls.calls",
        "tune": "._tuning.tune",
        "Tuning": "._tuning.tuning",
    }

    def __getattr__(name):
        if name in ("testing", "ops"):
            return importlib.import_module(f".{name}", __name__)
        if name in _ON_FIRST_USE:
            return globals().setdefault(name, getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, "ops", "testing"})
