"""Following the parameters that a kernel finds outside its arguments to its results, with autograd off.

For most ops autograd shows that (`kernel_checks.py`). One that writes or has effects must not run in grad mode, since
it would leave a history on tensors that outlive the call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import autograd
from .._types import tree

_WITHOUT_HISTORY = ("detach", "data", "grad")


class ParameterFlowMode(TorchFunctionMode):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.origins: Any = WeakIdKeyDictionary({parameter: parameter for parameter in parameters})
        """For each tensor that was computed from one of the parameters, that parameter."""

    def parameter_behind(self, values: object) -> Tensor | None:
        tensors = (leaf for leaf in tree.leaves(values) if isinstance(leaf, Tensor))
        return next((self.origins[tensor] for tensor in tensors if tensor in self.origins), None)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _WITHOUT_HISTORY or name.startswith("new_") or name.endswith("_like"):
            return result
        takes_template = name == "to" or name.endswith("_as")
        if (parameter := self.parameter_behind(args[:1] if takes_template else (args, kwargs))) is not None:
            for leaf in tree.leaves(args[0] if name == "__setitem__" else result):
                if isinstance(leaf, Tensor) and autograd.is_inexact(leaf):
                    self.origins[leaf] = parameter
        return result
