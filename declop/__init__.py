"""Declare a PyTorch operator as one typed class."""

import importlib
from typing import TYPE_CHECKING

from ._lazy import without_collections

with without_collections():
    from ._errors import ArgumentError, ContractError, DeclopError, DefinitionError, MissingRuleError
    from ._functions import Info, info, kernel, lookup, replace, unregister, use
    from ._markers import Dims, Mut, Needs, NoGrad, Opaque, Tangents, WithResiduals
    from ._op import Op
    from ._rules.compiling.fake import dynamic_size
    from ._types.custom import register_type

__all__ = [
    "ArgumentError",
    "ContractError",
    "DeclopError",
    "DefinitionError",
    "Dims",
    "HigherOrderOp",
    "Info",
    "MissingRuleError",
    "Mut",
    "Needs",
    "NoGrad",
    "Op",
    "Opaque",
    "Tangents",
    "WithResiduals",
    "decompositions",
    "dynamic_size",
    "explain",
    "info",
    "kernel",
    "lookup",
    "register_type",
    "replace",
    "unregister",
    "use",
]


if TYPE_CHECKING:
    from . import testing as testing
    from ._decompositions import decompositions
    from ._explain.report import explain
    from ._higher_order.base import HigherOrderOp
else:
    _ON_FIRST_USE = {
        "decompositions": "._decompositions",
        "explain": "._explain.report",
        "HigherOrderOp": "._higher_order.base",
    }

    def __getattr__(name):
        if name in ("testing", "ops"):
            return importlib.import_module(f".{name}", __name__)
        if name in _ON_FIRST_USE:
            return globals().setdefault(name, getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, "ops", "testing"})
