"""The tracer that writes graphs of ATen ops, for export and for the compilers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from . import C, T

AnyOperator: TypeAlias = torch._ops.OperatorBase

_PROXY = C._TorchDispatchModeKey.PROXY


def tracer_mode() -> Any:
    """The mode that is writing a graph, if one is."""
    return T._ops._get_dispatch_mode_pre_dispatch(_PROXY) or C._get_dispatch_mode(_PROXY)


def decomposition_table() -> Mapping[object, object]:
    """The table of the graph that is being written."""
    mode = tracer_mode()
    if mode is None:
        return {}
    # Older versions keep it in a global.
    table: Mapping[object, object] | None = getattr(mode, "decomposition_table", None)
    return sys.modules["torch.fx.experimental.proxy_tensor"].CURRENT_DECOMPOSITION_TABLE if table is None else table
