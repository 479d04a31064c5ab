"""Watching a second run of `forward`, for the checks in `rerun_checks`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import (
    escape_detection,
    kernel_checks,
    numerics,
    registry,
)
from .._dispatch.operator import Operator
from .._dispatch.reached_state import ReachedVariable
from .._torch import autograd, compilers, guards, memory, tracing, transforms
from .._types import tree
from . import lost_numbers

_SAMPLED = 65536
_TO_NUMPY = ("numpy", "__array__")
"""These demand `detach()`, so before them it does not show that the author wants a constant."""

Rerun = Callable[[Sequence[Tensor]], list[Tensor]]


def sampled(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.detach().flatten()[:: output.numel() // _SAMPLED + 1].clone() for output in outputs]


def is_dense(tensor: Tensor) -> bool:
    inner = transforms.innermost(tensor)
    return guards.is_plain(inner) and inner.layout is torch.strided and not (inner.is_nested or inner.is_meta)


def _storages(values: object) -> set[int | None]:
    tensors = (leaf for leaf in tree.leaves(values) if isinstance(leaf, Tensor))
    return {memory.storage_identity(transforms.innermost(tensor)) for tensor in tensors if is_dense(tensor)}


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


Escaped = tuple[str, object]
"""The name of a function, and a copy of what it gave. That is None where no derivative was dropped."""


class RerunMode(escape_detection.EscapeMode):
    """Notes the tensors that code was neither given nor made, and the values that leave torch."""

    def __init__(self, given: Sequence[Tensor], replayed: Sequence[Escaped] = ()) -> None:
        super().__init__()
        self.own = weakref.WeakValueDictionary({id(tensor): tensor for tensor in given})
        self.outside: list[tuple[weakref.ref[Tensor], Tensor]] = []
        """Each with a copy of its values from before."""
        self.with_effects: Operator | None = None
        """An op with effects that the code has called."""
        self.new_storages: set[int | None] = set()
        self.escaped: list[Escaped] = []
        self.first_escape: lost_numbers.Escape | None = None
        self.replayed = replayed
        """What an earlier run's values were when they left torch. This run gets those in place of its own."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        leaves = tree.leaves((args, kwargs))
        for tensor in leaves + self._inside_op(func, leaves):
            if isinstance(tensor, Tensor) and id(tensor) not in self.own:
                self.own[id(tensor)] = tensor
                # Under torch.func, a tensor that the code has made may come back without its wrapper.
                if not self.has_made(tensor):
                    self.keep_values(tensor)
        self.value_escape, earlier = None, self.value_escape
        result = super().__torch_function__(func, types, args, kwargs)
        method, self.value_escape = self.value_escape, self.value_escape or earlier
        if method in _TO_NUMPY:
            result = self._leaving(f"Tensor.{method}", result, True)
        elif name := lost_numbers.reads_numbers(func):
            result = self._leaving(name, result, lost_numbers.drops_derivative(func, args, kwargs, result))
        self.own.update((id(leaf), leaf) for leaf in tree.leaves(result) if isinstance(leaf, Tensor))
        self.new_storages |= _storages(result) - _storages((args, kwargs))
        return result

    def keep_values(self, tensor: Tensor) -> None:
        if guards.is_plain(tensor) and is_dense(tensor) and not tensor.requires_grad:
            with autograd.unseen_by_modes():
                self.outside.append((weakref.ref(tensor), sampled([tensor])[0]))

    def _inside_op(self, func: Any, leaves: list[Any]) -> list[Tensor]:
        """No mode sees inside another op. One that counts on running once may update the tensors that it mentions."""
        operator = next((registry.current(overload.name()) for overload in compilers.overloads_of(func)), None)
        if operator is not None and operator.definition.options.effects:
            self.with_effects = operator
        if operator is None or operator.definition.options.recompute:
            return []
        return kernel_checks.mentioned_in_call(operator, leaves).tensors()

    def _leaving(self, name: str, result: object, drops_derivative: bool) -> object:
        index = len(self.escaped)
        with autograd.unseen_by_modes():
            self.escaped.append((name, _copy(result) if drops_derivative else None))
        if drops_derivative and self.first_escape is None:
            self.first_escape = lost_numbers.Escape.here(name)
        if index < len(self.replayed) and self.replayed[index][0] == name and self.replayed[index][1] is not None:
            return _copy(self.replayed[index][1])
        return result

    def has_made(self, tensor: Tensor) -> bool:
        """A Parameter is made out of sight of a mode, but its memory is not."""
        return not self.new_storages.isdisjoint(_storages(tensor))

    def written(self, variables: Sequence[ReachedVariable]) -> list[Tensor]:
        """Those of the tensors whose values were kept that have other values now, or have been replaced."""
        replacements = {
            id(variable.before): variable.get() for variable in variables if variable.get() is not variable.before
        }
        found = []
        for ref, old in self.outside:
            tensor = replacements.get(id(ref()), ref())
            if isinstance(tensor, Tensor) and is_dense(tensor):
                new = sampled([tensor])[0].to(old.device)
                if new.shape != old.shape or numerics.is_true((new != old) & (new == new)):
                    found.append(tensor)
        return found


def depends_on_escaped(
    rerun: Rerun, tensors: Sequence[Tensor], wanted: Sequence[bool], escaped: Sequence[Escaped]
) -> bool:
    """Whether the outputs change smoothly with the values that left torch, as the wanted arguments change.

    Values that are only logged, or that steer a loop, or that cancel out, lose no gradient. So the arguments move a
    little each way, and forward runs once as it is and once with the escaping values held at what they were.
    """
    eps = numerics.epsilon(tensor for tensor, want in zip(tensors, wanted) if want)
    free: list[list[Tensor]] = []
    lost: list[list[Tensor]] = []
    try:
        for step in (max(1e-3, 4 * eps), -max(1e-3, 4 * eps)):
            moved = {
                id(t): t + step * numerics.probe(t, i) * torch.where(t == 0, 1, t)
                for i, t in enumerate(tensors)
                if wanted[i]
            }
            arguments = [moved.get(id(tensor), tensor) for tensor in tensors]
            free.append(rerun(arguments))
            with tracing.function_modes_enabled(), RerunMode(arguments, escaped):
                lost.append([a - b for a, b in zip(free[-1], rerun(arguments))])
        whole, smooth = (numerics.norm(a - b for a, b in zip(*pair)) for pair in (free, lost))
        jumps = numerics.norm(a + b for a, b in zip(*lost))
    except Exception:  # The moved arguments are outside of forward's domain.
        return False
    rounding = 4 * numerics.epsilon(free[0]) * numerics.norm(free[0])
    return numerics.is_true((smooth > 0.01 * whole + rounding) & (jumps < 0.2 * smooth))
