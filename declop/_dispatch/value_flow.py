"""Following values through a method's torch calls to its results, where autograd cannot.

For most ops, autograd shows whether a result depends on a parameter outside the arguments (`kernel_checks.py`). One
that writes or has effects must not run in grad mode, since it would leave a history on tensors that outlive the call.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import autograd
from .._types import tree

_Origin = TypeVar("_Origin")
_WITHOUT_HISTORY = ("detach", "data", "grad")


class ValueFlowMode(TorchFunctionMode, Generic[_Origin]):
    """Each result of a torch call inherits the origin of an argument whose values it is computed from."""

    def __init__(self, origins: Iterable[tuple[Tensor, _Origin]] = ()) -> None:
        super().__init__()
        self.tensors: Any = WeakIdKeyDictionary(origins)

    def origin_behind(self, values: object) -> _Origin | None:
        return next((origin for origin in map(self.origin_of, tree.leaves(values)) if origin is not None), None)

    def origin_of(self, value: object) -> _Origin | None:
        return self.tensors.get(value) if isinstance(value, Tensor) else None

    def mark(self, value: object, origin: _Origin) -> None:
        if isinstance(value, Tensor) and autograd.is_inexact(value):
            self.tensors[value] = origin

    def origin_of_result(self, func: Any, args: Any, kwargs: Any, result: object) -> _Origin | None:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _WITHOUT_HISTORY:
            return None
        if name.startswith("new_") or name.endswith("_like"):  # These take only a number, and a tensor as a template.
            return self.origin_behind([leaf for leaf in tree.leaves((args, kwargs)) if not isinstance(leaf, Tensor)])
        takes_template = name == "to" or name.endswith("_as")
        return self.origin_behind(args[:1] if takes_template else (args, kwargs))

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        if (origin := self.origin_of_result(func, args, kwargs, result)) is not None:
            for leaf in tree.leaves(args[0] if func is Tensor.__setitem__ else result):
                self.mark(leaf, origin)
        return result
