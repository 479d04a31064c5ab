"""Which impls have passed the basic checks. Later checks use only those, so that one bug is reported once."""

from __future__ import annotations

from .._report import Skipped
from .._trial import Impl, Trial
from .determinism import determinism
from .kernels import kernels
from .mutation import mutation


def sound_impls(trial: Trial) -> list[Impl]:
    blamed = trial.blamed(kernels, mutation, determinism)
    return [impl for impl in trial.runnable() if impl.name not in blamed]


def unsound(trial: Trial, method: str | None = None, part: str = "") -> Skipped:
    blamed, method = trial.blamed(kernels, mutation, determinism), method or trial.impls[0].name
    if method in blamed:
        return Skipped(f"{method} fails the check {blamed[method]}", part)
    return Skipped(f"{method} does not take the sample", part)
