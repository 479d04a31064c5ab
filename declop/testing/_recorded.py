"""Checking recorded calls, which may be large and many.

Each call is used as it is to compare the kernels and the written gradients with `forward`. The other checks run the op
hundreds of times, so they get one small stand-in for all the calls that differ only in sizes and values.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence

import attrs

from .._types import tree
from . import _checks
from ._checks.backward import backward
from ._checks.determinism import can_compare, determinism
from ._checks.kernels import kernels
from ._checks.mutation import mutation
from ._report import Failed, Finding
from ._search.case import Case
from ._search.comparison import Comparer
from ._search.reduction import reduced
from ._trial import Trial


def _kind(trial: Trial) -> Hashable:
    """An integer argument is left out, since it is usually a size or a position."""
    tensors = [(name, t.dtype, t.device, t.dim(), t.layout, type(t)) for name, t in trial.inputs.items()]
    arguments = tree.leaves(trial.values[: len(trial.signature.arguments)])
    constants = [repr(leaf) for leaf in arguments if leaf is None or isinstance(leaf, bool | str | enum.Enum)]
    return repr(trial.op), *tensors, *constants, *trial.impls


def findings(trial: Trial, name: str, recorded: Sequence[Trial]) -> list[Finding]:
    """What one check finds for one of the recorded calls."""
    if trial.stand_in is None:
        first = next(other for other in recorded if other.kept(_kind) == trial.kept(_kind))
        trial.stand_in = first.kept(reduced)
    small, check = trial.stand_in, _checks.load()[name]
    if small is trial:
        return trial.findings(check)
    if check is kernels:
        return trial.findings(kernels) + _told(small, small.findings(kernels))
    return _told(small, small.findings(check)) + (trial.findings(_gradients) if check is backward else [])


def _told(small: Trial, found: list[Finding]) -> list[Finding]:
    prefix = f"On a smaller call of the same kind, {small}:\n"
    return [attrs.evolve(each, problem=prefix + each.problem) if isinstance(each, Failed) else each for each in found]


def _gradients(trial: Trial) -> Iterator[Finding]:
    small = trial.stand_in
    assert small is not None
    if small.reference in small.runnable() and can_compare(small, small.reference):
        comparer = Comparer(small, small.blamed(kernels, mutation, determinism, backward))
        case = Case("the recorded call", trial, "it is wrong at this size or for these values, though not for a few")
        for rule in comparer.gradients:
            yield from comparer.findings(case, only=rule)
