"""What the checks `compile` and `export` share: when to skip, and the comparison with the eager call."""

from __future__ import annotations

from ..._compare.closeness import Difference
from ..._compare.named import Outputs, Run
from .._report import Failed, Skipped
from .._trial import Trial
from ._sound import sound_impls, unsound
from .determinism import can_compare
from .fake import fake


def obstacle(trial: Trial) -> Skipped | None:
    """Why a traced run would only repeat what another check has found."""
    if trial.impls[0] not in sound_impls(trial):
        return unsound(trial)
    if trial.definition.options.inline and trial.reference not in sound_impls(trial):
        return unsound(trial, trial.reference.name)
    for finding in trial.findings(fake):
        if isinstance(finding, Failed):
            return Skipped("it fails the check fake")
        if isinstance(finding, Skipped) and not finding.part:
            return finding
    return None


def from_eager(trial: Trial, eager: Run, actual: Outputs, slack: float = 1) -> Difference | None:
    expected = trial.against("the eager call", trial.on_copies(eager), slack=slack)
    if trial.definition.is_random or not can_compare(trial, trial.impls[0]):
        found = expected.difference(actual, values=False)
        return None if found is None or "has the shape" in found.text else found
    return expected.difference(actual)
