"""Checks that a second run of `forward` means what the first one meant. See `first_calls` for when they are made.

A derived derivative differentiates the second run. That is wrong if the two runs differ, which is an error. It is
probably not what the author wants, which is a warning, if `forward` also changes a tensor outside its arguments, uses a
parameter that it was not given, or computes with values that have left torch through `.item()` or NumPy.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import escape_detection, first_calls, kernel_checks, numerics
from .._dispatch.operator import Operator
from .._errors import Place
from .._lower.signature import Flat, tensors_in
from .._torch import autograd, guards, tracing, transforms
from .._types import tree

_SAMPLED = 65536
_REPLAYABLE = ("item", "tolist", "numpy", "__array__", "__float__", "__complex__")

Rerun = Callable[[Sequence[Tensor]], list[Tensor]]


def _sampled(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.detach().flatten()[:: output.numel() // _SAMPLED + 1].clone() for output in outputs]


def _is_dense(tensor: Tensor) -> bool:
    inner = transforms.innermost(tensor)
    return guards.is_plain(inner) and inner.layout is torch.strided and not (inner.is_nested or inner.is_meta)


class _RerunMode(escape_detection.EscapeMode):
    """Notes the tensors that code was neither given nor made, and the values that leave torch."""

    def __init__(self, given: Sequence[Tensor], replayed: Sequence[tuple[str, object]] = ()) -> None:
        super().__init__()
        self.own = weakref.WeakValueDictionary({id(tensor): tensor for tensor in given})
        self.outside: list[tuple[weakref.ref[Tensor], Tensor]] = []
        """Each with a copy of its values from before."""
        self.escaped: list[tuple[str, object]] = []
        self.place: Place | None = None
        self.replayed = replayed
        """What an earlier run's values were when they left torch. This run gets those in place of its own."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        for tensor in tree.leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and id(tensor) not in self.own:
                self.own[id(tensor)] = tensor
                if guards.is_plain(tensor) and _is_dense(tensor) and not tensor.requires_grad:
                    with autograd.unseen_by_modes():
                        self.outside.append((weakref.ref(tensor), _sampled([tensor])[0]))
        self.value_escape, earlier = None, self.value_escape
        result = super().__torch_function__(func, types, args, kwargs)
        name, self.value_escape = self.value_escape, self.value_escape or earlier
        self.own.update((id(leaf), leaf) for leaf in tree.leaves(result) if isinstance(leaf, Tensor))
        if name is not None and name in _REPLAYABLE:
            index, self.place = len(self.escaped), self.place or _calling_line()
            self.escaped.append((name, copy.deepcopy(result)))
            if index < len(self.replayed) and self.replayed[index][0] == name:
                return copy.deepcopy(self.replayed[index][1])
        return result


def _calling_line() -> Place:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("declop.", "torch.", "numpy.")):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


class FirstRun:
    """Enough of the outputs of a call to know them again."""

    def __init__(self, operator: Operator, flat: Flat, outputs: Sequence[Tensor], is_first_call: bool) -> None:
        self.operator, self.state = operator, first_calls.of(operator)
        with autograd.modes(False, False), autograd.unseen_by_modes():
            self.outputs = _sampled(outputs)
        # Under a function mode, compiled code inside forward would be compiled again.
        self.is_thorough = is_first_call and not kernel_checks.mentioned_in_call(operator, flat).has_compiled_code()
        self.mode: _RerunMode | None = None

    @staticmethod
    def can_check(flat: Flat, outputs: Sequence[Tensor]) -> bool:
        return all(map(_is_dense, [*tensors_in(flat), *outputs]))

    @contextlib.contextmanager
    def watching(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put this around the second run."""
        self.mode = _RerunMode(tensors) if self.is_thorough else None
        with tracing.function_modes_enabled(), self.mode or contextlib.nullcontext():
            yield

    def compare(self, rerun: Rerun, tensors: Sequence[Tensor], outputs: Sequence[Tensor], what: str) -> None:
        """Given the second run's arguments and outputs."""
        operator = self.operator
        if self.is_thorough and operator.python_call is None and not transforms.active():
            for tensor in autograd.leaves_behind(outputs, tensors):
                if isinstance(tensor, torch.nn.Parameter):  # any other leaf may be one that forward has made
                    kernel_checks.warn_of_free_parameter(operator, operator.definition.forward, tensor)
        with autograd.modes(False, False), autograd.unseen_by_modes():
            second = _sampled(outputs)
            if numerics.are_close(self.outputs, second):
                return
            # The first run may have been a kernel's, and had grad mode off. A third run tells whether that is all.
            has_kernels = (
                bool(operator.kernels) or operator.definition.identity.existing or operator.has_foreign_kernel()
            )
            if has_kernels or not self.state.is_endless:
                third = _sampled(rerun(tensors))
                if numerics.are_close(third, self.outputs) or (has_kernels and numerics.are_close(third, second)):
                    return
        self.state.keep_comparing()
        raise operator.missing(
            what,
            "a second run of forward, which gives the derivative, had other results than the first. It draws random "
            "numbers, or reads state that has changed",
            "Pass random=True or recompute=False as a class keyword, so that it runs once",
        )

    def finish(self, rerun: Rerun, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        """Call this once the second run's graph is gone, so that only tensors from outside are still alive."""
        mode, self.mode, self.is_thorough = self.mode, None, False
        if mode is None:
            return
        with autograd.modes(False, False), autograd.unseen_by_modes():
            alive = [(tensor, before) for ref, before in mode.outside if (tensor := ref()) is not None]
            changed = [t for t, old in alive if numerics.is_true(((new := _sampled([t])[0]) != old) & (new == new))]
            title, forward = self.operator.title, self.operator.definition.forward
            if changed:
                self.state.warn(
                    "state",
                    forward.place,
                    f"{title}.forward changes a tensor of shape {tuple(changed[0].shape)} that is not among its "
                    "arguments. Its derivative runs it again, which has now changed that tensor a second time.\n"
                    "Pass the tensor as a Mut[NoGrad[Tensor]] argument, or pass recompute=False as a class keyword.",
                )
            elif mode.place and _depends_on_escaped(rerun, tensors, wanted, mode.escaped):
                self.state.warn(
                    "escape",
                    mode.place,
                    f"{title}.forward computes with values that leave torch through Tensor.{mode.escaped[0][0]}(), so "
                    "that part of its derivative is lost.\nKeep the work in torch ops, or write `backward`.",
                )


def _depends_on_escaped(
    rerun: Rerun, tensors: Sequence[Tensor], wanted: Sequence[bool], escaped: Sequence[tuple[str, object]]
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
            with tracing.function_modes_enabled(), _RerunMode(arguments, escaped):
                lost.append([a - b for a, b in zip(free[-1], rerun(arguments))])
        whole, smooth = (numerics.norm(a - b for a, b in zip(*pair)) for pair in (free, lost))
        jumps = numerics.norm(a + b for a, b in zip(*lost))
    except Exception:  # The moved arguments are outside of forward's domain.
        return False
    rounding = 4 * numerics.epsilon(free[0]) * numerics.norm(free[0])
    return numerics.is_true((smooth > 0.01 * whole + rounding) & (jumps < 0.2 * smooth))
