"""The fake of an op that comes from a Function, which has none of its own.

As for any op, `forward` runs on fake tensors. If it needs data, it runs on made-up real ones instead, and the graph is
specialized to their sizes. That guess is safe, since a graph compares each of the kernel's results with the fake's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from .._compile import fake as derived_fake
from .._dispatch import escape_detection, extra_runs, random_state
from .._errors import ContractError, DefinitionError
from .._markers import Needs, WithResiduals
from .._op import operator_of
from .._torch import autograd, tracing
from . import probing
from .adapter import Adapter, Returned, unflatten
from .context import map_tensors, tensors_of
from .running import Method

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def fake(
    adapter: Adapter, op: object, forward: Method, arguments: Sequence[Any], needs: Needs, autocast: str | None
) -> Returned:
    operator, returned, drew = operator_of(op), None, False
    if not (adapter.examples or adapter.is_traced):
        _probe_late(adapter, arguments)
    adapter.is_traced = True
    if not adapter.behaviour.changes_state:
        try:
            with random_state.RandomOpMode() as draws:
                returned, drew = _traced(adapter, op, forward, arguments, needs, autocast), draws.drew
        except ContractError:
            raise
        except Exception:  # It needs data. If it is wrong as well, it fails again below.
            pass
    if returned is None:
        try:
            returned, drew = _from_real_tensors(adapter, forward, arguments, needs, autocast)
        except ContractError:
            raise
        except Exception as error:
            reason = f"forward fails on fake tensors, and on made-up real ones ({escape_detection.summary(error)})"
            remedy = "Give from_function example arguments of these shapes, or write it as an Op with a `fake` method"
            raise operator.missing("cannot be traced", reason, remedy) from error
    if drew and not operator.definition.is_random:
        raise ContractError(
            f"{adapter.info.title}.forward draws random numbers, but did not on the example arguments, so a compiler "
            "might merge two calls.\nPass random=True to from_function."
        )
    return returned


def _probe_late(adapter: Adapter, arguments: Sequence[Any]) -> None:
    """With no examples, nothing is known yet of two things that matter only in a graph."""
    described = [_described(value, tracing.hint) for value in arguments]  # This must not specialize the graph.
    try:
        with tracing.real_tensors():
            found = probing.probe(adapter.info, [_made_up(value, None) for value in described])[0]
    except DefinitionError as error:
        if error.__cause__ is None:
            raise
        return  # The Function does not take made-up values.
    behaviour = attrs.evolve(adapter.behaviour, changes_state=found.changes_state, reuses_tensors=found.reuses_tensors)
    adapter.behaviour = probing.with_decision(adapter.info, behaviour, adapter.effects)


def _traced(
    adapter: Adapter, op: object, forward: Method, arguments: Sequence[Any], needs: Needs, autocast: str | None
) -> Returned:
    # A derived fake has lost the views, which a written one must take itself, and its objects cannot be read.
    if adapter.behaviour.views or adapter.behaviour.keeps_objects:
        with escape_detection.watching(), escape_detection.StaticShapeMode():
            return adapter.forward(forward, arguments, needs, autocast)
    operator, flat = operator_of(op), adapter.flatten(op, arguments, needs, autocast)
    return unflatten(operator, derived_fake.derived(operator, flat), flat)


def _from_real_tensors(
    adapter: Adapter, forward: Method, arguments: Sequence[Any], needs: Needs, autocast: str | None
) -> tuple[Returned, bool]:
    """Also tells whether it drew random numbers."""
    is_meta = any(tensor.device.type == "meta" for tensor in tensors_of(arguments))
    described = [_described(value) for value in arguments]
    examples = [*adapter.examples, *[None] * len(arguments)]
    with tracing.real_tensors(), contextlib.ExitStack() as undoing:
        real = [_made_up(value, example) for value, example in zip(described, examples)]
        tensors = tensors_of(real)
        undoing.enter_context(random_state.restored(tensors))
        undoing.enter_context(extra_runs.undone(forward, *(value for value in real if not tensors_of(value))))
        state = random_state.current(tensors)
        returned = adapter.forward(forward, real, needs, autocast)
        drew = state != random_state.current(tensors)

    def empty(tensor: Tensor) -> Tensor:
        same = (given for given, made in zip(arguments, real) if made is tensor)
        device = "meta" if is_meta else tensor.device
        return next(same, torch.empty(tensor.shape, dtype=tensor.dtype, device=device))

    kept, *others = returned.residuals
    return WithResiduals(map_tensors(empty, returned.result), (list(map(empty, kept)), *others)), drew


class _Described:
    """A fake tensor's properties, which can be read only while its mode is on."""

    def __init__(self, tensor: Tensor, number: Callable[[Any], Any]) -> None:
        self.shape, self.dtype = tuple(map(number, tensor.shape)), tensor.dtype
        self.device = torch.device("cpu") if tensor.device.type == "meta" else tensor.device


def _specialized(number: Any) -> Any:
    return _PLAIN.get(type(number), int)(number)


def _described(value: Any, number: Callable[[Any], Any] = _specialized) -> Any:
    """`number` makes a plain number of a size, or of a symbolic one."""
    if type(value) in (list, tuple) and value:
        return type(value)(_described(item, number) for item in value)
    if isinstance(value, Tensor):
        return _Described(value, number)
    return number(value) if type(value) in _PLAIN else value


def _made_up(value: Any, example: object) -> Any:
    """The example if it fits, since the Function is known to take it. Else values that most Functions take."""
    if type(value) in (list, tuple) and value:
        return type(value)(_made_up(item, None) for item in value)
    if not isinstance(value, _Described):
        return value
    if isinstance(example, Tensor) and example.shape == value.shape and not example.is_meta:
        return example.to(value.device, value.dtype, copy=True)
    if not autograd.is_inexact(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    drawn = torch.rand(value.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return drawn.to(value.device, value.dtype)
