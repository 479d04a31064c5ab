"""Noticing, on any call, that a second run of `forward` has read other state than the first.

A snapshot restores most state, but not all: a thread-local, a tensor that was written through `.data`, or a schedule
that `forward` itself advances. So an op that reads any state keeps a few elements of its outputs, to compare. That is
done on the CPU alone, where it waits for nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .._dispatch import extra_runs, kernels, numerics
from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._torch import guards, tracing, transforms, writes

_OUTPUTS, _ELEMENTS = 8, 1024


class _Comparable:
    def __init__(self, operator: Operator) -> None:
        self.is_so = not (operator.definition.identity.existing or operator.has_foreign_kernel())
        """False once the op has shown that its two runs differ by their nature, as a kernel with fewer digits does."""


def _samples(outputs: Iterable[Tensor | None]) -> list[Tensor] | None:
    found = []
    with tracing.unseen():
        for output in outputs:
            if output is None or not (output.is_floating_point() or output.is_complex()):
                continue
            if not (output.is_cpu and guards.is_plain(output) and output.layout is torch.strided) or output.is_nested:
                return None
            if (size := output.numel()) <= _ELEMENTS:
                found.append(output.detach().clone())
            else:  # With an odd step, the elements are not all from a few columns.
                found.append(output.detach().take(torch.arange(0, size, size // _ELEMENTS | 1, device="cpu")))
            if len(found) == _OUTPUTS:
                break
    return found


def _is_noisy(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """A kernel may round at random where `forward` does not."""
    return not numerics.are_close(first, second)


class FirstOutputs:
    __slots__ = ("operator", "samples")

    def __init__(self, operator: Operator, samples: list[Tensor]) -> None:
        self.operator, self.samples = operator, samples

    @staticmethod
    def of(operator: Operator, outputs: Iterable[Tensor | None]) -> FirstOutputs | None:
        # A saved-tensor hook may give the arguments back with fewer digits.
        if transforms.active() or writes.has_saved_tensor_hooks() or not operator.kept(_Comparable).is_so:
            return None
        return FirstOutputs(operator, samples) if (samples := _samples(outputs)) else None

    def match(self, outputs: Iterable[Tensor | None]) -> bool:
        """True also if these cannot be compared."""
        if transforms.active() or (samples := _samples(outputs)) is None:
            return True
        with tracing.unseen():
            return all(map(torch.equal, self.samples, samples)) or numerics.are_close(self.samples, samples)

    def check(self, outputs: Sequence[Tensor], flat: Flat, run_op: Callable[[], Sequence[Tensor]], what: str) -> None:
        """Given the outputs and arguments of the second run. `run_op` makes the call again, as it was first made."""
        if self.match(outputs):
            return
        operator = self.operator
        candidates = kernels.candidates(operator, backend := kernels.backend_for(operator, flat))
        # Where the call may have chosen another kernel than it would now, nothing can be told.
        is_changed = not candidates or (len(candidates) == 1 and kernels.choose(operator, backend, flat) is not None)
        with contextlib.suppress(Exception), torch.no_grad(), extra_runs.undone(operator.definition.forward.function):
            if is_changed:
                again = run_op()
                is_changed = not self.match(again) and not (candidates and _is_noisy(again, run_op()))
        if is_changed:
            raise operator.missing(
                what,
                "a second run of forward, which gives the derivative, had other results than the first. It reads state "
                "that has changed, and that declop cannot restore",
                "Change that state after the backward pass, or pass it as an argument",
            )
        operator.kept(_Comparable).is_so = False
