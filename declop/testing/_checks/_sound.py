"""One fault should have one name, so a check builds only on code that the more basic checks have passed."""

from __future__ import annotations

from .._report import Skipped
from .._trial import Trial, Way
from ._support import runnable
from .determinism import determinism, is_repeatable
from .kernels import kernels
from .mutation import mutation


def sound_ways(trial: Trial) -> list[Way]:
    blamed = trial.blamed(kernels, mutation, determinism)
    return [way for way in runnable(trial) if way.name not in blamed]


def unsound(trial: Trial, method: str | None = None, part: str = "") -> Skipped:
    blamed, method = trial.blamed(kernels, mutation, determinism), method or trial.ways[0].name
    if method in blamed:
        return Skipped(f"{method} fails the check {blamed[method]}", part)
    return Skipped(f"{method} does not take the sample", part)


def can_compare(trial: Trial, way: Way) -> bool:
    """An op with effects need not give the same twice."""
    return not trial.definition.options.effects or is_repeatable(trial, way)
