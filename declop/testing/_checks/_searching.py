"""What the checks `values` and `sizes` share: trying derived inputs until each kernel and rule has failed or passed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from ..._dispatch.kernels import candidates, takes_every_call
from .._report import Failed, Finding, Skipped
from .._search.case import Case
from .._search.comparison import Comparer
from .._search.reduction import reduced
from .._search.shrinking import as_code, shrunk_case
from .._trial import Trial
from . import Check
from ._sound import sound_impls, unsound
from .backward import backward
from .determinism import can_compare, determinism
from .kernels import kernels
from .layouts import layouts
from .mutation import mutation


def _conditional(trial: Trial) -> set[str]:
    """The kernels that may take a derived input although they decline the sample."""
    found = candidates(trial.operator, trial.backend)
    return {kernel.method.name for kernel in found if not takes_every_call(kernel)}


def obstacle(trial: Trial) -> Skipped | None:
    definition = trial.definition
    has_rule = bool(definition.backward or definition.backward_kernels) and bool(trial.differentiable)
    if not (has_rule or len(trial.impls) > 1 or _conditional(trial)):
        return Skipped(f"{trial.reference.name} is the only kernel here, and no gradient is written")
    if trial.reference not in sound_impls(trial):
        return unsound(trial, trial.reference.name)
    if not can_compare(trial, trial.reference):
        return Skipped("its effects change its results from call to call")
    return None


def search(
    trial: Trial, cases_for: Callable[[Comparer], Iterable[Case]], before: Check, later: Sequence[Check] = ()
) -> Iterator[Finding]:
    """Methods that fail `before`, a part of `values`, are left out. The slow `later` are asked only after a failure."""
    known = trial.blamed(kernels, mutation, determinism) | dict.fromkeys(trial.blamed(before), "values")
    yield from (Skipped(f"{method} fails the check {name}", method) for method, name in known.items() if method)
    comparer = Comparer(trial.kept(reduced), known)
    seen: set[tuple[type, str]] = set()
    for case in cases_for(comparer) if _has_subjects(comparer) else ():
        for finding in list(comparer.findings(case)):
            if isinstance(finding, Failed):
                yield _reported(trial, comparer, case, finding, later)
                comparer.excluded.add(finding.method)
            elif (type(finding), finding.part) not in seen:
                seen.add((type(finding), finding.part))
                yield finding
        if not _has_subjects(comparer):
            return


def _has_subjects(comparer: Comparer) -> bool:
    sample = comparer.sample
    names = {impl.name for impl in sample.impls[:-1]} | comparer.gradients.keys()
    names |= _conditional(sample)
    return not names <= comparer.excluded


def _reported(trial: Trial, comparer: Comparer, case: Case, failure: Failed, later: Sequence[Check]) -> Finding:
    method = failure.method
    is_rule = method in comparer.gradients
    # The fault is left to a more basic check that finds one too, unless nobody would then hear of it.
    others, asked = [*([backward] if is_rule else []), layouts, *later], trial.settings.asked
    if name := trial.blamed(*(other for other in others if asked is None or other.__name__ in asked)).get(method):
        return Skipped(f"{method} fails the check {name}", method)

    def judge(other: Case) -> Failed | None:
        return next((found for found in comparer.findings(other, only=method) if isinstance(found, Failed)), None)

    # A fault in a distribution takes hundreds of runs to show, and shows less clearly on fewer elements.
    is_statistical = case.tests_distribution and case.trial.draws(case.trial.reference)
    small, failure = (case, failure) if is_statistical else shrunk_case(comparer.sample, case, failure, judge)
    problem = (
        f"With {case.label}, it fails. The smallest such call that was found is\n{as_code(small.trial) or small.trial}"
    )
    return attrs.evolve(failure, problem=f"{problem}\nThere {failure.problem}")
