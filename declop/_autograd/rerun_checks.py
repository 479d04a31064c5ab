"""Checks that a second run of `forward` means what the first one meant. See `first_calls` for when they are made.

A derived derivative differentiates the second run. That is wrong if the two runs differ, which is an error. It is
probably not what the author wants, which is a warning, if `forward` also changes state, uses a parameter that it was
not given, hands out a tensor other than by returning it, depends on grad mode, or computes with values that have left
torch through `.item()` or NumPy.

The runs that a check adds to those two are undone: see `_dispatch/extra_runs.py`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._dispatch import (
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
from .._lower.signature import Flat, pick, tensors_in
from .._torch import autograd, tracing, transforms, writes
from .._types.handles import Description
from .rerun_mode import Rerun, RerunMode, depends_on_escaped, is_dense, sampled


class FirstRun:
    """Enough of the outputs of a call to know them again."""

    def __init__(self, operator: Operator, flat: Flat, outputs: Sequence[Tensor], is_first_call: bool) -> None:
        self.operator, self.state, self.is_first_call = operator, first_calls.of(operator), is_first_call
        with autograd.modes(False, False), autograd.unseen_by_modes():
            self.outputs = sampled(outputs)
            is_packed = writes.has_saved_tensor_hooks()
            self.arguments = sampled(pick(flat, operator.signature.with_values)) if is_packed else []
        self.has_other_arguments: Tensor | bool = False
        """A saved-tensor hook has given them back with fewer digits, so the two runs cannot be compared."""
        self.objects = kernel_checks.objects_in(flat)
        # Under a function mode, compiled code inside forward would be compiled again.
        self.is_thorough = is_first_call and not self._mentioned().has_compiled_code()
        self.read = self._mentioned().variables_read() if is_first_call and self._has_kernels() else []
        """A kernel's results cannot show that one of these variables has changed, since they may differ anyway."""
        self.mode: RerunMode | None = None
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
        return all(map(is_dense, [*tensors_in(flat), *outputs]))

    @contextlib.contextmanager
    def watching(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put this around the second run."""
        self.mode = RerunMode(tensors) if self.is_thorough else None
        self.variables = self._mentioned().tensor_variables() if self.is_thorough else []
        self.read = [variable for variable in self.read if variable.get() is not variable.before]
        if self.mode is not None and self.state.written_argument is None:
            for tensor in tensors:
                self.mode.keep_values(tensor)
        if self.arguments:
            with autograd.modes(False, False), autograd.unseen_by_modes():
                pairs = zip(self.arguments, sampled(tensors))
                self.has_other_arguments = numerics.any_of([((old != new) & (old == old)).any() for old, new in pairs])
        states = self.state.generator_states()
        with tracing.function_modes_enabled(), self.mode or contextlib.nullcontext():
            yield
        self.has_drawn = states != self.state.generator_states()

    def compare(self, rerun: Rerun, tensors: Sequence[Tensor], outputs: Sequence[Tensor], what: str) -> None:
        """Given the second run's arguments and outputs."""
        operator = self.operator
        if self.mode is not None and operator.python_call is None and not transforms.active():
            self._warn_of_free_parameters(self.mode, tensors, outputs)
            self._warn_of_kept_tensors(self.mode, outputs)
        error = undeclared_writes.error_for(operator, what) or operator.missing(
            what,
            "a second run of forward, which gives the derivative, had other results than the first. It draws random "
            "numbers, or reads state that has changed",
            f"Pass random=True{' or recompute=False' if self._can_run_once() else ''} as a class keyword, so that it "
            "runs once",
        )
        with autograd.modes(False, False), autograd.unseen_by_modes():
            if not (self.is_first_call or self.has_drawn or synchronization.is_free(outputs)):
                # A kernel may differ from forward. Telling that from a draw takes a third run, and a wait.
                if not self._has_kernels():
                    differ = numerics.differ(self.outputs, sampled(outputs))
                    if isinstance(self.has_other_arguments, Tensor):
                        differ = ~self.has_other_arguments & differ
                    synchronization.raise_if(operator, differ, error)
                return
            if self._is_repeated(rerun, tensors, sampled(outputs)):
                synchronization.note_passed(operator, error)
                return
        self.state.keep_comparing()
        raise error

    def _warn_of_free_parameters(self, mode: RerunMode, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        mentioned = [tensor for tensor in self._mentioned().parameters() if not mode.has_made(tensor)]
        leaves = autograd.leaves_behind(outputs, tensors)
        # Any other leaf may be one that forward has made.
        found: list[Tensor] = [
            leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter) and not mode.has_made(leaf)
        ]
        used = (tensor for tensor in mentioned if not tensor.is_leaf and id(tensor) in mode.own)
        found += [tensor for tensor in mentioned if any(tensor is leaf for leaf in leaves)]
        found += [tensor for tensor in used if len(autograd.leaves_behind(outputs, [*tensors, tensor])) < len(leaves)]
        if found:
            kernel_checks.warn_of_free_parameter(self.operator, self.operator.definition.forward, found[0])

    def _warn_of_kept_tensors(self, mode: RerunMode, outputs: Sequence[Tensor]) -> None:
        """A hook or a list that has got a tensor with a history in this run has got a constant in the first."""
        held = [value for each in self.objects if isinstance(each, Description) for value in each.held()]
        for tensor in kernel_checks.mentioned_with(self.operator, self.objects + held).parameters():
            if not tensor.is_leaf and mode.has_made(tensor) and not any(tensor is output for output in outputs):
                self._warn(
                    "kept",
                    f"keeps a tensor of shape {tuple(tensor.shape)} outside its results, as a forward hook may. No "
                    "gradient flows back through that.\nReturn it if a loss uses it, or else detach it.",
                )

    def _warn(self, cause: str, message: str) -> None:
        self.state.warn(cause, self.operator.definition.forward.place, f"{self.operator.title}.forward {message}")

    def _has_kernels(self) -> bool:
        operator = self.operator
        return bool(operator.kernels or operator.definition.identity.existing or operator.has_foreign_kernel())

    def _can_run_once(self) -> bool:
        """Whether `recompute=False` is sure to have an effect."""
        return not (self._has_kernels() or self.operator.definition.has_written_derivative)

    def _or_run_once(self, remedy: str) -> str:
        return f"{remedy}, or pass recompute=False as a class keyword." if self._can_run_once() else f"{remedy}."

    def _is_repeated(self, rerun: Rerun, tensors: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
        if numerics.are_close(self.outputs, second) or numerics.is_true(self.has_other_arguments):
            return not (self.has_drawn and self._depends_on_draw(rerun, tensors))
        # The first run may have been a kernel's, and had grad mode off. A third run tells whether that is all.
        has_kernels = self._has_kernels()
        if self.state.is_endless and not has_kernels:
            return False
        with self._undone():
            third = sampled(rerun(tensors))
        if self.read:
            with self._undone(), extra_runs.with_old_values(self.read):
                if not numerics.are_close(sampled(rerun(tensors)), third):
                    return False
        if numerics.are_close(third, self.outputs):
            self._warn(
                "requires_grad",
                "computes something else in grad mode. The result comes from a run with grad mode off, and the "
                "gradient from one with it on.\n"
                + self._or_run_once("Give forward the parameter `*, needs: Needs = Needs()` and ask `needs.x`"),
            )
            return True
        return has_kernels and numerics.are_close(third, second)

    def _depends_on_draw(self, rerun: Rerun, tensors: Sequence[Tensor]) -> bool:
        """Both runs gave the same results, but a draw that is multiplied by zero still shows in the gradient. It may
        also be seeded, or only decide what to log, or be another thread's. Two runs without zeros tell."""
        if self.state.draws_matter or self.state.is_next_check():
            moved = {id(t): torch.where(t == 0, 0.5, t) for t in tensors if autograd.is_inexact(t)}
            arguments = [moved.get(id(tensor), tensor) for tensor in tensors]
            with contextlib.suppress(Exception), self._undone():  # They may be outside of forward's domain.
                self.state.draws_matter = not numerics.are_close(sampled(rerun(arguments)), sampled(rerun(arguments)))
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
            if changed:
                is_given = any(changed[0] is tensor for tensor in tensors)
                remedy = "Pass the tensor as a Mut[NoGrad[Tensor]] argument"
                if self.operator.python_call is not None:  # A higher-order op cannot write to an argument.
                    remedy = "Change it outside of the op, and keep a module with running statistics in eval mode"
                self._warn(
                    "state",
                    f"changes a tensor of shape {tuple(changed[0].shape)} that is not "
                    f"{'marked Mut' if is_given else 'among its arguments'}. Its derivative runs it again, which has "
                    f"now changed that tensor a second time.\n{self._or_run_once(remedy)}",
                )
            elif mode.with_effects is not None:
                self._warn(
                    "effects",
                    f"calls {mode.with_effects.title}, which has effects. Its derivative runs it again, which has now "
                    "repeated them.\nPass effects=True as a class keyword.",
                )
            elif mode.first_escape and depends_on_escaped(undone_run, tensors, wanted, mode.escaped):
                mode.first_escape.warn(self.operator)
