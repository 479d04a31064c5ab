"""Checks that a second run of `forward` means what the first one meant. See `first_calls` for when they are made.

A derived derivative differentiates the second run. That is wrong if the two runs differ, which is an error. It is
probably not what the author wants, which is a warning, if `forward` also changes a tensor outside its arguments, uses a
parameter that it was not given, or computes with values that have left torch through `.item()` or NumPy.

The runs that a check adds to those two are undone: see `_dispatch/extra_runs.py`.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import (
    escape_detection,
    extra_runs,
    first_calls,
    kernel_checks,
    numerics,
    synchronization,
    undeclared_writes,
)
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator
from .._dispatch.reached_state import ReachedVariable
from .._lower.signature import Flat, tensors_in
from .._torch import autograd, guards, memory, tracing, transforms
from .._types import tree
from . import lost_numbers

_SAMPLED = 65536
_TO_NUMPY = ("numpy", "__array__")
"""These demand `detach()`, so before them it does not show that the author wants a constant."""

Rerun = Callable[[Sequence[Tensor]], list[Tensor]]


def _sampled(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.detach().flatten()[:: output.numel() // _SAMPLED + 1].clone() for output in outputs]


def _is_dense(tensor: Tensor) -> bool:
    inner = transforms.innermost(tensor)
    return guards.is_plain(inner) and inner.layout is torch.strided and not (inner.is_nested or inner.is_meta)


def _storages(values: object) -> set[int | None]:
    tensors = (leaf for leaf in tree.leaves(values) if isinstance(leaf, Tensor))
    return {memory.storage_identity(transforms.innermost(tensor)) for tensor in tensors if _is_dense(tensor)}


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


Escaped = tuple[str, object]
"""The name of a function, and a copy of what it gave. That is None where no derivative was dropped."""


class _RerunMode(escape_detection.EscapeMode):
    """Notes the tensors that code was neither given nor made, and the values that leave torch."""

    def __init__(self, given: Sequence[Tensor], replayed: Sequence[Escaped] = ()) -> None:
        super().__init__()
        self.own = weakref.WeakValueDictionary({id(tensor): tensor for tensor in given})
        self.outside: list[tuple[weakref.ref[Tensor], Tensor]] = []
        """Each with a copy of its values from before."""
        self.new_storages: set[int | None] = set()
        self.escaped: list[Escaped] = []
        self.first_escape: lost_numbers.Escape | None = None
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
        method, self.value_escape = self.value_escape, self.value_escape or earlier
        if method in _TO_NUMPY:
            result = self._leaving(f"Tensor.{method}", result, True)
        elif name := lost_numbers.reads_numbers(func):
            result = self._leaving(name, result, lost_numbers.drops_derivative(func, args, kwargs, result))
        self.own.update((id(leaf), leaf) for leaf in tree.leaves(result) if isinstance(leaf, Tensor))
        self.new_storages |= _storages(result) - _storages((args, kwargs))
        return result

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
        """The tensors from outside that the code has used, and that have other values now or have been replaced."""
        replacements = {
            id(variable.before): variable.get() for variable in variables if variable.get() is not variable.before
        }
        found = []
        for ref, old in self.outside:
            tensor = replacements.get(id(ref()), ref())
            if isinstance(tensor, Tensor) and _is_dense(tensor):
                new = _sampled([tensor])[0].to(old.device)
                if new.shape != old.shape or numerics.is_true((new != old) & (new == new)):
                    found.append(tensor)
        return found


class FirstRun:
    """Enough of the outputs of a call to know them again."""

    def __init__(self, operator: Operator, flat: Flat, outputs: Sequence[Tensor], is_first_call: bool) -> None:
        self.operator, self.state, self.is_first_call = operator, first_calls.of(operator), is_first_call
        with autograd.modes(False, False), autograd.unseen_by_modes():
            self.outputs = _sampled(outputs)
        self.objects = kernel_checks.objects_in(flat)
        # Under a function mode, compiled code inside forward would be compiled again.
        self.is_thorough = is_first_call and not self._mentioned().has_compiled_code()
        self.mode: _RerunMode | None = None
        self.variables: list[ReachedVariable] = []
        """Those that held a tensor before the second run."""
        self.has_drawn = False
        """A generator that the op mentions has moved during the second run."""

    def _mentioned(self) -> Mentioned:
        return kernel_checks.mentioned_with(self.operator, self.objects)

    def _undone(self) -> contextlib.AbstractContextManager[object]:
        return extra_runs.undone(self.operator.definition.forward.function, *self.objects)

    @staticmethod
    def can_check(flat: Flat, outputs: Sequence[Tensor]) -> bool:
        return all(map(_is_dense, [*tensors_in(flat), *outputs]))

    @contextlib.contextmanager
    def watching(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put this around the second run."""
        self.mode = _RerunMode(tensors) if self.is_thorough else None
        self.variables = self._mentioned().tensor_variables() if self.is_thorough else []
        states = self.state.generator_states()
        with tracing.function_modes_enabled(), self.mode or contextlib.nullcontext():
            yield
        self.has_drawn = states != self.state.generator_states()

    def compare(self, rerun: Rerun, tensors: Sequence[Tensor], outputs: Sequence[Tensor], what: str) -> None:
        """Given the second run's arguments and outputs."""
        operator = self.operator
        if self.mode is not None and operator.python_call is None and not transforms.active():
            mentioned = self._mentioned().parameters()
            for tensor in autograd.leaves_behind(outputs, tensors):
                # Any other leaf may be one that forward has made.
                is_known = isinstance(tensor, torch.nn.Parameter) or any(tensor is each for each in mentioned)
                if is_known and not self.mode.has_made(tensor):
                    kernel_checks.warn_of_free_parameter(operator, operator.definition.forward, tensor)
        error = undeclared_writes.error_for(operator, what) or operator.missing(
            what,
            "a second run of forward, which gives the derivative, had other results than the first. It draws random "
            "numbers, or reads state that has changed",
            "Pass random=True or recompute=False as a class keyword, so that it runs once",
        )
        with autograd.modes(False, False), autograd.unseen_by_modes():
            if not (self.is_first_call or self.has_drawn or synchronization.is_free(outputs)):
                # A kernel may differ from forward. Telling that from a draw takes a third run, and a wait.
                if not self._has_kernels():
                    synchronization.raise_if(operator, numerics.differ(self.outputs, _sampled(outputs)), error)
                return
            if self._is_repeated(rerun, tensors, _sampled(outputs)):
                synchronization.note_passed(operator, error)
                return
        self.state.keep_comparing()
        raise error

    def _has_kernels(self) -> bool:
        operator = self.operator
        return bool(operator.kernels or operator.definition.identity.existing or operator.has_foreign_kernel())

    def _is_repeated(self, rerun: Rerun, tensors: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        if numerics.are_close(self.outputs, second):
            return not (self.has_drawn and self._depends_on_draw(rerun, tensors))
        # The first run may have been a kernel's, and had grad mode off. A third run tells whether that is all.
        has_kernels = self._has_kernels()
        if self.state.is_endless and not has_kernels:
            return False
        with self._undone():
            third = _sampled(rerun(tensors))
        return numerics.are_close(third, self.outputs) or (has_kernels and numerics.are_close(third, second))

    def _depends_on_draw(self, rerun: Rerun, tensors: Sequence[Tensor]) -> bool:
        """Both runs gave the same results, but a draw that is multiplied by zero still shows in the gradient. It may
        also be seeded, or only decide what to log, or be another thread's. Two runs without zeros tell."""
        if self.state.draws_matter or self.state.is_next_check():
            moved = {id(t): torch.where(t == 0, 0.5, t) for t in tensors if autograd.is_inexact(t)}
            arguments = [moved.get(id(tensor), tensor) for tensor in tensors]
            with contextlib.suppress(Exception), self._undone():  # They may be outside of forward's domain.
                self.state.draws_matter = not numerics.are_close(_sampled(rerun(arguments)), _sampled(rerun(arguments)))
        return self.state.draws_matter

    def finish(self, rerun: Rerun, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        """Call this once the second run's graph is gone, so that only tensors from outside are still alive."""
        mode, self.mode, self.is_thorough = self.mode, None, False
        variables, self.variables = self.variables, []
        if mode is None:
            return

        def undone_run(arguments: Sequence[Tensor]) -> list[Tensor]:
            with self._undone():
                return [output.clone() for output in rerun(arguments)]

        with autograd.modes(False, False), autograd.unseen_by_modes():
            changed = mode.written(variables)
            title, forward = self.operator.title, self.operator.definition.forward
            if changed:
                self.state.warn(
                    "state",
                    forward.place,
                    f"{title}.forward changes a tensor of shape {tuple(changed[0].shape)} that is not among its "
                    "arguments. Its derivative runs it again, which has now changed that tensor a second time.\n"
                    "Pass the tensor as a Mut[NoGrad[Tensor]] argument, or pass recompute=False as a class keyword.",
                )
            elif mode.first_escape and _depends_on_escaped(undone_run, tensors, wanted, mode.escaped):
                mode.first_escape.warn(self.operator)


def _depends_on_escaped(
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
            with tracing.function_modes_enabled(), _RerunMode(arguments, escaped):
                lost.append([a - b for a, b in zip(free[-1], rerun(arguments))])
        whole, smooth = (numerics.norm(a - b for a, b in zip(*pair)) for pair in (free, lost))
        jumps = numerics.norm(a + b for a, b in zip(*lost))
    except Exception:  # The moved arguments are outside of forward's domain.
        return False
    rounding = 4 * numerics.epsilon(free[0]) * numerics.norm(free[0])
    return numerics.is_true((smooth > 0.01 * whole + rounding) & (jumps < 0.2 * smooth))
