"""Declare a PyTorch operator as one typed class."""

import importlib
from typing import TYPE_CHECKING

from ._decompositions import decompositions
from ._errors import ArgumentError, ContractError, DeclopError, DefinitionError, MissingRuleError
from ._explain.report import explain
from ._functions import Info, info, kernel, lookup, replace, unregister, use
from ._higher_order.base import HigherOrderOp
from ._markers import Dims, Mut, Needs, NoGrad, Opaque, Tangents, WithResiduals
from ._op import Op
from ._rules.fake import dynamic_size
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
else:

    def __getattr__(name):
        if name in ("testing", "ops"):  # loaded on first use
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
