"""Calling the methods of a Function as torch does, in either of its two styles, and seeing what they did."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._dispatch.mentioned import Mentioned
from .._torch import autograd, tracing, transforms
from .._types import tree
from .context import Context, tensors_of

Method = Callable[..., Any]


def versions_of(values: Iterable[object]) -> list[int]:
    return [sum(map(tracing.version_of, tensors_of(value))) for value in values]


def has_changed(container: object, before: Sequence[object]) -> bool:
    """Whether it has other leaves than before."""
    return list(map(id, tree.leaves(container))) != list(map(id, before))


def positions_of(tensors: Iterable[object], among: Sequence[object]) -> frozenset[int]:
    ids = set(map(id, tensors))
    return frozenset(index for index, value in enumerate(among) if isinstance(value, Tensor) and id(value) in ids)


def autocast_block(setting: str | None) -> contextlib.AbstractContextManager[object]:
    """For the op's argument `autocast`, which reads like "cuda:bfloat16"."""
    if setting is None:
        return contextlib.nullcontext()
    device, _, dtype = setting.partition(":")
    return torch.autocast(device, getattr(torch, dtype), cache_enabled=False)


@attrs.frozen(eq=False)
class ForwardRun:
    ctx: Context
    arguments: Sequence[Any]
    """As the Function got them."""
    results: Sequence[Any]
    is_tuple: bool
    written: frozenset[int]
    """The arguments whose version counters have moved."""

    @property
    def dirty(self) -> dict[int, int]:
        """For each result that is marked dirty, the argument that it is."""
        marked = positions_of(self.ctx.dirty_tensors, self.arguments)
        return {
            at: index for at, result in enumerate(self.results) for index in marked if result is self.arguments[index]
        }

    @property
    def repeated(self) -> tuple[tuple[int, int], ...]:
        """See `Layout.repeated`. torch makes a new view each time that an argument is returned, so those differ."""
        own = [
            (at, id(result))
            for at, result in enumerate(self.results)
            if isinstance(result, Tensor) and not any(result is argument for argument in self.arguments)
        ]
        last = {identity: at for at, identity in own}
        return tuple((at, last[identity]) for at, identity in own if at != last[identity])

    @property
    def non_differentiable(self) -> frozenset[int]:
        return positions_of((x for x in self.ctx.non_differentiable if autograd.is_inexact(x)), self.results)


class FunctionInfo:
    """What the class of a Function shows."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.title = cls, cls.__name__
        self.has_setup_context = self.defines("setup_context")
        self.backward_name = "vjp" if self.defines("vjp") else "backward"
        self.methods = [getattr(cls, name) for name in ("forward", "setup_context", self.backward_name, "jvp")]
        self.reads_requires_grad = "requires_grad" in Mentioned(cls, self.methods).names

    def parameters_in_reach(self, arguments: Sequence[object]) -> list[Tensor]:
        """Those besides the arguments to whose `grad` a `backward` might add, as that of a checkpoint does."""
        objects = [value for value in arguments if not tensors_of(value)]
        return [tensor for tensor in Mentioned(self.cls, [*self.methods, *objects]).parameters() if tensor.is_leaf]

    def defines(self, name: str) -> bool:
        owners = (base for base in self.cls.__mro__ if base not in torch.autograd.Function.__mro__)
        return any(name in vars(base) for base in owners)

    def run_forward(
        self, forward: Method, arguments: Sequence[Any], needs: Sequence[bool | None], autocast: str | None = None
    ) -> ForwardRun:
        ctx = Context(needs)
        with autograd.modes(False, False), autocast_block(autocast):
            given = self._as_in_eager_mode(arguments, needs)
            before = versions_of(given)
            result = forward(*given) if self.has_setup_context else forward(ctx, *given)
            if self.has_setup_context:
                self.cls.setup_context(ctx, tuple(given), result)
        written = frozenset(index for index, version in enumerate(versions_of(given)) if version != before[index])
        is_tuple = isinstance(result, tuple)
        return ForwardRun(ctx, given, result if is_tuple else (result,), is_tuple, written)

    def _as_in_eager_mode(self, arguments: Sequence[Any], needs: Sequence[bool | None]) -> list[Any]:
        """In a graph and under `torch.func`, a kernel's arguments do not say whether they need gradients.

        A graph may also pass one tensor for two arguments that were distinct when it was traced. So such an argument
        gets an alias, and what is saved has the same layout either way.
        """
        given: list[Any] = []
        for value, need in zip(arguments, needs):
            if isinstance(value, Tensor):
                # Under vmap the flag cannot be set. Where it matters, the error makes the op run once for each sample.
                matters = self.reads_requires_grad or (need and not transforms.active())
                flag = bool(need) if matters else value.requires_grad
                if flag != value.requires_grad or any(value is other for other in given):
                    alias = value.detach()
                    vars(alias).update(vars(value) if type(value) in (Tensor, torch.nn.Parameter) else {})
                    value = alias.requires_grad_() if flag else alias
            given.append(value)
        return given

    def run_backward(self, backward: Method, ctx: Context, grads: Sequence[Tensor | None]) -> Sequence[Any]:
        found = backward(ctx, list(grads)) if getattr(self.cls, "boxed_grads_call", False) else backward(ctx, *grads)
        return found if isinstance(found, tuple) else (found,)


_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(method: Method) -> bool:
    def is_the_wrapper(function: object) -> bool:
        return getattr(function, "__code__", None) is _ONCE_DIFFERENTIABLE

    return is_the_wrapper(inspect.unwrap(method, stop=is_the_wrapper))
