"""A Python function, watched as it runs: to find the tensors that it closes over, and to put others in their place."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from .._dispatch import first_calls
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._torch import autograd, higher_order, modules, tracing, transforms
from .._types import tree
from .closure import Closure
from .outside_state import OutsideState

Function = Callable[..., Any]

_PASS_IT = "Pass that tensor as an operand, or bind the variable with functools.partial"


def tensors_of(value: object) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]


class FreeTensorMode(TorchFunctionMode):
    """Passes each tensor that the code neither was given nor made to `meet`, and uses what that returns."""

    def __init__(self, meet: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.meet = meet
        self.own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.free: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree.map_leaves(self._leaf, (args, kwargs or {}))
        return self._owning(func(*args, **(kwargs or {})))

    def _leaf(self, leaf: object) -> object:
        # A transform inside the code wraps and unwraps its tensors where no mode sees it, so every layer counts.
        if not isinstance(leaf, Tensor) or any(id(layer) in self.own for layer in transforms.layers(leaf)):
            return leaf
        met = self.meet(leaf)
        self.free.update((id(layer), layer) for layer in transforms.layers(met))
        return met

    def _owning(self, value: Any) -> Any:
        layers = (layer for tensor in tensors_of(value) for layer in transforms.layers(tensor))
        self.own.update((id(layer), layer) for layer in layers if id(layer) not in self.free)
        return value

    def call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], aliased: bool = True) -> Any:
        """The function may also close over a tensor that it is given. An alias tells the two uses apart."""
        args, kwargs = self._owning(tree.map_leaves(_alias, (args, kwargs)) if aliased else (args, kwargs))
        with tracing.function_modes_enabled(), modules.without_cached_parametrizations(), self:
            result = function(*args, **kwargs)
        return tree.map_leaves(self._leaf, result)


def _alias(leaf: object) -> object:
    is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
    return leaf.view_as(leaf) if is_dense and isinstance(leaf, Tensor) else leaf


def _outer_calls() -> list[FreeTensorMode]:
    """From the innermost."""
    return [mode for mode in higher_order.function_modes() if isinstance(mode, FreeTensorMode)][::-1]


def within_outer_calls(function: Function) -> Function:
    """A mode is set aside while an op runs. So an op inside a watched function passes the watch on to its own."""
    for mode in _outer_calls():
        function = _within(mode, function)
    return function


def as_one_function(function: Callable[[Flat], Flat], flat: Flat) -> Flat:
    """Watched functions further out see only what goes in and what comes out, as they do for an op."""
    if not _outer_calls():
        return function(flat)
    returns: Flat = handle_torch_function(functools.partial(as_one_function, function), (), flat)
    return returns


def _within(mode: FreeTensorMode, function: Function) -> Function:
    return lambda *args, **kwargs: mode.call(function, args, kwargs)


class FoundTensor(BaseException):
    """The `WatchedFunction` in `args` has found a tensor that its call has to be made again with."""


def _has_derivative(tensor: Tensor, depth: int, outer: int) -> bool:
    """`depth` transforms were active when the function began, and `outer` when the op was called."""
    if len(transforms.layers(tensor)) > 1:
        return len(transforms.kinds()) <= depth or higher_order.level_of(tensor) <= max(depth, outer)
    if tensor.requires_grad:
        return True
    if not autograd.in_dual_level():
        return False
    with transforms.cleared(), autograd.modes(False, True):  # A `func.grad` inside the function would hide the tangent.
        return autograd.has_tangent(tensor)


class WatchedFunction:
    """The code of a closure in eager mode."""

    def __init__(self, operator: Operator, function: Function) -> None:
        self.operator, self.function = operator, within_outer_calls(function)
        mentioned = Mentioned(object, [function])
        first_calls.of(operator).meet_generators(mentioned)
        self.outside = OutsideState(mentioned)
        first_calls.of(operator).meet_objects(*self.outside.modules[:1])
        self.found: dict[int, Tensor] = {}
        """What it closes over that has a derivative. The tensors of a closure stand for these, in order."""
        self.is_searching, self.depth = True, len(transforms.kinds())
        self.interrupts = transforms.active()
        """A tensor of a torch.func transform cannot be used in a kernel, which runs outside that transform."""
        self.seen: set[int] = set()
        """The outside tensors that this attempt has met."""
        if isinstance(function, torch.jit.ScriptModule if hasattr(torch.jit, "ScriptModule") else ()):
            # No mode sees inside it.
            self.found.update((id(tensor), tensor) for tensor in function.parameters() if tensor.requires_grad)

    def end_search(self) -> None:
        self.is_searching = False
        self.outside.end_forward_pass()

    def __call__(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        swaps = dict(zip(self.found, closure.tensors))
        unused, given = set(swaps), set(map(id, closure.tensors))
        depth, met_new_tensor = len(transforms.kinds()), False

        def meet(tensor: Tensor) -> Tensor:
            nonlocal met_new_tensor
            if torch.nn.parameter.is_lazy(tensor):  # Its module is about to fill it.
                return tensor
            unused.discard(id(tensor))
            is_new = not (id(tensor) in swaps or id(tensor) in given or id(tensor) in self.seen)
            if id(tensor) not in swaps and self.is_searching:
                self.outside.note(tensor)
            elif id(tensor) not in swaps and self.outside.was_overwritten(tensor):
                raise self._refuse(
                    "uses a tensor that was overwritten before the backward pass ran it again", "Give it a clone"
                )
            if not self.is_searching:
                met_new_tensor |= is_new and (
                    isinstance(tensor, torch.nn.Parameter) or _has_derivative(tensor, depth, self.depth)
                )
            elif is_new and _has_derivative(tensor, depth, self.depth):
                self._add(tensor)
            elif id(tensor) in swaps or isinstance(tensor, torch.nn.Parameter):
                self.seen.add(id(tensor))
            return swaps.get(id(tensor), tensor)

        if self.is_searching:
            return FreeTensorMode(meet).call(self.function, args, kwargs)
        # For an op with no written derivative, `rerun_checks` gives this warning.
        if (buffer := self.outside.updated_buffer) is not None and self.operator.definition.has_written_derivative:
            self._warn_of_update(buffer)
        with self.outside.restored():
            result = FreeTensorMode(meet).call(self.function, args, kwargs)
        can_walk = torch.is_grad_enabled() and not (self.interrupts or transforms.active())
        inputs = [*tensors_of((args, kwargs)), *closure.tensors]
        if (met_new_tensor and unused) or (can_walk and autograd.leaves_behind(tensors_of(result), inputs)):
            raise self._refuse(
                "ran again for the backward pass, and used a tensor whose gradient would be lost. It reads a variable "
                "that has changed since, or hands a parameter to an autograd.Function"
            )
        return result

    def _warn_of_update(self, buffer: Tensor) -> None:
        definition = self.operator.definition
        first_calls.of(self.operator).warn(
            "state",
            definition.forward.place,
            f"{self.operator.title} calls {definition.parameters[0].name} again for its derivative, and that updates a "
            f"buffer of shape {tuple(buffer.shape)} a second time.\n"
            "Update it outside of the op, and keep the module in eval mode.",
        )

    def _add(self, tensor: Tensor) -> None:
        # Each attempt must get further than the last, or there would be no end to them.
        if self.interrupts and not self.seen.issuperset(self.found):
            raise self._refuse("uses other outside tensors each time that it runs")
        self.found[id(tensor)] = tensor
        if self.interrupts:
            self.seen.clear()
            raise FoundTensor(self)

    def _refuse(self, reason: str, remedy: str = _PASS_IT) -> Exception:
        name = self.operator.definition.parameters[0].name
        return self.operator.missing("cannot be differentiated", f"{name} {reason}", remedy)
