"""A Python function, watched as it runs: to find the tensors that it closes over, and to put others in their place."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._rules.operator import Operator
from .._torch import autograd, higher_order, memory, tracing, transforms
from .._types import tree
from .closure import Closure

Function = Callable[..., Any]


def tensors_of(value: object) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]


class Outsiders(TorchFunctionMode):
    """Passes each tensor that the code neither was given nor made to `meet`, and uses what that returns."""

    def __init__(self, meet: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.meet = meet
        self.own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree.map_leaves(self._leaf, (args, kwargs or {}))
        return self._owning(func(*args, **(kwargs or {})))

    def _leaf(self, leaf: object) -> object:
        return self.meet(leaf) if isinstance(leaf, Tensor) and id(leaf) not in self.own else leaf

    def _owning(self, value: Any) -> Any:
        self.own.update((id(tensor), tensor) for tensor in tensors_of(value))
        return value

    def call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], aliased: bool = True) -> Any:
        """The function may also close over a tensor that it is given. An alias tells the two uses apart."""
        args, kwargs = self._owning(tree.map_leaves(_alias, (args, kwargs)) if aliased else (args, kwargs))
        with tracing.function_modes_enabled(), self:
            result = function(*args, **kwargs)
        return tree.map_leaves(self._leaf, result)


def _alias(leaf: object) -> object:
    is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
    return leaf.view_as(leaf) if is_dense and isinstance(leaf, Tensor) else leaf


def within_outer_calls(function: Function) -> Function:
    """A mode is set aside while an op runs. So an op inside a watched function passes the watch on to its own."""
    for mode in [mode for mode in higher_order.function_modes() if isinstance(mode, Outsiders)][::-1]:
        function = _within(mode, function)
    return function


def _within(mode: Outsiders, function: Function) -> Function:
    return lambda *args, **kwargs: mode.call(function, args, kwargs)


class Interrupted(BaseException):
    """A tensor was found that the call has to be made again with."""


def _has_derivative(tensor: Tensor) -> bool:
    if tensor.requires_grad or len(transforms.layers(tensor)) > 1:
        return True
    with autograd.modes(False, True) if autograd.in_dual_level() else contextlib.nullcontext():
        return autograd.in_dual_level() and autograd.unpack_dual(tensor)[1] is not None


class Watched:
    """The code of a closure in eager mode."""

    def __init__(self, operator: Operator, function: Function) -> None:
        self.operator, self.function = operator, function
        self.found: dict[int, Tensor] = {}
        """What it closes over that has a derivative. The tensors of a closure stand for these, in order."""
        self.is_searching = True
        self.interrupts = transforms.active()
        """A tensor of a torch.func transform cannot be used in a kernel, which runs outside that transform."""

    def __call__(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        swaps = dict(zip(self.found, closure.tensors))

        def meet(tensor: Tensor) -> Tensor:
            if id(tensor) in swaps:
                return swaps[id(tensor)]
            if self.is_searching and _has_derivative(tensor) and not any(tensor is t for t in closure.tensors):
                self.found[id(tensor)] = tensor
                if self.interrupts:
                    raise Interrupted
            return tensor

        result = Outsiders(meet).call(self.function, args, kwargs)
        is_rerun = torch.is_grad_enabled() and not (self.is_searching or self.interrupts or transforms.active())
        if is_rerun and escapes(tensors_of(result), [*tensors_of((args, kwargs)), *closure.tensors]):
            name = self.operator.definition.parameters[0].name
            raise self.operator.missing(
                "cannot be differentiated",
                f"when {name} ran again for the backward pass, it used a tensor whose gradient would be lost. "
                "It closes over a variable that has changed since, or hands a parameter to an autograd.Function",
                "Pass that tensor as an operand, or bind the variable with functools.partial",
            )
        return result


def escapes(outputs: Iterable[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether autograd leads from the outputs to some leaf, other than by way of the inputs."""
    ends = set(map(id, inputs))
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = []
    for tensor in outputs:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in ends and not memory.is_view(tensor):
            return True
        pending.append(tensor.grad_fn)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in ends:
                return True
            pending += [following for following, _ in node.next_functions]
    return False
