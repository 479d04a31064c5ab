"""Kernels and written gradients are right at other sizes than those of the sample, wherever their `when` holds."""

from __future__ import annotations

from collections.abc import Iterator

from .._report import Finding, Skipped
from .._search.axes import axes_of
from .._search.other_sizes import other_sizes
from .._search.reduction import reduced
from .._trial import Trial
from . import check
from ._searching import obstacle, search
from .values import refilled, values


@check(rank=84)
def sizes(trial: Trial) -> Iterator[Finding]:
    if skipped := obstacle(trial):
        yield skipped
        return
    if not trial.kept(reduced).kept(axes_of):
        yield Skipped(f"no other sizes were found that {trial.reference.name} is known to take")
    yield from search(trial, lambda comparer: other_sizes(comparer.sample, comparer.is_affordable), refilled, [values])
