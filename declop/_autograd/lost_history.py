"""Noticing that a written `backward` gives gradients whose history is not their true one.

A higher derivative of those would be wrong, and mostly zero, so such a rule counts as opaque.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch.escape_detection import ESCAPES, EscapeMode
from .._torch import autograd, tracing, writes
from .._types import tree
from . import lost_numbers

_RUN_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_NOTED = frozenset((*_RUN_AUTOGRAD, Tensor.detach, Tensor.requires_grad_, *lost_numbers.TAKE_NUMBERS))


class BackwardMode(EscapeMode):
    """It also sees a rule that works under `no_grad`, or that runs autograd on a graph of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.had_grad_mode = torch.is_grad_enabled()
        self.has_own_graph = False
        self.detached: list[Tensor] = []
        self.without_history: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_of_interest = func in _NOTED or self.without_history or not torch.is_grad_enabled()
        if not (is_of_interest or func in ESCAPES):
            return func(*args, **kwargs) if kwargs else func(*args)
        result = super().__torch_function__(func, types, args, kwargs)
        # Forward mode is off inside an autograd Function, which has a derivative of its own.
        if is_of_interest and (
            autograd.is_forward_enabled() >= self.had_forward_mode or torch.is_inference_mode_enabled()
        ):
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        may_read = func in lost_numbers.TAKE_NUMBERS and not tracing.has_no_data(_tensors((args, kwargs, result)))
        if may_read and lost_numbers.drops_derivative(func, args, kwargs, result):
            self.value_escape = lost_numbers.TAKE_NUMBERS[func]
        if func in _RUN_AUTOGRAD:
            self.has_own_graph |= self.had_grad_mode and not kwargs.get("create_graph")
        elif func is Tensor.requires_grad_:
            self.has_own_graph |= result.requires_grad and any(result is tensor for tensor in self.detached)
        elif func is Tensor.detach:
            self.detached += [result] if args[0].requires_grad or autograd.in_dual_level() else []
        elif self.had_grad_mode:
            sources = _tensors((args, kwargs))
            is_lost = not torch.is_grad_enabled() or all(id(source) in self.without_history for source in sources)
            if sources and is_lost and "zeros" not in getattr(func, "__name__", ""):
                outputs = sources[:1] if func is Tensor.__setitem__ else _tensors(result)
                outputs += [writes.base_of(tensor) for tensor in outputs if tensor is sources[0]]  # written in place
                self.without_history.update((id(tensor), tensor) for tensor in outputs)

    def is_opaque(self, gradients: object) -> bool:
        """Given what the rule has returned. It may use a constant from `no_grad`, such as a mask."""
        if self.memory_escape or self.has_own_graph:
            return True
        return bool(self.without_history) and any(id(each) in self.without_history for each in _tensors(gradients))


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]
