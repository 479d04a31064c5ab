"""Noticing, on any call, that a second run of `forward` has read other state than the first.

State may start to change late, as when a temperature is annealed, so watching the first calls is not enough. An op
that reads any state therefore keeps a few elements of its outputs, to compare. On an accelerator that would wait for
the device, so there it is left to the first calls.

The state itself is not put back. A cache would be filled from the old values, and a closed file be written to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .._dispatch import extra_runs, kernels, numerics, synchronization
from .._dispatch.mentioned import Mentioned
from .._dispatch.operator import Operator
from .._lower.signature import Flat
from .._torch import autograd, guards, memory, tracing, transforms, writes

_OUTPUTS, _ELEMENTS = 8, 1024
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


class RunComparison:
    """Whether, and how closely, the two runs of one op are compared."""

    def __init__(self, operator: Operator) -> None:
        definition = operator.definition
        is_given_code = definition.takes_opaque or bool(operator.python_call or operator.signature.in_modules)
        reads_state = is_given_code or Mentioned(operator.cls, [definition.forward.function]).has_state(operator.cls)
        self.is_wanted = reads_state and not (definition.identity.existing or definition.why_not_rerun)
        """It turns false if the two runs differ by their nature, as with a kernel that has fewer digits."""
        self.tolerance = 5e-3 if operator.kernels or definition.has_written_derivative else 0.0
        """It is wider beside a kernel or a rule, since the op may be a solver that starts from its last solution."""


def _hidden() -> contextlib.AbstractContextManager[None]:
    """Hide a block from modes and transforms. A selective checkpoint expects the same ops in both passes."""
    return tracing.real_tensors() if transforms.active() else tracing.unseen()


def _samples(tensors: Iterable[Tensor | None], count: int, may_wait: bool = True) -> list[Tensor] | None:
    """Some elements of the first few floating tensors, or a small tensor itself. None if they cannot be read."""
    found: list[Tensor] = []
    for tensor in tensors:
        if tensor is None or not autograd.is_inexact(tensor):
            continue
        while transforms.is_tracking(tensor):
            tensor = transforms.layers(tensor)[1]
        if not (guards.is_plain(tensor) and memory.has_own_data(tensor) and tensor.dtype in _DTYPES):
            return None
        if not (tensor.is_cpu or (may_wait and synchronization.is_allowed([tensor]))):
            return None
        if (size := tensor.numel()) > _ELEMENTS:  # With an odd step, the elements are not all from a few columns.
            tensor = tensor.detach().take(torch.arange(0, size, size // _ELEMENTS | 1, device=tensor.device))
        found.append(tensor)
        if len(found) == count:
            break
    return found


def _copies(tensors: Iterable[Tensor | None], count: int, may_wait: bool = True) -> list[Tensor] | None:
    with _hidden():
        samples = _samples(tensors, count, may_wait)
        return samples and [sample.detach().clone() for sample in samples]


def _are_close(kept: Sequence[Tensor], tensors: Iterable[Tensor | None], tolerance: float) -> bool:
    """True also if they cannot be compared."""
    with _hidden():
        now = _samples(tensors, _OUTPUTS)
        return now is None or all(map(torch.equal, kept, now)) or numerics.are_close(kept, now, tolerance)


class FirstOutputs:
    __slots__ = ("arguments", "operator", "outputs", "tolerance")

    def __init__(self, operator: Operator, outputs: list[Tensor], arguments: list[Tensor] | None) -> None:
        self.operator, self.outputs, self.tolerance = operator, outputs, operator.kept(RunComparison).tolerance
        self.arguments = arguments
        """Kept only under a saved-tensor hook, which may give them back with fewer digits."""

    @staticmethod
    def of(
        operator: Operator, outputs: Iterable[Tensor | None], arguments: Sequence[Tensor | None], may_wait: bool = False
    ) -> FirstOutputs | None:
        if not operator.kept(RunComparison).is_wanted or not (samples := _copies(outputs, _OUTPUTS, may_wait)):
            return None
        if not writes.has_saved_tensor_hooks():
            return FirstOutputs(operator, samples, None)
        given = _copies(arguments, len(arguments), may_wait)
        return None if given is None else FirstOutputs(operator, samples, given)

    def differ_from(self, outputs: Iterable[Tensor | None], arguments: Sequence[Tensor | None]) -> bool:
        """Whether a second run gave other outputs, although it had the same arguments."""
        return not (_are_close(self.outputs, outputs, self.tolerance) or self._has_other_arguments(arguments))

    def check(
        self,
        outputs: Sequence[Tensor],
        flat: Flat,
        tensors: Sequence[Tensor],
        run: Callable[[], list[Tensor]],
        what: str,
    ) -> None:
        """Given the second run's outputs, and its arguments as slots and as tensors. `run` calls the op on those."""
        operator = self.operator
        if not (operator.kept(RunComparison).is_wanted and self.differ_from(outputs, tensors)):
            return
        if self._can_call_again(flat) and not self._is_explained(run):
            raise operator.missing(
                what,
                "a second run of forward, which gives the derivative, had other results than the first. It reads state "
                "that has changed since the call",
                "Change that state after the backward pass, or pass it as an argument",
            )
        operator.kept(RunComparison).is_wanted = False

    def _has_other_arguments(self, tensors: Sequence[Tensor | None]) -> bool:
        if self.arguments is None:
            return False
        with _hidden():
            now = _samples(tensors, len(tensors))
            return now is None or not all(map(torch.equal, self.arguments, now))

    def _can_call_again(self, flat: Flat) -> bool:
        """Whether a new call is sure to run the same kernel as the first one did."""
        operator, backend = self.operator, kernels.backend_for(self.operator, flat)
        count = len(kernels.candidates(operator, backend))
        is_certain = count == 0 or (count == 1 and kernels.choose(operator, backend, flat) is not None)
        return is_certain and not operator.has_foreign_kernel()

    def _is_explained(self, run: Callable[[], list[Tensor]]) -> bool:
        """Whether the op still gives the first outputs, or has a kernel whose results vary by themselves."""
        forward = self.operator.definition.forward.function
        with contextlib.suppress(Exception), autograd.modes(False, False), extra_runs.undone(forward):
            if _are_close(self.outputs, again := run(), self.tolerance):
                return True
            if self.operator.kernels and (samples := _copies(again, _OUTPUTS)):
                return not _are_close(samples, run(), self.tolerance)
        return False
