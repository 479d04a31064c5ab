"""Noticing that `forward` turns a tensor which autograd follows into Python numbers, and computes with those.

An op with a derived derivative can be run again to see whether that loses anything: see `rerun_checks`. One that runs
only once cannot. There, the numbers themselves are followed from where they leave torch to the op's results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import first_calls, kernel_checks
from .._dispatch.operator import Operator
from .._dispatch.value_flow import ValueFlowMode
from .._errors import Place
from .._lower.signature import Flat, tensors_in
from .._torch import autograd, tracing
from .._types import tree

_GIVE_NUMBERS = {getattr(Tensor, name): f"Tensor.{name}" for name in ("item", "tolist", "__float__", "__complex__")}
_FACTORIES = ("tensor", "as_tensor", "asarray", "scalar_tensor", "linspace", "logspace", "arange", "full")
_TAKE_TEMPLATE_AND_NUMBERS: dict[Any, str] = {
    Tensor.new_tensor: "Tensor.new_tensor",
    Tensor.new_full: "Tensor.new_full",
    torch.full_like: "torch.full_like",
}
TAKE_NUMBERS = {getattr(torch, name): f"torch.{name}" for name in _FACTORIES} | _TAKE_TEMPLATE_AND_NUMBERS
"""These accept a tensor in the place of a number, and read its value."""


class Escape(NamedTuple):
    """The function through which values left torch, and the author's line that called it."""

    function: str
    place: Place

    @staticmethod
    def here(function: str) -> Escape:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("declop.", "torch.", "numpy.")):
            frame = frame.f_back
        return Escape(function, Place(frame.f_code.co_filename, frame.f_lineno))

    def warn(self, operator: Operator) -> None:
        remedy = "Keep the work in torch ops, or write `backward`."
        if self.function not in ("Tensor.numpy", "Tensor.__array__"):
            remedy += " If the values are meant as constants, call detach() first."
        first_calls.of(operator).warn(
            "escape",
            self.place,
            f"{operator.title}.forward computes with values that leave torch through {self.function}(), so that part "
            f"of its derivative is lost.\n{remedy}",
        )


def reads_numbers(func: Any) -> str | None:
    """The name of a function that may take the values of a tensor as plain numbers."""
    return _GIVE_NUMBERS.get(func) or TAKE_NUMBERS.get(func)


def drops_derivative(func: Any, args: Any, kwargs: Any, result: object) -> bool:
    """For a call of such a function. A tensor that the author has detached, or reads under `no_grad`, has none."""
    sources = tree.leaves((args[1:] if func in _TAKE_TEMPLATE_AND_NUMBERS else args, kwargs))
    if isinstance(result, Tensor) and (not autograd.is_inexact(result) or _is_followed(result)):
        return False
    return any(isinstance(source, Tensor) and _is_followed(source) for source in sources)


def _is_followed(tensor: Tensor) -> bool:
    with autograd.unseen_by_modes():
        if torch.is_grad_enabled():
            return autograd.is_tracked(tensor)
        return autograd.is_forward_enabled() and autograd.has_any_tangent(tensor)


class _NumberFlowMode(ValueFlowMode[Escape]):
    """Knows a number by its identity, so it loses sight of one that Python has computed with."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[int, tuple[object, Escape]] = {}

    def origin_of(self, value: object) -> Escape | None:
        return self.numbers[id(value)][1] if id(value) in self.numbers else super().origin_of(value)

    def mark(self, value: object, origin: Escape) -> None:
        if isinstance(value, float | complex):
            self.numbers[id(value)] = value, origin
        super().mark(value, origin)

    def origin_of_result(self, func: Any, args: Any, kwargs: Any, result: object) -> Escape | None:
        if (name := reads_numbers(func)) and drops_derivative(func, args, kwargs, result):
            return Escape.here(name)
        return super().origin_of_result(func, args, kwargs, result) if self.numbers or self.tensors else None


def check_single_run(operator: Operator, flat: Flat, run: Callable[[], Flat | None]) -> Flat | None:
    """Call `run`, which may run `forward` as plain code, and watch it if this is one of the op's first calls."""
    definition, tensors = operator.definition, tensors_in(flat)
    if (
        not definition.may_run_once
        or operator.python_call is not None
        or not first_calls.of(operator).is_first_single_run(tensors)
        or kernel_checks.mentioned_in_call(operator, flat).has_compiled_code()  # a mode would compile it again
    ):
        return run()
    mode, signature = _NumberFlowMode(), operator.signature
    with tracing.function_modes_enabled(), mode:
        returns = run()
    if returns is not None and (escape := mode.origin_behind(signature.differentiable_outputs(returns, flat))):
        escape.warn(operator)
    return returns
